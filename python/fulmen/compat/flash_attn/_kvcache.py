"""flash_attn_with_kvcache. A dense cache is a pool that has one page for each sequence."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from fulmen._arguments import refuse, require_tensors
from fulmen._torch.paged import append_kv, paged_attention
from fulmen.compat.flash_attn._conventions import flash_lse, require_rank, score_options
from fulmen.compat.flash_attn._row_pool import RowPool, row_pool
from fulmen.compat.flash_attn.ops.triton.rotary import rotate

_OPERATION = "flash_attn_with_kvcache"


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes k and v to the caches at `cache_seqlens`, then attends to them. It has no gradient.

    q is [B, Sq, H, D], and k and v are [B, S_new, Hk, D]. The caches are [B_cache, S, Hk, D], or
    [pages, page_size, Hk, D] with a `block_table`. `cache_seqlens` counts the slots in use before
    the call, `cache_leftpad` included, and is not advanced. Returns the output, or (out, lse).
    """
    _check_tensors(q, k_cache, v_cache, k, v)
    if (rotary_cos is not None or rotary_sin is not None) and k is None:
        raise ValueError(f"{_OPERATION}: rotary tables came without k and v; expected both")
    if k is not None and cache_seqlens is None:
        raise ValueError(f"{_OPERATION}: k and v came without cache_seqlens, which places them")
    if not isinstance(num_splits, int) or num_splits < 0:
        raise ValueError(f"{_OPERATION}: num_splits is {num_splits}; expected an int from 0")

    table = _page_table(q, cache_batch_idx, block_table)
    capacity = table.shape[1] * k_cache.shape[1]
    before = _lengths(q, capacity if cache_seqlens is None else cache_seqlens)
    if cache_leftpad is not None:
        _require_int32_for_each_sequence("cache_leftpad", cache_leftpad, q)
    options = score_options(
        _OPERATION, capacity, softmax_scale, causal, window_size, softcap, alibi_slopes
    )

    cache = (k_cache, v_cache, table, before if k is None else before + k.shape[1])
    if k is not None and v is not None:
        advancing = options["causal"] or options["window"] != (None, None)
        q = _append(q, k, v, cache, rotary_cos, rotary_sin, bool(rotary_interleaved), advancing)
    if cache_leftpad is not None:
        cache = _without_left_padding(*cache, cache_leftpad)
    # Callers fix the count of splits to get the same bits in any batch.
    options["batch_invariant"] = num_splits > 0
    if not return_softmax_lse:
        out: Tensor = paged_attention(q, *cache, **options)
        return out
    out, lse = paged_attention(q, *cache, return_lse=True, **options)
    return out, flash_lse(lse)


def _check_tensors(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None
) -> None:
    if (k is None) != (v is None):
        raise ValueError(f"{_OPERATION}: only one of k and v came; expected both or neither")
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if k is not None and v is not None:
        tensors |= {"k": k, "v": v}
    require_rank(_OPERATION, 4, **tensors)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            f"{_OPERATION}: v_cache is {list(v_cache.shape)}; expected k_cache's "
            f"{list(k_cache.shape)}"
        )


def _require_int32_for_each_sequence(name: str, values: Tensor, q: Tensor) -> None:
    require_tensors(_OPERATION, **{name: values})
    if values.dtype != torch.int32:
        raise TypeError(f"{_OPERATION}: {name} is {values.dtype}; expected torch.int32")
    if values.shape != q.shape[:1] or values.device != q.device:
        raise ValueError(
            f"{_OPERATION}: {name} is {list(values.shape)} on {values.device}; expected "
            f"[{len(q)}] on {q.device}"
        )


def _page_table(q: Tensor, rows: Tensor | None, block_table: Tensor | None) -> Tensor:
    if rows is not None:
        _require_int32_for_each_sequence("cache_batch_idx", rows, q)
    if block_table is None:
        if rows is None:
            rows = torch.arange(len(q), dtype=torch.int32, device=q.device)
        return rows[:, None]
    require_tensors(_OPERATION, block_table=block_table)
    if block_table.dim() != 2:
        shape = list(block_table.shape)
        raise ValueError(f"{_OPERATION}: block_table is {shape}; expected [B, max_pages]")
    return block_table if rows is None else block_table.index_select(0, rows)


def _lengths(q: Tensor, cache_seqlens: int | Tensor) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        _require_int32_for_each_sequence("cache_seqlens", cache_seqlens, q)
        return cache_seqlens
    if not isinstance(cache_seqlens, (int, Integral, torch.SymInt)):
        refuse(_OPERATION, "cache_seqlens", "an int, an int32 tensor or None", cache_seqlens)
    return q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)


def _append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: tuple[Tensor, Tensor, Tensor, Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    advancing: bool,
) -> Tensor:
    """Returns the rotated q. Unless `advancing`, all its rows stand at the first new key."""
    q_len, new_len = q.shape[1], k.shape[1]
    if cos is not None and q_len == new_len and (advancing or q_len == 1):
        return append_kv(k, v, *cache, q=q, cos=cos, sin=sin, interleaved=interleaved)
    append_kv(k, v, *cache, cos=cos, sin=sin, interleaved=interleaved)
    if cos is None or sin is None:
        return q
    steps = torch.arange(q_len if advancing else 1, device=q.device)
    positions = (cache[3] - new_len)[:, None] + steps
    return rotate(q, cos[positions][:, :, None], sin[positions][:, :, None], interleaved)


def _without_left_padding(
    k_pages: Tensor, v_pages: Tensor, table: Tensor, lengths: Tensor, padding: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same memory as pages of one slot, with which a sequence can start anywhere."""
    page_size = k_pages.shape[1]
    capacity = table.shape[1] * page_size
    if padding.is_cpu and not ((padding >= 0) & (padding <= lengths) & (lengths <= capacity)).all():
        raise ValueError(
            f"{_OPERATION}: cache_leftpad is {padding.tolist()} and the lengths are "
            f"{lengths.tolist()}; expected 0 <= cache_leftpad <= length <= {capacity}"
        )
    pool = row_pool(k_pages, v_pages)
    if pool is None:
        raise ValueError(
            f"{_OPERATION}: k_cache has the strides {k_pages.stride()} and v_cache "
            f"{v_pages.stride()}; expected one layout for both with cache_leftpad"
        )
    slots = _slots(pool, table, page_size, padding)
    return pool.k[:, None], pool.v[:, None], slots, lengths - padding


def _slots(pool: RowPool, table: Tensor, page_size: int, first: Tensor) -> Tensor:
    capacity = table.shape[1] * page_size
    positions = (first[:, None] + torch.arange(capacity, device=first.device)).clamp(
        0, capacity - 1
    )
    pages = table.gather(1, positions // page_size)
    return (pages * pool.batch_step + positions % page_size * pool.token_step).int()
