"""A layer of experts: with its own router, or with given routes."""

from typing import Annotated

import torch
from torch import Tensor
from typing_extensions import Required, TypedDict, Unpack

from fulmen._arguments import require_tensors
from fulmen._quantized import QuantizedWeight
from fulmen._torch import experts_training
from fulmen._torch.bridge import like
from fulmen._torch.experts_training import DOWN, UP
from fulmen._torch.gemm import BatchInvariant, refuse_8_bit_gradients
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import (
    REQUIRED,
    Argument,
    Backend,
    Option,
    Options,
    Scalars,
    Tensors,
    optional,
)
from fulmen._torch.quantize import add_weight

_MOST_CHOICES = 32


class _RouterOptions(TypedDict, total=False):
    top_k: Required[Annotated[int, Option(REQUIRED, f"1 to {_MOST_CHOICES}.")]]
    renormalize: Annotated[
        bool, Option(True, "Take the softmax over the chosen experts, and not over all.")
    ]


class ExpertsOptions(TypedDict, total=False):
    up_bias: Annotated[Tensor | None, Option(None, "[E, 2 I].", gradient=True)]
    down_bias: Annotated[Tensor | None, Option(None, "[E, C].", gradient=True)]
    gate_slope: Annotated[
        float, Option(1.0, "SwiGLU is g * sigmoid(gate_slope * g) * (u + up_offset).")
    ]
    up_offset: Annotated[float, Option(0.0, "See `gate_slope`. gpt-oss has 1.702 and 1.")]
    swiglu_limit: Annotated[
        float | None, Option(None, "First clamps g from above to this, and u on both sides.")
    ]
    batch_invariant: BatchInvariant
    backend: Backend


class MixtureOptions(_RouterOptions, ExpertsOptions, total=False):
    pass


def _flops(tensors: Tensors, scalars: Scalars) -> int:
    choices = tensors["expert_ids"].shape[1] if "expert_ids" in tensors else scalars["top_k"]
    flops: int = 3 * choices * tensors["x"].numel() * tensors["up"].shape[1]
    return flops


_LAYER = {
    "x": Argument(axes="t.", gradient=True, autocast=True),
    **dict.fromkeys(("up", "down"), Argument(gradient=True, autocast=True)),
    **dict.fromkeys((*UP[1:], *DOWN[1:]), optional()),
}

MIXTURE = Operation(
    "mixture_of_experts",
    inputs={**_LAYER, "router_logits": Argument(axes="t.")},
    results={"out": Result(like("x"), "t.")},
    options=Options(MixtureOptions),
    advice=", or trace the function while its inputs require gradients",
    flops=_flops,
    shardable=lambda *_: "t",
)
ROUTED = Operation(
    "routed_experts",
    inputs={
        **_LAYER,
        "expert_ids": Argument(axes="t."),
        "expert_weights": Argument(axes="t.", gradient=True),
    },
    results=experts_training.RESULTS,
    options=Options(ExpertsOptions),
    gradients=experts_training.gradients,
    check_gradients=lambda tensors: refuse_8_bit_gradients("routed_experts", tensors),
    flops=_flops,
    shardable=lambda *_: "t",
    kernel=experts_training.forward,
)


@MIXTURE.options.spell_out
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    **options: Unpack[MixtureOptions],
) -> Tensor:
    """Sends each token through the SwiGLU MLPs of its `top_k` experts, and adds them up by weight.

    When a gradient is needed it routes the tokens and calls `routed_experts`, which rounds once
    more.

    Args:
        x: [T, C]. float16, bfloat16 or float32.
        router_logits: [T, E], for up to 4,096 experts. Of equal logits, the lower expert wins.
        up: [E, 2 I, C], with each gate's rows first: of x's dtype, or from `quantize`.
        down: [E, C, I], likewise.

    Returns:
        A contiguous [T, C], of x's dtype. It is differentiable in everything but a quantised
        weight.

    Example:
        >>> x, up, down = torch.randn(5, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
        >>> fulmen.mixture_of_experts(x, torch.randn(5, 8), up, down, top_k=2).shape
        torch.Size([5, 64])
    """
    if "top_k" not in options:
        raise TypeError("mixture_of_experts() missing required keyword-only argument 'top_k'")
    tensors = {"x": x, "router_logits": router_logits}
    add_weight(tensors, up, UP)
    add_weight(tensors, down, DOWN)
    scalars = MIXTURE.parse(options, tensors)
    if torch.is_grad_enabled():
        for tensor in tensors.values():
            if getattr(tensor, "requires_grad", False):
                route(tensors, scalars)
                return ROUTED(tensors, scalars)["out"]
    return MIXTURE.out(tensors, scalars)


def route(tensors: Tensors, scalars: Scalars) -> None:
    """Replaces a call's router by its routes, differentiably."""
    require_tensors("mixture_of_experts", **tensors)
    logits, top_k = tensors.pop("router_logits"), scalars.pop("top_k")
    shape = [*tensors["x"].shape[:1], *tensors["up"].shape[:1]]
    if list(logits.shape) != shape:
        raise ValueError(
            f"mixture_of_experts: router_logits has shape {list(logits.shape)}; expected {shape}, "
            "the rows of x by the experts of up"
        )
    if not 1 <= top_k <= (most := min(shape[-1], _MOST_CHOICES)):
        raise ValueError(f"mixture_of_experts: top_k is {top_k}; expected 1 to {most}")
    # Unlike topk, a stable sort settles ties. Adding 0 makes -0 and 0 a tie on a GPU too.
    ids = (logits.detach() + 0).sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    tensors["expert_ids"] = ids = ids.contiguous()
    if scalars.pop("renormalize", True):
        tensors["expert_weights"] = logits.gather(1, ids).float().softmax(1)
    else:
        tensors["expert_weights"] = logits.float().softmax(1).gather(1, ids)


@ROUTED.options.spell_out
def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    **options: Unpack[ExpertsOptions],
) -> Tensor:
    """As `mixture_of_experts`, for routes that any router has chosen.

    Args:
        x: [T, C]. float16, bfloat16 or float32.
        expert_ids: int32 or int64 [T, k]. A choice outside 0 to E - 1 is skipped.
        expert_weights: [T, k]: what multiplies each chosen expert's result.
        up: [E, 2 I, C], with each gate's rows first: of x's dtype, or from `quantize`.
        down: [E, C, I], likewise.

    Returns:
        A contiguous [T, C], of x's dtype. It is differentiable in everything but the ids and a
        quantised weight.

    Example:
        >>> x, up, down = torch.randn(5, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
        >>> weights, ids = torch.randn(5, 8).sigmoid().topk(2)
        >>> fulmen.routed_experts(x, ids, weights, up, down).shape
        torch.Size([5, 64])
    """
    require_tensors("routed_experts", expert_weights=expert_weights)
    tensors = {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights.float()}
    add_weight(tensors, up, UP)
    add_weight(tensors, down, DOWN)
    return ROUTED(tensors, ROUTED.parse(options, tensors))["out"]
