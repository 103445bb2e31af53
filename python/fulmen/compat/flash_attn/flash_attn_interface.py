"""flash_attn's attention functions.

Each returns the output, or with `return_attn_probs` (out, lse, S_dmask). A causal mask and a window
are aligned at the bottom right, and -1 in `window_size` is no bound.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fulmen._torch.attention import attention
from fulmen.compat.flash_attn._conventions import packing, require_rank, score_options, unpack
from fulmen.compat.flash_attn._kvcache import flash_attn_with_kvcache
from fulmen.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    forward,
    paged_forward,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

Result = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """q is [B, Sq, H, D]; k and v are [B, Sk, Hk, D]."""
    operation = "flash_attn_func"
    require_rank(operation, 4, q=q, k=k, v=v)
    lengths = (q.shape[1], k.shape[1])
    options = score_options(
        operation, lengths[1], softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    return _attend(q, k, v, lengths, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [B, S, 3, H, D]."""
    q, k, v = unpack("flash_attn_qkvpacked_func", "qkv", qkv, rank=5)
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """q is [B, Sq, H, D]; kv is [B, Sk, 2, Hk, D]."""
    k, v = unpack("flash_attn_kvpacked_func", "kv", kv, rank=5)
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """q is [Tq, H, D]; k and v are [Tk, Hk, D], or [pages, page_size, Hk, D] with a block_table."""
    operation = "flash_attn_varlen_func"
    require_rank(operation, 3, q=q)
    require_rank(operation, 3 if block_table is None else 4, k=k, v=v)
    require_rank(operation, 1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    options = score_options(
        operation, max_seqlen_k, softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    if block_table is None:
        options = packing(options, cu_seqlens_q, cu_seqlens_k)
        lengths = (max_seqlen_q, max_seqlen_k)
        return _attend(q, k, v, lengths, options, dropout_p, deterministic, return_attn_probs)
    cache = (k, v, block_table, cu_seqlens_k.diff())
    out, lse = paged_forward(operation, q, cache, cu_seqlens_q, options, dropout_p)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [T, 3, H, D]."""
    q, k, v = unpack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, rank=4)
    inputs = (q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*inputs, *tail, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """q is [Tq, H, D]; kv is [Tk, 2, Hk, D]."""
    k, v = unpack("flash_attn_varlen_kvpacked_func", "kv", kv, rank=4)
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*inputs, *tail, return_attn_probs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    longest: tuple[int, int],
    options: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> Result:
    options["deterministic"] = bool(deterministic)
    if return_attn_probs:
        return forward(q, k, v, longest, options, dropout_p, return_softmax=True)[:3]
    out: Tensor = attention(q, k, v, dropout=dropout_p, **options)
    return out
