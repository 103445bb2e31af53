"""The public matrix products, and quantised weights."""

import torch
from torch import Tensor

from fulmen._quantized import BLOCK_FORMATS, QuantizedWeight, parts_of
from fulmen._torch import gemm_launch, ops
from fulmen._torch.eager import can_skip_dispatcher
from fulmen._torch.gemm_options import (
    FLOATS,
    check_shared_options,
    flatten_factors,
    given,
    refuse_out_dtype,
)
from fulmen._torch.options import Option, refuse, require_tensors


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    a_scale: float | Tensor | None = None,
    b_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Computes activation(alpha * a @ b + bias) + beta * c, summed in float32 and rounded once.

    Args:
        a: [..., M, K]. float16, bfloat16, float32, float8_e4m3fn or int8.
        b: [..., K, N], of a's dtype; or in 8 bits, when a has more. Leading axes broadcast.
        c: Broadcasts to the result's shape. Not read when beta is 0.
        alpha: Multiplies the product.
        beta: Multiplies c.
        bias: [N].
        activation: "gelu", "gelu_tanh", "silu" or "swiglu". SwiGLU multiplies the SiLU of the first
            N / 2 columns by the others.
        a_scale: Multiplies the stored values of an 8-bit a: a number, or a float32 tensor of one
            element, [M], [M, 1], [M, K / 128] or [M / 128, K / 128], rounded up.
        b_scale: The same for b: one element, [N], [1, N], [K / 128, N] or [K / 128, N / 128].
        out_dtype: Any of the three wide floats; a's dtype by default. An 8-bit a gives bfloat16,
            except that int8 without scales gives the exact product in int32.
        allow_tf32: Let a GPU round float32 factors to TF32, which its tensor cores take.
        batch_invariant: Make a row's bits independent of the other rows and of their number.
        backend: Force "cpu", "sm80" or "sm90".

    Returns:
        A contiguous [..., M, N], or [..., M, N / 2] with SwiGLU. It is differentiable in the bias,
        c and the factors that are not in 8 bits.
    """
    check_shared_options("gemm", activation, allow_tf32, batch_invariant, backend)
    factors = flatten_factors(a_scale, b_scale, alpha, beta)
    options = (bias, c, *factors, activation, allow_tf32, batch_invariant, backend)
    if out_dtype is not None and out_dtype not in (*FLOATS, torch.int32):
        refuse_out_dtype("gemm", out_dtype, ", or torch.int32 for int8 factors")
    if can_skip_dispatcher((a, b), optional=options[:4]) and a.ndim <= 3 and b.ndim <= 3:
        return gemm_launch.gemm(a, b, out_dtype, *options)
    require_tensors("gemm", a=a, b=b, **given(bias=bias, c=c))
    if min(a.dim(), b.dim()) >= 2 and max(a.dim(), b.dim()) > 3:
        return _gemm_of_many_axes(a, b, out_dtype, options)
    out: Tensor = ops.gemm(a, b, out_dtype, *options)
    return out


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Computes activation(x @ weight.T + bias) + residual, summed in float32 and rounded once.

    Args:
        x: [..., K]. float16, bfloat16 or float32. It is never quantised.
        weight: [N, K], of x's dtype or from `quantize`. Never copied; pass `w.T` for one that is
            stored as [K, N].
        bias: [N].
        activation: As in `gemm`.
        residual: Broadcasts to the result's shape.
        out_dtype: float16, bfloat16 or float32; x's dtype by default.
        allow_tf32: As in `gemm`.
        batch_invariant: As in `gemm`.
        backend: Force "cpu", "sm80" or "sm90".

    Returns:
        A contiguous [..., N], or [..., N / 2] with SwiGLU. It is differentiable in everything but a
        quantised weight.
    """
    values, scales, blocks = parts_of(weight)
    check_shared_options("linear", activation, allow_tf32, batch_invariant, backend)
    options = (bias, residual, scales, blocks, activation, allow_tf32, batch_invariant, backend)
    if out_dtype is not None and out_dtype not in FLOATS:
        refuse_out_dtype("linear", out_dtype)
    if can_skip_dispatcher((x, values), optional=options[:4]) and 2 <= x.ndim <= 3:
        return gemm_launch.linear(x, values, out_dtype, *options)
    optional = given(bias=bias, residual=residual, scales=scales, block_scales=blocks)
    require_tensors("linear", x=x, weight=values, **optional)
    if values.dim() == 2 and (x.dim() == 1 or x.dim() > 3):
        return _linear_of_other_axes(x, values, out_dtype, options)
    out: Tensor = ops.linear(x, values, out_dtype, *options)
    return out


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Rounds a weight [N, K], or [E, N, K], to "fp8" (e4m3), "int8", "mxfp4" or "nvfp4".

    A row's scale takes its largest magnitude to the largest that the format holds, and is 1 for a
    row of zeros and for MXFP4. K must be a multiple of 32 for MXFP4, and of 16 for NVFP4. The
    result has no gradient.
    """
    require_tensors("quantize", weight=weight)
    if not isinstance(format, str):
        refuse("quantize", "format", "a str", format)
    values, scales, blocks = ops.quantize(
        weight.flatten(0, 1) if weight.dim() == 3 else weight, format
    )
    rows = weight.shape[:-1]
    blocks = blocks.view(*rows, blocks.shape[1]) if format in BLOCK_FORMATS else None
    return QuantizedWeight(values.view(*rows, values.shape[1]), scales.view(rows), blocks)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == full for size, full in pairs)


def _one_batch_axis(operation: str, name: str, tensor: Option, batch: tuple[int, ...]) -> Option:
    """Merges the axes before a tensor's last two, once they are broadcast to `batch`."""
    if not isinstance(tensor, Tensor) or tensor.dim() <= 2:
        return tensor
    if not _broadcasts(tensor.shape[:-2], batch):
        raise ValueError(
            f"{operation}: {name} has shape {list(tensor.shape)}; expected leading axes that "
            f"broadcast to {list(batch)}"
        )
    return _merged(tensor, batch)


