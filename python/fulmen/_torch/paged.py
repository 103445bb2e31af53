"""The public functions over a paged key/value cache."""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from fulmen._torch import launch, ops
from fulmen._torch.eager import can_skip_dispatcher
from fulmen._torch.options import require_tensors
from fulmen._torch.paged_options import flatten_append_options, flatten_paged_options
from fulmen._torch.variant import flatten_paged_variant


class _CacheKeywords(TypedDict, total=False):
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    backend: str | None


class _AttentionKeywords(_CacheKeywords, total=False):
    cu_seqlens_q: Tensor | None
    causal: bool
    scale: float | None
    window: Sequence[int | None]
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    batch_invariant: bool


class _AppendKeywords(_CacheKeywords, total=False):
    cu_seqlens: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool


@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **_: Unpack[_AttentionKeywords],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[True],
    **_: Unpack[_AttentionKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: bool,
    **_: Unpack[_AttentionKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int | None] = (None, None),
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes exact attention over a paged cache, for decode and prefill in one batch.

    A sequence's Sq queries are its last tokens: query i stands at position p = length - Sq + i.
    Slots and table entries past a sequence's length may hold anything. There is no gradient.

    Args:
        q: [B, Sq, H, D], or [T, H, D] when packed. float16, bfloat16 or float32. D is at most 256,
            and on the CPU 576.
        k_pages: [pages, page_size, Hk, D], of q's dtype or torch.float8_e4m3fn. Never copied.
        v_pages: As k_pages. On the CPU its head dim may differ, and the output then has it too.
        page_table: int32 [B, max_pages]: each sequence's pages, in order.
        lengths: int32 [B]: each sequence's tokens, those of the queries included.
        cu_seqlens_q: int32 [B + 1]: where each packed sequence's queries start.
        causal: Keep the keys j <= p.
        scale: Multiplies q @ k.T; 1 / sqrt(D) by default.
        window: (left, right) keeps the keys p - left <= j <= p + right. None is no bound.
        softcap: As in `attention`.
        alibi_slopes: The same.
        sinks: The same.
        k_scale: Multiplies the stored keys: a positive number, or a float32 tensor of one element
            or [Hk]. 1 by default.
        v_scale: The same for the values.
        batch_invariant: Make a token's bits independent of the rest of the batch, of the pages'
            size and places, and of how its prompt was cut into chunks.
        return_lse: Also return the natural log of each row's softmax denominator.
        backend: Force "cpu".

    Returns:
        The output, contiguous and of q's shape; with return_lse, also the float32 LSE, [B, H, Sq]
        or [H, T]. A row that sees no key gives 0 and an LSE of -inf.
    """
    options = flatten_paged_options(
        cu_seqlens_q, causal, scale, window, k_scale, v_scale, batch_invariant, backend
    )
    cache = (k_pages, v_pages, page_table, lengths)
    operator, optional = ops.paged_attention, _tensors_among(cu_seqlens_q, k_scale, v_scale)
    if softcap is not None or alibi_slopes is not None or sinks is not None:
        options += flatten_paged_variant("paged_attention", softcap, alibi_slopes, sinks)
        operator = ops.paged_attention_variant
        optional += _tensors_among(alibi_slopes, sinks)
    if can_skip_dispatcher((*optional, *cache, q)):
        if return_lse:
            return launch.paged_attention(q, *cache, *options)
        return launch.paged_attention_without_lse(q, cache, options)
    _require_cache("paged_attention", cache, q=q)
    out: Tensor
    out, lse = operator(q, *cache, *options)
    return (out, lse) if return_lse else out


@overload
def append_kv(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    q: None = ...,
    **_: Unpack[_AppendKeywords],
) -> None: ...
@overload
def append_kv(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    q: Tensor,
    **_: Unpack[_AppendKeywords],
) -> Tensor: ...
def append_kv(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    q: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    backend: str | None = None,
) -> Tensor | None:
    """Rotates new keys, quantises them and their values if need be, and writes both to their pages.

    A sequence's S new tokens are its last: token i goes to position length - S + i. There is no
    gradient.

    Args:
        k: [B, S, Hk, D], or [T, Hk, D] when packed. float16, bfloat16 or float32.
        v: As k. On the CPU its head dim may differ.
        k_pages: [pages, page_size, Hk, D], of k's dtype or torch.float8_e4m3fn, which saturates at
            448. Written in place.
        v_pages: As k_pages.
        page_table: int32 [B, max_pages]: each sequence's pages, in order.
        lengths: int32 [B]: each sequence's tokens, the new ones included. Left as it is.
        cu_seqlens: int32 [B + 1]: where each packed sequence's new tokens start.
        q: The same tokens' queries, [B, S, H, D] or [T, H, D], to be rotated as k is.
        cos: The rotary embedding, [positions, rotary_dim / 2]. Later dims are not rotated.
        sin: As cos. Give both or neither.
        interleaved: Pair the dims (2i, 2i + 1), and not (i, i + rotary_dim / 2).
        k_scale: The stored key is k / k_scale: a positive number, or a float32 tensor of one
            element or [Hk]. 1 by default.
        v_scale: The same for the values.
        backend: Force "cpu".

    Returns:
        The rotated q in a new, contiguous tensor, or None without a q.
    """
    options = flatten_append_options(cu_seqlens, cos, sin, interleaved, k_scale, v_scale, backend)
    cache = (k_pages, v_pages, page_table, lengths)
    q_out = None
    if q is not None:
        require_tensors("append_kv", q=q)
        q_out = launch.new_like(q)
    optional = _tensors_among(cu_seqlens, q, cos, sin, k_scale, v_scale)
    if can_skip_dispatcher((*optional, *cache, v, k)):
        launch.append_kv(k, v, *cache, q, q_out, *options)
    else:
        _require_cache("append_kv", cache, k=k, v=v)
        ops.append_kv(k, v, *cache, q, q_out, *options)
    return q_out


def _tensors_among(*arguments: object) -> list[Tensor]:
    return [x for x in arguments if x is not None and isinstance(x, Tensor)]


def _require_cache(operation: str, cache: tuple[Tensor, ...], **tokens: Tensor) -> None:
    k_pages, v_pages, page_table, lengths = cache
    require_tensors(
        operation,
        **tokens,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        lengths=lengths,
    )
