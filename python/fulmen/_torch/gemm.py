"""GEMM and the linear layer."""

from collections.abc import Collection
from math import prod
from typing import Annotated

import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from fulmen._arguments import broadcasts, require_tensors
from fulmen._quantized import QuantizedWeight
from fulmen._torch import gemm_gradients
from fulmen._torch.gemm_gradients import GATED
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Backend, Option, Options, Scalars, Tensors, optional
from fulmen._torch.quantize import add_weight, weight_of

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WEIGHT = ("weight", "weight_scale", "block_scale")

# What the other products have too.
Activation = Annotated[
    str | None,
    Option(
        None,
        '"gelu", "gelu_tanh", "silu", "swiglu" or "geglu". The last two are gated: they multiply '
        "the SiLU, or the tanh GELU, of the first N / 2 columns by the others.",
    ),
]
OutDtype = Annotated[
    torch.dtype | None, Option(None, "float16, bfloat16 or float32; the first input's by default.")
]
BatchInvariant = Annotated[
    bool, Option(False, "Make a row's bits independent of the other rows and of their number.")
]
_AllowTf32 = Annotated[
    bool, Option(False, "Let a GPU round float32 operands to TF32, which its tensor cores take.")
]


class GemmOptions(TypedDict, total=False):
    c: Annotated[
        Tensor | None,
        Option(
            None,
            "Broadcasts to the result's shape. Not read when beta is 0.",
            axes="bmn",
            gradient=True,
            saved=False,
        ),
    ]
    alpha: Annotated[float, Option(1.0, "Multiplies the product.")]
    beta: Annotated[float, Option(0.0, "Multiplies c.")]
    bias: Annotated[Tensor | None, Option(None, "[N].", axes="n", gradient=True)]
    activation: Activation
    a_scale: Annotated[
        float | Tensor | None,
        Option(
            None,
            "Multiplies the stored values of an 8-bit a: a number, or a float32 tensor of one "
            "element, [M], [M, 1], [M, K / 128] or [M / 128, K / 128], rounded up.",
            axes="m",
        ),
    ]
    b_scale: Annotated[
        float | Tensor | None,
        Option(
            None,
            "The same for b: one element, [N], [1, N], [K / 128, N] or [K / 128, N / 128].",
            axes="n",
        ),
    ]
    out_dtype: Annotated[
        torch.dtype | None,
        Option(
            None,
            "float16, bfloat16 or float32; a's dtype by default. An 8-bit a gives bfloat16, except "
            "that int8 without scales gives the exact product in int32.",
        ),
    ]
    allow_tf32: _AllowTf32
    batch_invariant: BatchInvariant
    backend: Backend


class LinearOptions(TypedDict, total=False):
    activation: Activation
    residual: Annotated[
        Tensor | None,
        Option(None, "Broadcasts to the result's shape.", axes="bmn", gradient=True, saved=False),
    ]
    out_dtype: OutDtype
    allow_tf32: _AllowTf32
    batch_invariant: BatchInvariant
    backend: Backend


def new_product(operation: str, rows: Tensor, size: list[int], scalars: Scalars) -> Tensor:
    """The result for sums of that size: halved by a gated activation, and in `out_dtype`."""
    if scalars.get("activation") in GATED:
        size[-1] //= 2
    dtype = scalars.get("out_dtype")
    if dtype is None:
        return rows.new_empty(size=size)
    if dtype not in _FLOATS and (operation, dtype) != ("gemm", torch.int32):
        raise TypeError(
            f"{operation}: out_dtype is {dtype!r}; expected torch.float16, torch.bfloat16 or "
            f"torch.float32{', or torch.int32 for int8 operands' * (operation == 'gemm')}"
        )
    return rows.new_empty(size=size, dtype=dtype)


def _gemm_size(tensors: Tensors) -> list[int]:
    """[M, N], or [B, M, N] if either operand has a batch."""
    size, right = [*tensors["a"].shape] or [1], tensors["b"].shape or (1,)
    size[-1] = right[-1]
    if len(right) == 3 and (len(size) == 2 or size[0] == 1):
        return [right[0], *size[-2:]]
    return size


