"""Attention over a paged key/value cache, and the append that fills the cache."""

from functools import partial
from typing import Annotated, Any, Literal, overload

from torch import Tensor
from typing_extensions import TypedDict, Unpack

from fulmen._arguments import require_tensors
from fulmen._torch.attention import (
    SINKS,
    AlibiSlopes,
    Scale,
    Softcap,
    Window,
    new_lse,
    new_output,
    readable,
)
from fulmen._torch.bridge import new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Backend, Option, Options, Scalars, Tensors, optional

_KeyScale = Annotated[
    float | Tensor | None,
    Option(
        None,
        "A key is what is stored times this: a positive number, or a float32 tensor of one element "
        "or [Hk]. 1 by default.",
        axes="h",
    ),
]
_ValueScale = Annotated[float | Tensor | None, Option(None, "The same for the values.", axes="h")]


class PagedOptions(TypedDict, total=False):
    cu_seqlens_q: Annotated[
        Tensor | None, Option(None, "int32 [B + 1]: where each packed sequence's queries start.")
    ]
    causal: Annotated[bool, Option(True, "Keep the keys j <= p.")]
    scale: Scale
    window: Window
    softcap: Softcap
    alibi_slopes: AlibiSlopes
    sinks: Annotated[Tensor | None, Option(None, SINKS, axes="h")]
    k_scale: _KeyScale
    v_scale: _ValueScale
    batch_invariant: Annotated[
        bool,
        Option(
            False,
            "Make a token's bits independent of the rest of the batch, of the pages' size and "
            "places, and of how its prompt was cut into chunks.",
        ),
    ]
    backend: Backend


class AppendOptions(TypedDict, total=False):
    cu_seqlens: Annotated[
        Tensor | None, Option(None, "int32 [B + 1]: where each packed sequence's new tokens start.")
    ]
    cos: Annotated[
        Tensor | None,
        Option(
            None, "The rotary embedding, [positions, rotary_dim / 2]. Later dims are not rotated."
        ),
    ]
    sin: Annotated[Tensor | None, Option(None, "As cos. Give both or neither.")]
    interleaved: Annotated[
        bool, Option(False, "Pair the dims (2i, 2i + 1), and not (i, i + rotary_dim / 2).")
    ]
    k_scale: _KeyScale
    v_scale: _ValueScale
    backend: Backend


def _flops(tensors: Tensors, _: Scalars) -> int:
    q, lengths, starts = tensors["q"], tensors["lengths"], tensors.get("cu_seqlens_q")
    scores: Any
    if readable(lengths):
        scores = int((lengths.long() * (q.shape[1] if starts is None else starts.diff())).sum())
    else:  # As if the page table were full.
        keys = tensors["page_table"].shape[1] * tensors["k_pages"].shape[1]
        scores = q.shape[0] * (q.shape[1] if starts is None else 1) * keys
    flops: int = 2 * scores * q.shape[-2] * (q.shape[-1] + tensors["v_pages"].shape[-1])
    return flops


_ADVICE = ", or train with fulmen.attention"
_PAGE_LISTS = {"page_table": Argument(), "lengths": Argument()}

PAGED_ATTENTION = Operation(
    "paged_attention",
    inputs={**dict.fromkeys(("q", "k_pages", "v_pages"), Argument(axes="h.")), **_PAGE_LISTS},
    results={
        "out": Result(partial(new_output, "paged_attention", "q", "v_pages"), "h."),
        "lse": Result(new_lse, "h."),
    },
    options=Options(PagedOptions),
    advice=_ADVICE,
    flops=_flops,
    shardable=lambda *_: "h",
)
APPEND_KV = Operation(
    "append_kv",
    inputs={
        "k": Argument(axes="h."),
        "v": Argument(axes="h."),
        "k_pages": Argument(type="Tensor(a!)", axes="h."),
        "v_pages": Argument(type="Tensor(b!)", axes="h."),
        **_PAGE_LISTS,
        "q": optional(axes="h."),
        # torch can't functionalise an operator that mutates and has an optional result.
        "q_out": optional("Tensor(c!)", axes="h."),
    },
    results={},
    options=Options(AppendOptions),
    advice=_ADVICE,
    shardable=lambda *_: "h",
)


