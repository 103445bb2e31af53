"""The operators under torch.ops.fulmen, with their fake, autograd and autocast kernels.

Importing this module registers them, which is all that loading an exported program needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from fulmen import _gemm_gradients, _gemm_launch, _launch
from fulmen._gemm_options import GEMM_OPTIONS_SCHEMA, LINEAR_OPTIONS_SCHEMA
from fulmen._options import OPTIONS_SCHEMA, TENSOR_OPTIONS, Option
from fulmen._paged_options import APPEND_OPTIONS_SCHEMA, PAGED_OPTIONS_SCHEMA

_LIBRARY = torch.library.Library("fulmen", "DEF")
_INPUTS = "Tensor q, Tensor k, Tensor v, ScalarType? out_dtype"
_PARTIALS = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"
_PAGE_LISTS = "Tensor page_table, Tensor lengths"


def _define(
    name: str, arguments: str, outputs: int, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> OpOverload:
    results = ", ".join(["Tensor"] * outputs)
    _LIBRARY.define(f"{name}({arguments}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{name}", fake, lib=_LIBRARY)
    operator: OpOverload = getattr(torch.ops.fulmen, name).default
    return operator


attention = _define(
    "attention",
    f"{_INPUTS}, {OPTIONS_SCHEMA}",
    outputs=2,
    kernel=_launch.attention,
    fake=lambda q, k, v, out_dtype, *_: (
        _launch.new_output("attention", q, out_dtype),
        _launch.new_lse(q),
    ),
)
attention_backward = _define(
    "attention_backward",
    f"{_INPUTS}, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {OPTIONS_SCHEMA}",
    outputs=3,
    kernel=_launch.attention_backward,
    fake=lambda q, k, v, out_dtype, *_: _launch.new_gradients(q, k, v, out_dtype),
)
merge_attention = _define(
    "merge_attention",
    _PARTIALS,
    outputs=2,
    kernel=_launch.merge_attention,
    fake=_launch.new_merged,
)
merge_attention_backward = _define(
    "merge_attention_backward",
    f"Tensor dout, Tensor? dlse, {_PARTIALS}",
    outputs=4,
    kernel=_launch.merge_attention_backward,
    fake=lambda dout, dlse, *partials: tuple(map(_launch.new_like, partials)),
)
paged_attention = _define(
    "paged_attention",
    f"Tensor q, Tensor k_pages, Tensor v_pages, {_PAGE_LISTS}, {PAGED_OPTIONS_SCHEMA}",
    outputs=2,
    kernel=_launch.paged_attention,
    fake=lambda q, *_: (_launch.new_like(q), _launch.new_lse(q)),
)
# torch can't functionalise an operator that mutates and has an optional result, hence q_out.
append_kv = _define(
    "append_kv",
    f"Tensor k, Tensor v, Tensor(a!) k_pages, Tensor(b!) v_pages, {_PAGE_LISTS}, Tensor? q, "
    f"Tensor(c!)? q_out, {APPEND_OPTIONS_SCHEMA}",
    outputs=0,
    kernel=_launch.append_kv,
    fake=lambda *_: None,
)
gemm = _define(
    "gemm",
    f"Tensor a, Tensor b, ScalarType? out_dtype, {GEMM_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=_gemm_launch.gemm,
    fake=lambda a, b, dtype, *options: _gemm_launch.new_gemm_result(a, b, dtype, options),
)
linear = _define(
    "linear",
    f"Tensor x, Tensor weight, ScalarType? out_dtype, {LINEAR_OPTIONS_SCHEMA}",
    outputs=1,
    kernel=_gemm_launch.linear,
    fake=lambda x, w, dtype, *options: _gemm_launch.new_linear_result(x, w, dtype, options),
)
quantize = _define(
    "quantize",
    "Tensor weight, str format",
    outputs=2,
    kernel=_gemm_launch.quantize,
    fake=_gemm_launch.new_quantized,
)


def _below_autograd(operator: OpOverload, *arguments: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def _inside_function(operator: OpOverload, *arguments: object) -> Any:
    """Under nested torch.func transforms each level runs the autograd kernel in turn.

    A function's forward runs with both kinds of differentiation off, which would hide the call
    from the outer levels.
    """
    if not torch._C._are_functorch_transforms_active():
        return _below_autograd(operator, *arguments)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return _below_autograd(operator, *arguments)


class Attention(_SingleLevelFunction):
    """Differentiates the output and the LSE."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *options: Option
    ) -> tuple[Tensor, Tensor]:
        out, lse = _inside_function(attention, q, k, v, out_dtype, *options)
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