def _new_gemm_out(tensors: Tensors, scalars: Scalars) -> Tensor:
    a = tensors["a"]
    if a.itemsize == 1 and scalars.get("out_dtype") is None:
        scaled = any(x in tensors or x in scalars for x in ("a_scale", "b_scale"))
        exact = a.dtype == torch.int8 and not scaled
        scalars = {**scalars, "out_dtype": torch.int32 if exact else torch.bfloat16}
    return new_product("gemm", a, _gemm_size(tensors), scalars)


def _new_linear_out(tensors: Tensors, scalars: Scalars) -> Tensor:
    x = tensors["x"]
    size = [*x.shape] or [1]
    size[-1] = (tensors["weight"].shape or (1,))[0]
    return new_product("linear", x, size, scalars)


def refuse_8_bit_gradients(operation: str, tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        if tensor.requires_grad and tensor.itemsize == 1:
            raise NotImplementedError(
                f"fulmen.{operation} has no gradient for 8-bit operands, but {key} requires one. "
                "Detach it"
            )


def _linear_gradients(tensors: Tensors, scalars: Scalars, wanted: Collection[str]) -> Tensors:
    """Those of the same product as a `gemm`."""
    x, scales = tensors["x"], tensors.get("weight_scale")
    product: Tensors = {key: tensors[key] for key in ("dout", "bias") if key in tensors}
    product["a"] = x
    if scales is None or "block_scale" in tensors:
        product["b"] = weight_of(tensors, _WEIGHT, x.dtype).mT
    else:
        product["b"] = tensors["weight"].mT
        product["b_scale"] = scales.mT if scales.dim() == 2 else scales
    keys = {"x": "a", "weight": "b", "bias": "bias", "residual": "c"}
    scalars = {**scalars, "beta": 1.0}
    found = gemm_gradients.gradients(GEMM.out, product, scalars, [keys[key] for key in wanted])
    if "db" in found:
        found["db"] = found["db"].mT
    return {f"d{key}": found[f"d{keys[key]}"] for key in wanted}


def shardable_axes(scalars: Scalars, *, whole_k: bool) -> str:
    """A gate needs both halves of N, and any activation the whole sum."""
    activation = scalars.get("activation")
    return "n" * (activation not in GATED) + "k" * (activation is None and not whole_k) + "bm"


def _gemm_shardable(tensors: Tensors, scalars: Scalars) -> str:
    scales = [tensors[key] for key in ("a_scale", "b_scale") if key in tensors]
    if any(scale.dim() > 1 for scale in scales):
        return ""
    return shardable_axes(scalars, whole_k=bool(scales))


GEMM: Operation = Operation(
    "gemm",
    inputs={
        "a": Argument(axes="bmk", gradient=True, autocast=True),
        "b": Argument(axes="bkn", gradient=True, autocast=True),
    },
    results={"out": Result(_new_gemm_out, "bmn")},
    options=Options(GemmOptions),
    gradients=lambda *call: gemm_gradients.gradients(GEMM.out, *call),
    check_gradients=lambda tensors: refuse_8_bit_gradients("gemm", tensors),
    flops=lambda tensors, _: 2 * prod(_gemm_size(tensors)) * tensors["a"].shape[-1],
    shardable=_gemm_shardable,
)
LINEAR = Operation(
    "linear",
    inputs={
        "x": Argument(axes="bmk", gradient=True, autocast=True),
        "weight": Argument(axes="nk", gradient=True, autocast=True),
        "bias": optional(axes="n", gradient=True),
        "weight_scale": optional(axes="n|n."),
        "block_scale": optional(axes="n."),
    },
    results={"out": Result(_new_linear_out, "bmn")},
    options=Options(LinearOptions),
    gradients=_linear_gradients,
    check_gradients=lambda tensors: refuse_8_bit_gradients("linear", tensors),
    flops=lambda tensors, _: 2 * tensors["x"].numel() * tensors["weight"].shape[0],
    shardable=lambda tensors, scalars: shardable_axes(scalars, whole_k="weight_scale" in tensors),
)


@GEMM.options.spell_out
def gemm(a: Tensor, b: Tensor, **options: Unpack[GemmOptions]) -> Tensor:
    """Computes activation(alpha * a @ b + bias) + beta * c, summed in float32 and rounded once.

    Args:
        a: [..., M, K]. float16, bfloat16, float32, float8_e4m3fn or int8.
        b: [..., K, N], of a's dtype; or in 8 bits, when a has more. Leading axes broadcast.

    Returns:
        A contiguous [..., M, N], or [..., M, N / 2] with a gated activation. It is differentiable
        in the operands that are not in 8 bits.

    Example:
        >>> fulmen.gemm(torch.ones(1, 3), torch.ones(3, 2), alpha=2, bias=torch.tensor([0.0, 1.0]))
        tensor([[6., 7.]])
    """
    tensors = {"a": a, "b": b}
    scalars = GEMM.parse(options, tensors)
    if getattr(a, "ndim", 0) > 3 or getattr(b, "ndim", 0) > 3:
        return _gemm_of_many_axes(tensors, scalars)
    return GEMM.out(tensors, scalars)


@LINEAR.options.spell_out
def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    **options: Unpack[LinearOptions],
) -> Tensor:
    """Computes activation(x @ weight.T + bias) + residual, summed in float32 and rounded once.

    Args:
        x: [..., K]. float16, bfloat16 or float32. It is never quantised.
        weight: [N, K], of x's dtype or from `quantize`. Never copied; pass `w.T` for one that is
            stored as [K, N].
        bias: [N]. Differentiable.

    Returns:
        A contiguous [..., N], or [..., N / 2] with a gated activation. It is differentiable in
        everything but a quantised weight.

    Example:
        >>> weight = fulmen.quantize(torch.randn(96, 64), "int8")
        >>> fulmen.linear(torch.randn(2, 5, 64), weight, activation="swiglu").shape
        torch.Size([2, 5, 48])
    """
    tensors = {"x": x}
    add_weight(tensors, weight, _WEIGHT)
    if bias is not None:
        tensors["bias"] = bias
    scalars = LINEAR.parse(options, tensors)
    if getattr(x, "ndim", 0) not in (0, 2, 3):
        return _linear_of_other_axes(tensors, scalars)
    return LINEAR.out(tensors, scalars)


