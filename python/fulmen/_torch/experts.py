"""Grouped GEMM, and the layer of experts that is made of it."""

from typing import Annotated

from torch import Tensor
from typing_extensions import Required, TypedDict, Unpack

from fulmen._quantized import QuantizedWeight
from fulmen._torch.bridge import new_like
from fulmen._torch.gemm import Activation, BatchInvariant, OutDtype, new_product, shardable_axes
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

_B = ("b", "weight_scale", "block_scale")
_UP = ("up", "up_scales", "up_block_scales")
_DOWN = ("down", "down_scales", "down_block_scales")


class GroupedOptions(TypedDict, total=False):
    bias: Annotated[Tensor | None, Option(None, "[E, N].", axes="n")]
    activation: Activation
    out_dtype: OutDtype
    batch_invariant: BatchInvariant
    backend: Backend


class ExpertsOptions(TypedDict, total=False):
    top_k: Required[Annotated[int, Option(REQUIRED, "1 to 32.")]]
    renormalize: Annotated[
        bool, Option(True, "Take the softmax over the chosen experts, and not over all.")
    ]
    up_bias: Annotated[Tensor | None, Option(None, "[E, 2 I].")]
    down_bias: Annotated[Tensor | None, Option(None, "[E, C].")]
    gate_slope: Annotated[
        float, Option(1.0, "SwiGLU is g * sigmoid(gate_slope * g) * (u + up_offset).")
    ]
    up_offset: Annotated[float, Option(0.0, "See `gate_slope`. gpt-oss has 1.702 and 1.")]
    swiglu_limit: Annotated[
        float | None, Option(None, "First clamps g from above to this, and u on both sides.")
    ]
    batch_invariant: BatchInvariant
    backend: Backend


def _columns(tensors: Tensors) -> int:
    """A b with scales is a weight, whose N comes before its K."""
    return (1, 1, *tensors["b"].shape)[-2 if "weight_scale" in tensors else -1]


def _new_grouped_out(tensors: Tensors, scalars: Scalars) -> Tensor:
    a = tensors["a"]
    return new_product("grouped_gemm", a, [*a.shape[:1], _columns(tensors)], scalars)


def _grouped_shardable(tensors: Tensors, scalars: Scalars) -> str:
    return "" if "weight_scale" in tensors else shardable_axes(scalars, whole_k=False)


def _layer_flops(tensors: Tensors, scalars: Scalars) -> int:
    flops: int = 3 * scalars["top_k"] * tensors["x"].numel() * tensors["up"].shape[1]
    return flops


GROUPED_GEMM = Operation(
    "grouped_gemm",
    inputs={
        "a": Argument(axes="k", autocast=True),
        "b": Argument(axes="kn", autocast=True),
        "group_ends": Argument(),
        **dict.fromkeys(_B[1:], optional()),
    },
    results={"out": Result(_new_grouped_out, "n")},
    options=Options(GroupedOptions),
    flops=lambda tensors, _: 2 * tensors["a"].numel() * _columns(tensors),
    shardable=_grouped_shardable,
)
MIXTURE = Operation(
    "mixture_of_experts",
    inputs={
        "x": Argument(axes="t.", autocast=True),
        "router_logits": Argument(axes="t."),
        "up": Argument(autocast=True),
        "down": Argument(autocast=True),
        **dict.fromkeys((*_UP[1:], *_DOWN[1:]), optional()),
    },
    results={"out": Result(lambda tensors, _: new_like(tensors["x"]), "t.")},
    options=Options(ExpertsOptions),
    flops=_layer_flops,
    shardable=lambda *_: "t",
)


@GROUPED_GEMM.options.spell_out
def grouped_gemm(
    a: Tensor, b: Tensor | QuantizedWeight, group_ends: Tensor, **options: Unpack[GroupedOptions]
) -> Tensor:
    """Computes activation(a @ b[e] + bias[e]) for the rows of each group e.

    Args:
        a: [T, K]. float16, bfloat16 or float32.
        b: [E, K, N], of a's dtype; or what `quantize` made of a weight [E, N, K].
        group_ends: int32 [E] on a's device, non-decreasing. Group e has the rows from the end
            before it to its own, which may be none. Rows past the last end get zeros.

    Returns:
        A contiguous [T, N], or [T, N / 2] with a gated activation. It has no gradient.

    Example:
        >>> b = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
        >>> fulmen.grouped_gemm(torch.ones(4, 1), b, torch.tensor([2, 2, 3]).int()).flatten()
        tensor([1., 1., 3., 0.])
    """
    tensors = {"a": a, "group_ends": group_ends}
    add_weight(tensors, b, _B)
    return GROUPED_GEMM.out(tensors, GROUPED_GEMM.parse(options, tensors))


@MIXTURE.options.spell_out
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    **options: Unpack[ExpertsOptions],
) -> Tensor:
    """Sends each token through the SwiGLU MLPs of its `top_k` experts, and adds them up by weight.

    Args:
        x: [T, C]. float16, bfloat16 or float32.
        router_logits: [T, E], for up to 4,096 experts. Of equal logits, the lower expert wins.
        up: [E, 2 I, C], with each gate's rows first: of x's dtype, or from `quantize`.
        down: [E, C, I], likewise.

    Returns:
        A contiguous [T, C], of x's dtype. It has no gradient.

    Example:
        >>> x, up, down = torch.randn(5, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
        >>> fulmen.mixture_of_experts(x, torch.randn(5, 8), up, down, top_k=2).shape
        torch.Size([5, 64])
    """
    tensors = {"x": x, "router_logits": router_logits}
    add_weight(tensors, up, _UP)
    add_weight(tensors, down, _DOWN)
    return MIXTURE.out(tensors, MIXTURE.parse(options, tensors))