class MergeAttention(_SingleLevelFunction):
    """Differentiates the merged output and LSE."""

    @staticmethod
    def forward(ctx: Any, *partials: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = _inside_function(merge_attention, *partials)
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
        return _inside_function(gemm, *arguments)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias, a_scales, b_scales = ctx.saved_tensors
        product = _gemm_gradients.Product(a, b, bias, None, a_scales, b_scales, *ctx.scalars)
        return _product_gradients(ctx, product, dout)


class Linear(_SingleLevelFunction):
    """Differentiates x, a weight that is not quantised, the bias and the residual."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _refuse_quantized_gradients(linear, arguments)
        x, weight, _, bias, _, scales, *ctx.scalars = arguments
        ctx.save_for_backward(x, weight, bias, scales)
        return _inside_function(linear, *arguments)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, scales = ctx.saved_tensors
        product = _gemm_gradients.Product(
            x, weight.mT, bias, None, None, scales, None, None, 1.0, 1.0, *ctx.scalars
        )
        dx, dweight, *others = _product_gradients(ctx, product, dout)
        return dx, None if dweight is None else dweight.mT, *others


def _product_gradients(
    ctx: Any, product: _gemm_gradients.Product, dout: Tensor
) -> tuple[Tensor | None, ...]:
    """One for each argument of gemm or linear, which start alike."""
    needs_a, needs_b, _, needs_bias, needs_c, *rest = ctx.needs_input_grad
    with torch._C._DisableAutocast():
        da, db, dbias, dc = _gemm_gradients.gradients(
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


class FirstDerivative(_SingleLevelFunction):
    """Runs a backward operator and leaves a node that refuses to be differentiated.

    Without the node, autograd would take the gradients for constants, and a second derivative
    would silently lack their share.
    """

    @staticmethod
    def forward(ctx: Any, operator: OpOverload, *arguments: object) -> Any:
        ctx.operation = operator._opname.removesuffix("_backward")
        return _inside_function(operator, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"fulmen.{ctx.operation} has no second derivative: its gradients can't be "
            "differentiated again"
        )


def _register_autograd(operator: OpOverload, function: Any, *leading: object) -> None:
    # torch.library.register_autograd would drop forward-mode tangents without a word. Only a
    # single-level function can run inside a kernel under torch.func's transforms.
    def kernel(*arguments: object) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"fulmen.{operator._opname} does not support forward-mode automatic "
                "differentiation; use reverse mode"
            )
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            with enable_single_level_autograd_function():
                return function.apply(*leading, *arguments)
        return _below_autograd(operator, *arguments)

    _LIBRARY.impl(operator, kernel, "Autograd")


def _refuse_autograd(operator: OpOverload) -> None:
    # At the call, not in the backward pass: a pool keeps no history, so a gradient that should
    # reach k and v through it would otherwise be dropped without a word.
    def kernel(*arguments: object) -> Any:
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=True):
            if isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled():
                reason = "requires one. Call it under torch.no_grad() or torch.inference_mode()"
            elif forward_ad._current_level >= 0 and _has_tangent(argument):
                reason = "has a forward-mode tangent. Detach it"
            else:
                continue
            name = parameter.name.replace("_scales", "_scale")
            raise NotImplementedError(
                f"fulmen.{operator._opname} has no gradient, but {name} {reason}, or train with "
                "fulmen.attention"
            )
        return _below_autograd(operator, *arguments)

    _LIBRARY.impl(operator, kernel, "Autograd")


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _register_autocast(operator: OpOverload, device_type: str, inputs: int) -> None:
    # torch.library.register_autocast would fix one dtype, and would cast the LSE as well.
    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return tensor.to(torch.get_autocast_dtype(device_type)) if eligible else tensor

    def kernel(*arguments: Any) -> Any:
        with torch._C._DisableAutocast():
            return operator(*map(cast, arguments[:inputs]), *arguments[inputs:])

    _LIBRARY.impl(operator, kernel, f"Autocast{device_type.upper()}")


_register_autograd(attention, Attention)
_register_autograd(merge_attention, MergeAttention)
_register_autograd(gemm, Gemm)
_register_autograd(linear, Linear)
_LIBRARY.impl(quantize, partial(_below_autograd, quantize), "Autograd")
for _operator in (attention_backward, merge_attention_backward):
    _register_autograd(_operator, FirstDerivative, _operator)
for _operator in (paged_attention, append_kv):
    _refuse_autograd(_operator)
for _operator, _inputs in ((attention, 3), (attention_backward, 3), (gemm, 2), (linear, 2)):
    _register_autocast(_operator, "cpu", _inputs)
    _register_autocast(_operator, "cuda", _inputs)
