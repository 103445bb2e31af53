"""The rotary embedding."""

import torch
from torch import Tensor

from fulmen.compat.flash_attn._conventions import places, require_rank

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates x, [B, S, H, D] or with cu_seqlens [T, H, D], by tables [positions, rotary_dim / 2].

    Each sequence's positions start at `seqlen_offsets`: one int, or [B].
    """
    operation = "apply_rotary"
    require_rank(operation, 4 if cu_seqlens is None else 3, x=x)
    require_rank(operation, 2, cos=cos, sin=sin)
    if sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{operation}: cos is {list(cos.shape)} and sin {list(sin.shape)}; expected one shape, "
            f"with at most {x.shape[-1] // 2} columns"
        )
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    needed = longest if isinstance(seqlen_offsets, Tensor) else longest + seqlen_offsets
    if needed > len(cos):
        raise ValueError(f"{operation}: cos has {len(cos)} positions; expected at least {needed}")

    sequence, positions = places(x, cu_seqlens)
    if cu_seqlens is not None:  # Rows outside all sequences stand at the start of the nearest.
        nearest = sequence.clamp(0, len(cu_seqlens) - 2)
        sequence, positions = nearest, positions * (sequence == nearest)
    first = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    cos, sin = (table.detach()[positions + first][..., None, :] for table in (cos, sin))
    rotated = rotate(x, cos, -sin if conjugate else sin, interleaved)
    return overwrite(x, rotated) if inplace else rotated


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables broadcast to x's axes but the last. It rounds once, from float32 or wider."""
    half = cos.shape[-1]
    wide = x[..., : 2 * half].to(torch.promote_types(x.dtype, torch.float32))
    axis = -1 if interleaved else -2
    a, b = wide.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
    return rotated if 2 * half == x.shape[-1] else torch.cat([rotated, x[..., 2 * half :]], -1)


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """flash_attn writes behind autograd's back, so x may be a leaf or one of several views."""
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result
