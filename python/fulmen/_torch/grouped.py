"""Grouped GEMM, with its gradients."""

from collections.abc import Collection
from typing import Annotated

import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from fulmen._quantized import QuantizedWeight
from fulmen._torch.gemm import (
    Activation,
    BatchInvariant,
    OutDtype,
    new_product,
    refuse_8_bit_gradients,
    shardable_axes,
)
from fulmen._torch.gemm_gradients import through_activation
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Backend, Option, Options, Scalars, Tensors, optional
from fulmen._torch.quantize import add_weight, weight_of

WEIGHT = ("b", "weight_scale", "block_scale")


class GroupedOptions(TypedDict, total=False):
    bias: Annotated[Tensor | None, Option(None, "[E, N].", axes="n", gradient=True)]
    activation: Activation
    out_dtype: OutDtype
    batch_invariant: BatchInvariant
    backend: Backend


class _OuterOptions(TypedDict, total=False):
    out_dtype: OutDtype
    backend: Backend


def _columns(tensors: Tensors) -> int:
    """A b with scales is a weight, whose N comes before its K."""
    return (1, 1, *tensors["b"].shape)[-2 if "weight_scale" in tensors else -1]


def _new_out(tensors: Tensors, scalars: Scalars) -> Tensor:
    a = tensors["a"]
    return new_product("grouped_gemm", a, [*a.shape[:1], _columns(tensors)], scalars)


def _new_outer(tensors: Tensors, scalars: Scalars) -> Tensor:
    a = tensors["a"]
    size = [tensors["group_ends"].shape[0], a.shape[1], tensors["b"].shape[1]]
    return new_product("grouped_outer_product", a, size, scalars)


def weight_gradient(
    a: Tensor, dout: Tensor, ends: Tensor, like: Tensor, scalars: Scalars
) -> Tensor:
    """Of the b in a @ b[e]. It has `like`'s layout, which autograd would otherwise copy it to."""
    scalars = {"backend": scalars.get("backend")}
    if like.stride(1) == 1:
        return OUTER.out({"a": dout, "b": a, "group_ends": ends}, scalars).mT
    return OUTER.out({"a": a, "b": dout, "group_ends": ends}, scalars)


def group_sums(rows: Tensor, weights: Tensor | None, ends: Tensor, scalars: Scalars) -> Tensor:
    """[E, N], in float32. A product has one order of sums, where index_add would have any."""
    factors = rows.new_ones(rows.shape[0], 8)  # The narrowest that the tensor cores read.
    if weights is not None:
        factors = factors * weights[:, None].to(rows.dtype)
    scalars = {"out_dtype": torch.float32, "backend": scalars.get("backend")}
    return OUTER.out({"a": factors, "b": rows, "group_ends": ends}, scalars)[:, 0]


def _gradients(tensors: Tensors, scalars: Scalars, wanted: Collection[str]) -> Tensors:
    a, ends, dout = tensors["a"], tensors["group_ends"], tensors.pop("dout")
    bare = {**scalars, "activation": None, "out_dtype": None}
    if activation := scalars.get("activation"):
        sums = GROUPED_GEMM.out(tensors, {**bare, "out_dtype": torch.float32})
        dout = through_activation(activation, sums, dout.float())
    found = {}
    if "bias" in wanted:
        found["dbias"] = group_sums(dout.contiguous(), None, ends, scalars)
    dout = dout.to(a.dtype).contiguous()
    if "a" in wanted:
        weight = weight_of(tensors, WEIGHT, a.dtype)
        transposed = weight if "weight_scale" in tensors else weight.mT
        found["da"] = GROUPED_GEMM.out({"a": dout, "b": transposed, "group_ends": ends}, bare)
    if "b" in wanted:
        found["db"] = weight_gradient(a, dout, ends, tensors["b"], scalars)
    return found


def _shardable(tensors: Tensors, scalars: Scalars) -> str:
    return "" if "weight_scale" in tensors else shardable_axes(scalars, whole_k=False)


GROUPED_GEMM: Operation = Operation(
    "grouped_gemm",
    inputs={
        "a": Argument(axes="k", gradient=True, autocast=True),
        "b": Argument(axes="kn", gradient=True, autocast=True),
        "group_ends": Argument(),
        **dict.fromkeys(WEIGHT[1:], optional()),
    },
    results={"out": Result(_new_out, "n")},
    options=Options(GroupedOptions),
    gradients=_gradients,
    check_gradients=lambda tensors: refuse_8_bit_gradients("grouped_gemm", tensors),
    flops=lambda tensors, _: 2 * tensors["a"].numel() * _columns(tensors),
    shardable=_shardable,
)
OUTER = Operation(
    "grouped_outer_product",
    inputs=dict.fromkeys(("a", "b", "group_ends"), Argument()),
    results={"out": Result(_new_outer)},
    options=Options(_OuterOptions),
    backward_of="grouped_gemm",
    flops=lambda tensors, _: 2 * tensors["a"].numel() * tensors["b"].shape[1],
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
        A contiguous [T, N], or [T, N / 2] with a gated activation. It is differentiable in
        everything but a quantised weight.

    Example:
        >>> b = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
        >>> fulmen.grouped_gemm(torch.ones(4, 1), b, torch.tensor([2, 2, 3]).int()).flatten()
        tensor([1., 1., 3., 0.])
    """
    tensors = {"a": a, "group_ends": group_ends}
    add_weight(tensors, b, WEIGHT)
    return GROUPED_GEMM.out(tensors, GROUPED_GEMM.parse(options, tensors))
