"""FlashAttention-3's attention functions.

Each returns the output, or on request (out, lse). Masks are as in flash_attn 2, but a row that sees
no key has an LSE of -inf. The arguments that only tune the original's kernels are ignored.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._arguments import require_tensors
from fulmen._torch.attention import attention
from fulmen._torch.paged import paged_attention
from fulmen.compat.flash_attn import _kvcache
from fulmen.compat.flash_attn._conventions import (
    fulmen_lse,
    packing,
    require_rank,
    score_options,
    split_qkv,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

Result = Tensor | tuple[Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """q is [B, Sq, H, D]; k and v are [B, Sk, Hk, D]. qv . v adds to q . k. Descales: [B, Hk]."""
    operation = "flash_attn_func"
    require_rank(operation, 4, q=q, k=k, v=v)
    options = _options(operation, softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= _scales(q, k, q_descale, k_descale, v_descale)
    return _attend(q, k, v, qv, options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [B, S, 3, H, D], or [B, S, num_heads_q + 2 Hk, D]."""
    operation = "flash_attn_qkvpacked_func"
    q, k, v = split_qkv(operation, qkv, num_heads_q)
    options = _options(operation, softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= _scales(q, k, q_descale, k_descale, v_descale)
    return _attend(q, k, v, None, options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """q is [Tq, H, D]; k and v are [Tk, Hk, D]. Each sequence uses its first `seqused` rows."""
    operation = "flash_attn_varlen_func"
    require_rank(operation, 3, q=q, k=k, v=v)
    require_rank(operation, 1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    options = _options(operation, softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= _scales(q, k, q_descale, k_descale, v_descale)
    options = packing(options, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return _attend(q, k, v, qv, options, deterministic, return_attn_probs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """As flash_attn 2's, with `page_table` for `block_table`. q may be packed, over pages."""
    operation = "flash_attn_with_kvcache"
    options = _options(operation, softmax_scale, causal, window_size, attention_chunk, softcap)
    _refuse_given(
        operation, qv=qv, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens
    )
    _refuse_given(operation, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    new = {"k": k, "v": v, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    rows = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    if cu_seqlens_q is not None:
        _refuse_given(f"{operation} with cu_seqlens_q", **new, **rows)
        lists: Any = {"page_table": page_table, "cache_seqlens": cache_seqlens}
        require_tensors(f"{operation} with cu_seqlens_q", **lists)
        options |= {"cu_seqlens_q": cu_seqlens_q, "batch_invariant": num_splits > 0}
        out, lse = paged_attention(q, k_cache, v_cache, *lists.values(), return_lse=True, **options)
        return (out, lse) if return_softmax_lse else out
    result = _kvcache.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        **new,
        **rows,
        cache_seqlens=cache_seqlens,
        block_table=page_table,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
    )
    return result if isinstance(result, Tensor) else (result[0], fulmen_lse(result[1]))


def _refuse_given(operation: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{operation}: Fulmen does not support {name}")


def _options(
    operation: str,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> dict[str, Any]:
    _refuse_given(operation, attention_chunk=attention_chunk or None)
    return score_options(operation, math.inf, scale, causal, window_size, softcap, None)


def _scales(
    q: Tensor,
    k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> dict[str, Any]:
    if q_descale is not None:
        q_descale = q_descale.repeat_interleave(q.shape[-2] // k.shape[-2], -1)
    return {"q_scale": q_descale, "k_scale": k_descale, "v_scale": v_descale}


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    options: dict[str, Any],
    deterministic: bool,
    return_lse: bool,
) -> Result:
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    result: Result = attention(
        q, k, v, deterministic=bool(deterministic), return_lse=bool(return_lse), **options
    )
    return result
