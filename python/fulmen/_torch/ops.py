"""The operators under torch.ops.fulmen, with their fake, autograd and autocast kernels.

Importing this module registers them, which is all that loading an exported program needs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.function import _SingleLevelFunction

from fulmen import _quantized
from fulmen._torch import gemm_gradients, gemm_launch, launch
from fulmen._torch.gemm_options import (
    EXPERTS_OPTIONS_SCHEMA,
    GEMM_OPTIONS_SCHEMA,
    GROUPED_OPTIONS_SCHEMA,
    LINEAR_OPTIONS_SCHEMA,
)
from fulmen._torch.options import OPTION_COUNT, OPTIONS_SCHEMA, TENSOR_OPTIONS, Option
from fulmen._torch.paged_options import APPEND_OPTIONS_SCHEMA, PAGED_OPTIONS_SCHEMA
from fulmen._torch.registration import (
    LIBRARY,
    FirstDerivative,
    below_autograd,
    define,
    inside_function,
    refuse_autograd,
    register_autocast,
    register_autograd,
)
from fulmen._torch.variant import PAGED_VARIANT_SCHEMA, VARIANT_SCHEMA, VARIANT_TENSORS

_INPUTS = "Tensor q, Tensor k, Tensor v, ScalarType? out_dtype"
_RESULTS = "Tensor out, Tensor lse, Tensor dout, Tensor? dlse"
_PARTIALS = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"
_PAGE_LISTS = "Tensor page_table, Tensor lengths"
_PAGED = f"Tensor q, Tensor k_pages, Tensor v_pages, {_PAGE_LISTS}, {PAGED_OPTIONS_SCHEMA}"


def _new_results(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *_: Option
) -> tuple[Tensor, Tensor]:
    return launch.new_output("attention", q, v, out_dtype), launch.new_lse(q)


def _new_paged_results(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, *_: Option
) -> tuple[Tensor, Tensor]:
    return launch.new_output("paged_attention", q, v_pages, None), launch.new_lse(q)


attention = define(
    "attention",
    f"{_INPUTS}, {OPTIONS_SCHEMA}",
    outputs=2,
    kernel=launch.attention,
    fake=_new_results,
)
attention_backward = define(
    "attention_backward",
    f"{_INPUTS}, {_RESULTS}, {OPTIONS_SCHEMA}",
    outputs=3,
    kernel=launch.attention_backward,
    fake=lambda q, k, v, out_dtype, *_: launch.new_gradients(q, k, v, out_dtype),
)
attention_variant = define(
    "attention_variant",
    f"{_INPUTS}, {OPTIONS_SCHEMA}, {VARIANT_SCHEMA}",
    outputs=2,
    kernel=launch.attention,
    fake=_new_results,
)
attention_variant_backward = define(
    "attention_variant_backward",
    f"{_INPUTS}, {_RESULTS}, bool wants_dbias, bool wants_dsinks, {OPTIONS_SCHEMA}, "
    f"{VARIANT_SCHEMA}",
    outputs=5,
    kernel=launch.attention_variant_backward,
    fake=launch.new_variant_gradients,
)
merge_attention = define(
    "merge_attention",
    _PARTIALS,
    outputs=2,
    kernel=launch.merge_attention,
    fake=launch.new_merged,
)
merge_attention_backward = define(
    "merge_attention_backward",
    f"Tensor dout, Tensor? dlse, {_PARTIALS}",
    outputs=4,
    kernel=launch.merge_attention_backward,
    fake=lambda dout, dlse, *partials: tuple(map(launch.new_like, partials)),
)
paged_attention = define(
    "paged_attention",
    _PAGED,
    outputs=2,
    kernel=launch.paged_attention,
    fake=_new_paged_results,
)
paged_attention_variant = define(
    "paged_attention_variant",
    f"{_PAGED}, {PAGED_VARIANT_SCHEMA}",
    outputs=2,
    kernel=launch.paged_attention,
    fake=_new_paged_results,
)
# torch can't functionalise an operator that mutates and has an optional result, hence q_out.
append_kv = define(
    "append_kv",
    f"Tensor k, Tensor v, Tensor(a!) k_pages, Tensor(b!) v_pages, {_PAGE_LISTS}, Tensor? q, "
    f"Tensor(c!)? q_out, {APPEND_OPTIONS_SCHEMA}",
    outputs=0,
    kernel=launch.append_kv,
    fake=lambda *_: None,
)
gemm = define(
    "gemm",
    f"Tensor a, Tensor b, ScalarType? out_dtype, {GEMM_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=gemm_launch.gemm,
    fake=lambda a, b, dtype, *options: gemm_launch.new_gemm_result(a, b, dtype, options),
)
linear = define(
    "linear",
    f"Tensor x, Tensor weight, ScalarType? out_dtype, {LINEAR_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=gemm_launch.linear,
    fake=lambda x, w, dtype, *options: gemm_launch.new_linear_result(x, w, dtype, options),
)
quantize = define(
    "quantize",
    "Tensor weight, str format",
    outputs=3,
    kernel=_quantized.quantize,
    fake=_quantized.new_quantized,
)
grouped_gemm = define(
    "grouped_gemm",
    f"Tensor a, Tensor b, ScalarType? out_dtype, {GROUPED_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=gemm_launch.grouped_gemm,
    fake=lambda a, b, dtype, *options: gemm_launch.new_grouped_result(a, b, dtype, options),
)
mixture_of_experts = define(
    "mixture_of_experts",
    f"Tensor x, Tensor up, Tensor down, {EXPERTS_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=gemm_launch.mixture_of_experts,
    fake=lambda x, *_: launch.new_like(x, x.dtype),
)


class Attention(_SingleLevelFunction):
    """Differentiates the output and the LSE."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *options: Option
    ) -> tuple[Tensor, Tensor]:
        _refuse_fp8_gradients(q)
        out, lse = inside_function(attention, q, k, v, out_dtype, *options)
        ctx.save_for_backward(q, k, v, out, lse, *options[:TENSOR_OPTIONS])
        ctx.scalar_options = options[TENSOR_OPTIONS:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tensor_options = ctx.saved_tensors
        options = (*tensor_options, *ctx.scalar_options)
        if dout is None:
            dout = torch.zeros_like(out)
        # The saved tensors already have the forward pass's dtype, whatever autocast says now.
        with torch._C._DisableAutocast():
            gradients = attention_backward(q, k, v, None, out, lse, dout, dlse, *options)
        return (*gradients, None, *[None] * len(options))


class AttentionVariant(_SingleLevelFunction):
    """As Attention, and differentiates by the bias and the sinks too."""

    BIAS = 4 + OPTION_COUNT
    """The bias's place among the arguments. The sinks follow it."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        _refuse_fp8_gradients(arguments[0])
        options, variant = arguments[4 : AttentionVariant.BIAS], arguments[AttentionVariant.BIAS :]
        for place in range(AttentionVariant.BIAS + 2, AttentionVariant.BIAS + VARIANT_TENSORS):
            if ctx.needs_input_grad[place]:
                name = attention_variant._schema.arguments[place].name.replace("_scales", "_scale")
                raise NotImplementedError(
                    f"fulmen.attention has no gradient for {name}, which requires one. Detach it"
                )
        out, lse = inside_function(attention_variant, *arguments)
        tensors = (*options[:TENSOR_OPTIONS], *variant[:VARIANT_TENSORS])
        ctx.save_for_backward(*arguments[:3], out, lse, *tensors)
        ctx.scalars = (options[TENSOR_OPTIONS:], variant[VARIANT_TENSORS:])
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tensors = ctx.saved_tensors
        options = (*tensors[:TENSOR_OPTIONS], *ctx.scalars[0])
        variant = (*tensors[TENSOR_OPTIONS:], *ctx.scalars[1])
        wanted = ctx.needs_input_grad[AttentionVariant.BIAS :][:2]
        if dout is None:
            dout = torch.zeros_like(out)
        with torch._C._DisableAutocast():
            dq, dk, dv, *further = attention_variant_backward(
                q, k, v, None, out, lse, dout, dlse, *wanted, *options, *variant
            )
        further = [x if want else None for x, want in zip(further, wanted, strict=True)]
        return (dq, dk, dv, None, *[None] * len(options), *further, *[None] * (len(variant) - 2))


def _refuse_fp8_gradients(q: Tensor) -> None:
    if q.dtype is torch.float8_e4m3fn:
        raise NotImplementedError(
            "fulmen.attention has no gradients for FP8 inputs, but an argument requires one. "
            "Detach it, or call it under torch.no_grad()"
        )


class MergeAttention(_SingleLevelFunction):
    """Differentiates the merged output and LSE."""

    @staticmethod
    def forward(ctx: Any, *partials: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = inside_function(merge_attention, *partials)
        ctx.save_for_backward(*partials)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        partials = ctx.saved_tensors
        if dout is None:
            dout = torch.zeros_like(partials[0])
        return merge_attention_backward(dout, dlse, *partials)


class Gemm(_SingleLevelFunction):
    """Differentiates the factors that are not in 8 bits, the bias and c."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _refuse_quantized_gradients(gemm, arguments)
        a, b, _, bias, _, a_scales, b_scales, *ctx.scalars = arguments
        ctx.save_for_backward(a, b, bias, a_scales, b_scales)
        return inside_function(gemm, *arguments)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias, a_scales, b_scales = ctx.saved_tensors
        product = gemm_gradients.Product(a, b, bias, None, a_scales, b_scales, *ctx.scalars)
        return _product_gradients(ctx, product, dout)


class Linear(_SingleLevelFunction):
    """Differentiates x, a weight that is not quantised, the bias and the residual."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _refuse_quantized_gradients(linear, arguments)
        x, weight, _, bias, _, scales, blocks, *ctx.scalars = arguments
        ctx.save_for_backward(x, weight, bias, scales, blocks)
        return inside_function(linear, *arguments)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, scales, blocks = ctx.saved_tensors
        if blocks is not None:
            weight = _quantized.QuantizedWeight(weight, scales, blocks).dequantize(x.dtype)
            scales = None
        elif scales is not None and scales.dim() == 2:
            scales = scales.mT
        product = gemm_gradients.Product(
            x, weight.mT, bias, None, None, scales, None, None, 1.0, 1.0, *ctx.scalars
        )
        dx, dweight, *others = _product_gradients(ctx, product, dout)
        return dx, None if dweight is None else dweight.mT, *others


def _product_gradients(
    ctx: Any, product: gemm_gradients.Product, dout: Tensor
) -> tuple[Tensor | None, ...]:
    """One for each argument of gemm or linear, which start alike."""
    needs_a, needs_b, _, needs_bias, needs_c, *rest = ctx.needs_input_grad
    with torch._C._DisableAutocast():
        da, db, dbias, dc = gemm_gradients.gradients(
            product, dout, (needs_a, needs_b, needs_bias, needs_c)
        )
    return da, db, None, dbias, dc, *[None] * len(rest)


def _refuse_quantized_gradients(operator: OpOverload, arguments: tuple[object, ...]) -> None:
    for place, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and argument.requires_grad:
            name = operator._schema.arguments[place].name.replace("_scales", "_scale")
            if argument.itemsize == 1 or name.endswith("_scale"):
                raise NotImplementedError(
                    f"fulmen.{operator._opname} has no gradient for 8-bit factors and their "
                    f"scales, but {name} requires one. Detach it"
                )


register_autograd(attention, Attention)
register_autograd(attention_variant, AttentionVariant)
register_autograd(merge_attention, MergeAttention)
register_autograd(gemm, Gemm)
register_autograd(linear, Linear)
LIBRARY.impl(quantize, partial(below_autograd, quantize), "Autograd")
for _operator in (attention_backward, attention_variant_backward, merge_attention_backward):
    register_autograd(_operator, FirstDerivative, _operator)
for _operator in (paged_attention, paged_attention_variant, append_kv):
    refuse_autograd(_operator, ", or train with fulmen.attention")
for _operator in (grouped_gemm, mixture_of_experts):
    refuse_autograd(_operator)
for _operator, _inputs in (
    (attention, 3),
    (attention_backward, 3),
    (attention_variant, 3),
    (attention_variant_backward, 3),
    (gemm, 2),
    (linear, 2),
    (grouped_gemm, 2),
    (mixture_of_experts, 3),
):
    register_autocast(_operator, "cpu", _inputs)
    register_autocast(_operator, "cuda", _inputs)