def _merged(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    return tensor.expand(*batch, -1, -1).flatten(0, -3) if tensor.dim() > 2 else tensor


def _gemm_of_many_axes(
    a: Tensor, b: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    axes = max(a.dim(), b.dim()) - 2
    left, right = ((1,) * (axes + 2 - x.dim()) + tuple(x.shape[:-2]) for x in (a, b))
    batch = tuple(other if size == 1 else size for size, other in zip(left, right, strict=True))
    if a.shape[-1] != b.shape[-2] or not _broadcasts(right, batch):
        raise ValueError(
            f"gemm: a has shape {list(a.shape)} and b has shape {list(b.shape)}; expected the same "
            "K, and leading axes that broadcast"
        )
    named = zip(("c", "a_scale", "b_scale"), options[1:4], strict=True)
    merged = [_one_batch_axis("gemm", name, tensor, batch) for name, tensor in named]
    out: Tensor = ops.gemm(
        _merged(a, batch), _merged(b, batch), out_dtype, options[0], *merged, *options[4:]
    )
    return out.view(*batch, *out.shape[1:])


def _linear_of_other_axes(
    x: Tensor, weight: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    n, k = weight.shape[0], weight.shape[1] * (1 if options[3] is None else 2)
    if x.shape[-1] != k:
        raise ValueError(
            f"linear: x has shape {list(x.shape)} and weight has shape {[n, k]}; "
            f"expected the same K, not {x.shape[-1]} and {k}"
        )
    residual = _one_batch_axis("linear", "residual", options[1], x.shape[:-2])
    rows = x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -3)
    out: Tensor = ops.linear(rows, weight, out_dtype, options[0], residual, *options[2:])
    return out.view(*x.shape[:-1], out.shape[-1])
