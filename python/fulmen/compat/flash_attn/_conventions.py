"""Translates between flash_attn's conventions and Fulmen's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._arguments import refuse, require_tensors, to_number


def score_options(
    operation: str,
    longest_keys: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that `attention` and `paged_attention` share."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        if not isinstance(window_size, Tensor) or window_size.shape != (2,):
            refuse(operation, "window_size", "a pair (left, right)", window_size)
        window_size = window_size.tolist()
    if any(bound is None for bound in window_size):
        raise TypeError(f"{operation}: window_size is {window_size}; expected -1 for no bound")
    bounds = [to_number(bound) for bound in window_size]
    # flash_attn drops a bound that is as long as the keys, which matters when Sq > Sk.
    left, right = (None if bound < 0 or bound >= longest_keys else bound for bound in bounds)
    return {
        "scale": to_number(softmax_scale),
        "causal": bool(causal),
        "window": (left, None if causal else right),
        "softcap": None if softcap == 0 else to_number(softcap),
        "alibi_slopes": alibi_slopes,
    }


def packing(
    options: dict[str, Any],
    starts_q: Tensor,
    starts_k: Tensor,
    used_q: Tensor | None = None,
    used_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> dict[str, Any]:
    """The options with cu_seqlens.

    Where some rows are unused, each sequence is followed by two more: its unused queries with no
    keys, and its unused keys with no queries.
    """
    if used_q is not None or used_k is not None or leftpad_k is not None:
        end_q = starts_q[1:] if used_q is None else starts_q[:-1] + used_q
        end_k = starts_k[1:] if used_k is None else starts_k[:-1] + used_k
        first_k = starts_k[:-1] if leftpad_k is None else starts_k[:-1] + leftpad_k
        starts_q, starts_k = (
            torch.cat([torch.stack(bounds, 1).flatten(), starts[-1:]])
            for bounds, starts in (
                ((starts_q[:-1], end_q, starts_q[1:]), starts_q),
                ((first_k, end_k, end_k), starts_k),
            )
        )
        options = {
            name: x.repeat_interleave(3, 0) if isinstance(x, Tensor) and x.dim() == 2 else x
            for name, x in options.items()
        }
    return options | {"cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k}


def places(x: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its position there."""
    entries = torch.arange(len(x), device=x.device)
    if starts is None:
        return entries[:, None], torch.arange(x.shape[1], device=x.device)[None]
    sequence = torch.bucketize(entries, starts, right=True) - 1
    return sequence, entries - starts[sequence]


def require_rank(operation: str, rank: int, **tensors: Tensor) -> None:
    require_tensors(operation, **tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(f"{operation}: {name} is {list(tensor.shape)}; expected rank {rank}")


def unpack(operation: str, name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """A view for each letter of the name."""
    require_rank(operation, rank, **{name: packed})
    if packed.shape[-3] != len(name):
        raise ValueError(
            f"{operation}: {name} is {list(packed.shape)}; expected [..., {len(name)}, heads, D]"
        )
    return packed.unbind(-3)


def split_qkv(operation: str, qkv: Tensor, q_heads: int | None) -> tuple[Tensor, ...]:
    """Views of [B, S, 3, H, D], or of [B, S, q_heads + 2 Hk, D]."""
    if q_heads is None or qkv.dim() != 4:
        return unpack(operation, "qkv", qkv, rank=5)
    kv_heads = (qkv.shape[2] - q_heads) // 2
    views: tuple[Tensor, ...] = qkv.split([q_heads, kv_heads, kv_heads], 2)
    return views


def fulmen_lse(lse: Tensor) -> Tensor:
    """Undoes `flash_lse`."""
    return lse.masked_fill(lse == math.inf, -math.inf)


def flash_lse(lse: Tensor) -> Tensor:
    """flash_attn 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