@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[PagedOptions],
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
    **options: Unpack[PagedOptions],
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
    **options: Unpack[PagedOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
@PAGED_ATTENTION.options.spell_out
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: bool = False,
    **options: Unpack[PagedOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes exact attention over a paged cache, for decode and prefill in one batch.

    A sequence's Sq queries are its last tokens: query i stands at position p = length - Sq + i.
    Slots and table entries past a sequence's length may hold anything. There is no gradient.
    docs/gpus.md says what GPUs other than Hopper lack.

    Args:
        q: [B, Sq, H, D], or [T, H, D] when packed. float16, bfloat16 or float32. D is at most 576.
        k_pages: [pages, page_size, Hk, D], of q's dtype or float8_e4m3fn. Never copied.
        v_pages: As k_pages, with a head dim of its own, which is at most 512.
        page_table: int32 [B, max_pages]: each sequence's pages, in order.
        lengths: int32 [B]: each sequence's tokens, those of the queries included.
        return_lse: Also return the natural log of each row's softmax denominator.

    Returns:
        The output, contiguous, with q's shape and the values' head dim; with return_lse, also the
        float32 LSE, [B, H, Sq] or [H, T]. A row that sees no key gives 0, and an LSE of -inf or its
        sink.

    Example:
        >>> k_pages, v_pages = torch.randn(2, 10, 16, 2, 64)
        >>> table, lengths = torch.tensor([[7, 2]]).int(), torch.tensor([20]).int()
        >>> fulmen.paged_attention(torch.randn(1, 1, 8, 64), k_pages, v_pages, table, lengths).shape
        torch.Size([1, 1, 8, 64])
    """
    tensors = {
        "q": q,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "lengths": lengths,
    }
    scalars = PAGED_ATTENTION.parse(options, tensors)
    if not return_lse:
        return PAGED_ATTENTION.out(tensors, scalars)
    results = PAGED_ATTENTION(tensors, scalars)
    return results["out"], results["lse"]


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
    **options: Unpack[AppendOptions],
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
    **options: Unpack[AppendOptions],
) -> Tensor: ...
@APPEND_KV.options.spell_out
def append_kv(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    q: Tensor | None = None,
    **options: Unpack[AppendOptions],
) -> Tensor | None:
    """Rotates new keys, quantises them and their values if need be, and writes both to their pages.

    A sequence's S new tokens are its last: token i goes to position length - S + i. There is no
    gradient.

    Args:
        k: [B, S, Hk, D], or [T, Hk, D] when packed. float16, bfloat16 or float32. D is at most 576.
        v: As k, with a head dim of its own, which is at most 512.
        k_pages: [pages, page_size, Hk, D], of k's dtype or float8_e4m3fn, which saturates at 448.
            Written in place.
        v_pages: As k_pages, with v's head dim.
        page_table: int32 [B, max_pages]: each sequence's pages, in order.
        lengths: int32 [B]: each sequence's tokens, the new ones included. Left as it is.
        q: The same tokens' queries, [B, S, H, D] or [T, H, D], to be rotated as k is.

    Returns:
        The rotated q in a new, contiguous tensor, or None without a q.

    Example:
        >>> k_pages, v_pages = torch.zeros(2, 10, 16, 2, 64)
        >>> table, lengths = torch.tensor([[7, 2]]).int(), torch.tensor([20]).int()
        >>> k, v = torch.randn(2, 1, 1, 2, 64)
        >>> fulmen.append_kv(k, v, k_pages, v_pages, table, lengths)
        >>> torch.equal(k_pages[2, 3], k[0, 0])
        True
    """
    tensors = {
        "k": k,
        "v": v,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "lengths": lengths,
    }
    if q is not None:
        require_tensors("append_kv", q=q)
        tensors["q"], tensors["q_out"] = q, new_like(q)
    APPEND_KV(tensors, APPEND_KV.parse(options, tensors))
    return tensors.get("q_out")
