"""The public attention functions."""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from fulmen._torch import launch, ops
from fulmen._torch.block_mask import BlockMask
from fulmen._torch.eager import can_skip_dispatcher
from fulmen._torch.options import (
    TENSOR_OPTIONS,
    Option,
    flatten_options,
    require_dtype_or_none,
    require_tensors,
)
from fulmen._torch.variant import VARIANT_TENSORS, flatten_variant


class _Keywords(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: Sequence[int | None]
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_offset: int | Tensor | None
    out_dtype: torch.dtype | None
    mask: Tensor | BlockMask | None
    bias: Tensor | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout: float
    dropout_seed: Tensor | None
    q_scale: float | Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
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
    mask: Tensor | BlockMask | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax(scale * q @ k.T) @ v exactly, without storing the scores.

    Query i stands at position p = i + q_offset. A row that sees no key gives 0, an LSE of -inf
    (or its sink) and no gradient. A score is scale * q @ k.T, then softcap, then + bias, then
    - slope * |p - j|, then the masks.

    Args:
        q: [B, Sq, H, D], or [T, H, D] when packed. float16 or bfloat16, and on the CPU float32
            and float8_e4m3fn too. D is at most 256, and on the CPU 512.
        k: [B, Sk, Hk, D], or [Tk, Hk, D] when packed. Head h reads head h // (H // Hk).
        v: As k. On the CPU its head dim may differ, and the output then has it too.
        causal: Keep the keys j <= p.
        scale: Multiplies q @ k.T; 1 / sqrt(D) by default.
        window: (left, right) keeps the keys p - left <= j <= p + right. None is no bound.
        cu_seqlens_q: int32 [B + 1], on q's device: where each packed sequence starts.
        cu_seqlens_k: The same for k and v. Give both or neither.
        q_offset: An int, or int32 [B]. By default each sequence's Sk - Sq.
        out_dtype: q's dtype (bfloat16 for FP8), or torch.float32.
        mask: Boolean, broadcast to [B, H, Sq, Sk], or a BlockMask. True attends. Not when packed.
        bias: Added to the scores; broadcast to [B, H, Sq, Sk]. Differentiable. Not when packed.
        softcap: Turns a score s into softcap * tanh(s / softcap).
        alibi_slopes: [H] or [B, H].
        sinks: [H]: a logit that joins the softmax's denominator only. Differentiable.
        dropout: The probability with which each weight is dropped.
        dropout_seed: int32 [4], on q's device: decides which are. By default drawn from torch's
            generator.
        q_scale: Multiplies the stored q: a positive number, or float32 [H] or [B, H].
        k_scale: The same for k, with Hk for H.
        v_scale: The same for v.
        deterministic: Make the backward pass give the same bits on every run, as the forward pass
            always does. torch.use_deterministic_algorithms(True) implies it.
        return_lse: Also return the natural log of each row's softmax denominator.
        backend: Force "cpu", "sm80" or "sm90".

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
    if (
        dropout == 0.0
        and mask is None
        and bias is None
        and softcap is None
        and alibi_slopes is None
        and sinks is None
        and q_scale is None
        and k_scale is None
        and v_scale is None
    ):
        operator = ops.attention
        direct = can_skip_dispatcher((q, k, v), options[:TENSOR_OPTIONS])
    else:
        require_tensors("attention", q=q)
        variant = flatten_variant(
            "attention",
            q,
            mask,
            bias,
            softcap,
            alibi_slopes,
            sinks,
            dropout,
            dropout_seed,
            q_scale,
            k_scale,
            v_scale,
        )
        operator = ops.attention_variant
        direct = can_skip_dispatcher((q, k, v), options[:TENSOR_OPTIONS], variant[:VARIANT_TENSORS])
        options += variant
    if direct:
        if return_lse:
            return launch.attention(q, k, v, out_dtype, *options)
        return launch.attention_without_lse(q, k, v, out_dtype, options)
    require_tensors("attention", q=q, k=k, v=v)
    require_dtype_or_none("attention", out_dtype)
    out: Tensor
    out, lse = operator(q, k, v, out_dtype, *options)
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
    mask: Tensor | BlockMask | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes (dq, dk, dv) from the gradients of attention's output and, optionally, its LSE.

    The options are those of `attention`. `out` and `lse` may have been merged over more keys than
    k holds, as in ring attention: dq is then these keys' share, and dk and dv are these queries'.
    `dout` and `out` have q's dtype or float32, and `out_dtype` is the dtype of the gradients.
    `dropout` needs the `dropout_seed` that the forward pass was given.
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
    variant: tuple[Option, ...] = ()
    if not (
        dropout == 0.0
        and mask is None
        and bias is None
        and softcap is None
        and alibi_slopes is None
        and sinks is None
        and q_scale is None
        and k_scale is None
        and v_scale is None
    ):
        if dropout_seed is None and dropout != 0.0:
            raise ValueError(
                f"{operation}: dropout came without dropout_seed; expected the one that the "
                "forward pass was given"
            )
        variant = flatten_variant(
            operation,
            q,
            mask,
            bias,
            softcap,
            alibi_slopes,
            sinks,
            dropout,
            dropout_seed,
            q_scale,
            k_scale,
            v_scale,
        )
    arguments = (q, k, v, out_dtype, out, lse, dout, dlse)
    if can_skip_dispatcher(
        tuple(tensors.values()), options[:TENSOR_OPTIONS], variant[:VARIANT_TENSORS]
    ):
        return launch.attention_backward(*arguments, *options, *variant)
    require_tensors(operation, **tensors)
    require_dtype_or_none(operation, out_dtype)
    if variant:
        dq, dk, dv, _, _ = ops.attention_variant_backward(
            *arguments, False, False, *options, *variant
        )
    else:
        dq, dk, dv = ops.attention_backward(*arguments, *options)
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
        return launch.merge_attention(out_a, lse_a, out_b, lse_b)
    require_tensors("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    out, lse = ops.merge_attention(out_a, lse_a, out_b, lse_b)
    return out, lse