def _merge_batch_axes(operation: str, tensors: Tensors, key: str, batch: tuple[int, ...]) -> None:
    """Merges the axes before a tensor's last two, once they are broadcast to `batch`."""
    tensor = tensors.get(key)
    if tensor is None or tensor.dim() <= 2:
        return
    if not broadcasts(tensor.shape[:-2], batch):
        raise ValueError(
            f"{operation}: {key} has shape {list(tensor.shape)}; expected leading axes that "
            f"broadcast to {list(batch)}"
        )
    tensors[key] = tensor.expand(*batch, -1, -1).flatten(0, -3)


def _gemm_of_many_axes(tensors: Tensors, scalars: Scalars) -> Tensor:
    require_tensors("gemm", **tensors)
    a, b = tensors["a"], tensors["b"]
    axes = max(a.dim(), b.dim()) - 2
    left, right = ((1,) * (axes + 2 - x.dim()) + tuple(x.shape[:-2]) for x in (a, b))
    batch = tuple(other if size == 1 else size for size, other in zip(left, right, strict=False))
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2] or not broadcasts(right, batch):
        raise ValueError(
            f"gemm: a has shape {list(a.shape)} and b has shape {list(b.shape)}; expected "
            "matrices of the same K, with leading axes that broadcast"
        )
    for key in ("a", "b", "c", "a_scale", "b_scale"):
        _merge_batch_axes("gemm", tensors, key, batch)
    out = GEMM.out(tensors, scalars)
    return out.view(*batch, *out.shape[1:])


def _linear_of_other_axes(tensors: Tensors, scalars: Scalars) -> Tensor:
    require_tensors("linear", **tensors)
    x, weight = tensors["x"], tensors["weight"]
    if weight.dim() == 2:
        n, k = weight.shape[0], weight.shape[1] * (2 if weight.dtype == torch.uint8 else 1)
        if x.shape[-1] != k:
            raise ValueError(
                f"linear: x has shape {list(x.shape)} and weight has shape {[n, k]}; "
                f"expected the same K, not {x.shape[-1]} and {k}"
            )
    _merge_batch_axes("linear", tensors, "residual", x.shape[:-2])
    tensors["x"] = x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -3)
    out = LINEAR.out(tensors, scalars)
    return out.view(*x.shape[:-1], out.shape[-1])
