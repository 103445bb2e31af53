"""How an operator gets its fake, autograd and autocast kernels. `ops` lists the operators."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

LIBRARY = torch.library.Library("fulmen", "DEF")


def _any_requires_grad_in_python(*arguments: object) -> bool:
    return any(isinstance(argument, Tensor) and argument.requires_grad for argument in arguments)


# torch's own is faster, but 2.6 lacks it.
_any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad_in_python)


def define(
    name: str, arguments: str, outputs: int, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> OpOverload:
    results = ", ".join(["Tensor"] * outputs)
    LIBRARY.define(f"{name}({arguments}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{name}", fake, lib=LIBRARY)
    operator: OpOverload = getattr(torch.ops.fulmen, name).default
    return operator


def function_name(operator: OpOverload) -> str:
    """What the caller knows the operator as."""
    name: str = operator._opname
    return name.replace("_variant", "")


def below_autograd(operator: OpOverload, *arguments: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def inside_function(operator: OpOverload, *arguments: object) -> Any:
    """Under nested torch.func transforms each level runs the autograd kernel in turn.

    A function's forward runs with both kinds of differentiation off, which would hide the call
    from the outer levels.
    """
    if not torch._C._are_functorch_transforms_active():
        return below_autograd(operator, *arguments)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return below_autograd(operator, *arguments)


class FirstDerivative(_SingleLevelFunction):
    """Runs a backward operator and leaves a node that refuses to be differentiated.

    Without the node, autograd would take the gradients for constants, and a second derivative
    would silently lack their share.
    """

    @staticmethod
    def forward(ctx: Any, operator: OpOverload, *arguments: object) -> Any:
        ctx.operation = function_name(operator).removesuffix("_backward")
        return inside_function(operator, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"fulmen.{ctx.operation} has no second derivative: its gradients can't be "
            "differentiated again"
        )


def register_autograd(operator: OpOverload, function: Any, *leading: object) -> None:
    # torch.library.register_autograd would drop forward-mode tangents without a word. Only a
    # single-level function can run inside a kernel under torch.func's transforms.
    def kernel(*arguments: object) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"fulmen.{function_name(operator)} does not support forward-mode automatic "
                "differentiation; use reverse mode"
            )
        if torch.is_grad_enabled() and _any_requires_grad(*arguments):
            with enable_single_level_autograd_function():
                return function.apply(*leading, *arguments)
        return below_autograd(operator, *arguments)

    LIBRARY.impl(operator, kernel, "Autograd")


def refuse_autograd(operator: OpOverload, advice: str = "") -> None:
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
                f"fulmen.{function_name(operator)} has no gradient, but {name} {reason}{advice}"
            )
        return below_autograd(operator, *arguments)

    LIBRARY.impl(operator, kernel, "Autograd")


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def register_autocast(operator: OpOverload, device_type: str, inputs: int) -> None:
    # torch.library.register_autocast would fix one dtype, and would cast the LSE as well.
    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return tensor.to(torch.get_autocast_dtype(device_type)) if eligible else tensor

    def kernel(*arguments: Any) -> Any:
        with torch._C._DisableAutocast():
            return operator(*map(cast, arguments[:inputs]), *arguments[inputs:])

    LIBRARY.impl(operator, kernel, f"Autocast{device_type.upper()}")
