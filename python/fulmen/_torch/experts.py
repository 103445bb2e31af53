"""Grouped products, and the layer of experts that is made of them."""

import torch
from torch import Tensor

from fulmen._quantized import QuantizedWeight, parts_of
from fulmen._torch import gemm_launch, ops
from fulmen._torch.eager import can_skip_dispatcher
from fulmen._torch.gemm_options import FLOATS, check_shared_options, given, number, refuse_out_dtype
from fulmen._torch.options import refuse, require_tensors


def grouped_gemm(
    a: Tensor,
    b: Tensor | QuantizedWeight,
    group_ends: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Computes activation(a @ b[e] + bias[e]) for the rows of each group e.

    Args:
        a: [T, K]. float16, bfloat16 or float32.
        b: [E, K, N], of a's dtype; or what `quantize` made of a weight [E, N, K].
        group_ends: int32 [E] on a's device, never falling. Group e has the rows from the end before
            it to its own, which may be none. Rows past the last end get zeros.
        bias: [E, N].
        activation: As in `gemm`.
        out_dtype: float16, bfloat16 or float32; a's dtype by default.
        batch_invariant: As in `gemm`.
        backend: Force "cpu", "sm80" or "sm90".

    Returns:
        A contiguous [T, N], or [T, N / 2] with SwiGLU. It has no gradient.
    """
    name = "grouped_gemm"
    values, scales, blocks = parts_of(b)
    check_shared_options(name, activation, False, batch_invariant, backend)
    if out_dtype is not None and out_dtype not in FLOATS:
        refuse_out_dtype(name, out_dtype)
    options = (group_ends, bias, scales, blocks, activation, batch_invariant, backend)
    if can_skip_dispatcher((a, values, group_ends), optional=options[1:4]):
        return gemm_launch.grouped_gemm(a, values, out_dtype, *options)
    optional = given(bias=bias, scales=scales, block_scales=blocks)
    require_tensors(name, a=a, b=values, group_ends=group_ends, **optional)
    out: Tensor = ops.grouped_gemm(a, values, out_dtype, *options)
    return out


def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    top_k: int,
    renormalize: bool = True,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_slope: float = 1.0,
    up_offset: float = 0.0,
    swiglu_limit: float | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Sends each token through the SwiGLU MLPs of its `top_k` experts, and adds them up by weight.

    Args:
        x: [T, C]. float16, bfloat16 or float32.
        router_logits: [T, E], for up to 4,096 experts. Of equal logits, the lower expert wins.
        up: [E, 2 I, C], with each gate's rows first: of x's dtype, or from `quantize`.
        down: [E, C, I], likewise.
        top_k: 1 to 32.
        renormalize: Take the softmax over the chosen experts, and not over all.
        up_bias: [E, 2 I].
        down_bias: [E, C].
        gate_slope: SwiGLU is g * sigmoid(gate_slope * g) * (u + up_offset).
        up_offset: See `gate_slope`. gpt-oss has 1.702 and 1.
        swiglu_limit: First cuts g off above this, and u on both sides.
        batch_invariant: Make a token's bits independent of the other tokens.
        backend: Force "cpu", "sm80" or "sm90".

    Returns:
        A contiguous [T, C], of x's dtype. It has no gradient.
    """
    name = "mixture_of_experts"
    check_shared_options(name, None, False, batch_invariant, backend)
    if not isinstance(top_k, int) or isinstance(top_k, bool):
        refuse(name, "top_k", "an int", top_k)
    if not 0 < top_k < 2**31:
        raise ValueError(f"{name}: top_k is {top_k}; expected 1 to 32")
    if not isinstance(renormalize, bool):
        refuse(name, "renormalize", "a bool", renormalize)
    gate = (
        number(name, "gate_slope", "a number", gate_slope),
        number(name, "up_offset", "a number", up_offset),
        None if swiglu_limit is None else number(name, "swiglu_limit", "a number", swiglu_limit),
    )
    (first, *up_scales), (second, *down_scales) = parts_of(up), parts_of(down)
    optional = (up_bias, down_bias, *up_scales, *down_scales)
    options = (router_logits, *optional, top_k, renormalize, *gate, batch_invariant, backend)
    if can_skip_dispatcher((x, first, second, router_logits), optional=optional):
        return gemm_launch.mixture_of_experts(x, first, second, *options)
    biases = given(up_bias=up_bias, down_bias=down_bias)
    require_tensors(name, x=x, router_logits=router_logits, up=first, down=second, **biases)
    out: Tensor = ops.mixture_of_experts(x, first, second, *options)
    return out
