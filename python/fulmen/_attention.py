"""The public attention functions."""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from fulmen import _launch, ops
from fulmen._eager import can_skip_dispatcher
from fulmen._options import TENSOR_OPTIONS, flatten_options, require_dtype_or_none, require_tensors


class _Keywords(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: Sequence[int | None]
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_offset: int | Tensor | None
    out_dtype: torch.dtype | None
    deterministic: bool
    backend: str | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **_: Unpack[_Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **_: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] = (None, None),
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax(scale * q @ k.T) @ v exactly, without storing the scores.

    Query i stands at position p = i + q_offset. A row that sees no key gives 0, an LSE of -inf
    and no gradient.

    Args:
        q: [B, Sq, H, D], or [T, H, D] when packed. float16 or bfloat16, and on the CPU float32
            too. D is at most 256.
        k: [B, Sk, Hk, D], or [Tk, Hk, D] when packed. Head h reads head h // (H // Hk).
        v: As k.
        causal: Keep the keys j <= p.
        scale: Multiplies q @ k.T; 1 / sqrt(D) by default.
        window: (left, right) keeps the keys p - left <= j <= p + right. None is no bound.
        cu_seqlens_q: int32 [B + 1], on q's device: where each packed sequence starts.
        cu_seqlens_k: The same for k and v. Give both or neither.
        q_offset: An int, or int32 [B]. By default each sequence's Sk - Sq.
        out_dtype: q's dtype, or torch.float32.
        deterministic: Make the backward pass give the same bits on every run, as the forward pass
            always does. torch.use_deterministic_algorithms(True) implies it.
        return_lse: Also return the natural log of each row's softmax denominator.
        backend: Force "cpu" or "sm90".

    Returns:
        The output, contiguous and of q's shape; with return_lse, also the float32 LSE, [B, H, Sq]
        or [H, T]. Both are differentiable.
    """
    options = flatten_options(
        "attention",
        causal,
        scale,
        window,
        cu_seqlens_q,
        cu_seqlens_k,
        q_offset,
        deterministic,
        backend,
    )
    if can_skip_dispatcher((q, k, v), options[:TENSOR_OPTIONS]):
        if return_lse:
            return _launch.attention(q, k, v, out_dtype, *options)
        return _launch.attention_without_lse(q, k, v, out_dtype, options)
    require_tensors("attention", q=q, k=k, v=v)
    require_dtype_or_none("attention", out_dtype)
    out: Tensor
    out, lse = ops.attention(q, k, v, out_dtype, *options)
    return (out, lse) if return_lse else out


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] = (None, None),
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes (dq, dk, dv) from the gradients of attention's output and, optionally, its LSE.

    The options are those of `attention`. `out` and `lse` may have been merged over more keys than
    k holds, as in ring attention: dq is then these keys' share, and dk and dv are these queries'.
    `dout` and `out` have q's dtype or float32, and `out_dtype` is the dtype of the gradients.
    """
    operation = "attention_backward"
    options = flatten_options(
        operation,
        causal,
        scale,
        window,
        cu_seqlens_q,
        cu_seqlens_k,
        q_offset,
        deterministic,
        backend,
    )
    tensors = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    if dlse is not None:
        tensors["dlse"] = dlse
    if can_skip_dispatcher(tuple(tensors.values()), options[:TENSOR_OPTIONS]):
        return _launch.attention_backward(q, k, v, out_dtype, out, lse, dout, dlse, *options)
    require_tensors(operation, **tensors)
    require_dtype_or_none(operation, out_dtype)
    dq, dk, dv = ops.attention_backward(q, k, v, out_dtype, out, lse, dout, dlse, *options)
    return dq, dk, dv


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Combines attention over two disjoint sets of keys into the (out, lse) of attention over both.

    The layouts are those that `attention` returns, packed or not. The output has the dtype of
    out_a and out_b, or float32 when those differ. A side whose LSE is -inf is ignored. Both
    results are differentiable.
    """
    if can_skip_dispatcher((out_a, lse_a, out_b, lse_b)):
        return _launch.merge_attention(out_a, lse_a, out_b, lse_b)
    require_tensors("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    out, lse = ops.merge_attention(out_a, lse_a, out_b, lse_b)
    return out, lse
