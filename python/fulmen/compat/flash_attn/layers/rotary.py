"""The rotary embedding, as functions and as a module. Names that end in _ write in place."""

from typing import Any

import torch
from torch import Tensor

from fulmen.compat.flash_attn._conventions import split_qkv, unpack
from fulmen.compat.flash_attn.ops.triton.rotary import apply_rotary, overwrite, rotate

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of every pair."""
    ones = x.new_ones(x.shape[-1] // 2)
    return rotate(x, torch.zeros_like(ones), ones, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The tables have a row for each token: [S, rotary_dim / 2] or [B, S, rotary_dim / 2]."""
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    return rotate(x, cos[..., None, :], sin[..., None, :], interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """As `apply_rotary`."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in [B, S, 3, H, D], or in [B, S, num_heads_q + 2 Hk, D]."""
    q, k, v = split_qkv("apply_rotary_emb_qkv_", qkv, num_heads_q)
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    tables = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    k = apply_rotary(k, *tables, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in [B, S, 2, H, D]."""
    k, v = unpack("apply_rotary_emb_kv_", "kv", kv, rank=5)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables. `scale_base` adds xPos's decay.

    Subclasses use the original's private names, so those are kept.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Any
    _sin_cached: Any

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _shares(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not (self.training and old.is_inference()):
            return
        self._seq_len_cached = seqlen
        rounded = self.inv_freq.dtype != torch.float32  # As when the whole model has been cast.
        frequencies = self._compute_inv_freq(device) if rounded else self.inv_freq
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv in place, or with `kv` a q and that. A tensor of offsets needs max_seqlen."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = (self._cos_cached, self._sin_cached)
        for_keys: Any = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        order: Any = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *for_keys, **order | {"num_heads_q": num_heads_q}
            )
        q = apply_rotary_emb(qkv, *tables, inplace=True, **order)
        return q, apply_rotary_emb_kv_(kv, *for_keys, **order)
