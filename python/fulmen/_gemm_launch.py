"""Allocates the results of matrix products and runs them in C++. Knows nothing of autograd.

The functions that only allocate also serve as the operators' fake kernels. They let shapes that
don't fit pass, for C++ to refuse.
"""

import torch
from torch import Tensor

from fulmen import _core, _launch
from fulmen._gemm_options import ACTIVATION
from fulmen._options import Option

FORMATS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
"""The dtype that each quantised format is stored in."""


def new_result(
    a: Tensor, rows: tuple[int, ...], columns: int, dtype: torch.dtype | None, activation: Option
) -> Tensor:
    """[*rows, columns] on a's device, or half the columns for SwiGLU."""
    return a.new_empty((*rows, columns // 2 if activation == "swiglu" else columns), dtype=dtype)


def new_gemm_result(
    a: Tensor, b: Tensor, out_dtype: torch.dtype | None, *options: Option
) -> Tensor:
    """[M, N], or [B, M, N] if either factor has a batch."""
    if out_dtype is None and a.itemsize == 1:
        exact = a.dtype == torch.int8 and all(scale is None for scale in options[2:6])
        out_dtype = torch.int32 if exact else torch.bfloat16
    *rows, _ = a.shape or (1,)
    shape = b.shape or (1,)
    if len(shape) == 3 and (len(rows) == 1 or (len(rows) == 2 and rows[0] == 1)):
        rows = [shape[0], rows[-1]]
    return new_result(a, tuple(rows), shape[-1], out_dtype, options[ACTIVATION])


def new_linear_result(
    x: Tensor, weight: Tensor, out_dtype: torch.dtype | None, *options: Option
) -> Tensor:
    """x's shape, with N in the place of K."""
    *rows, _ = x.shape or (1,)
    return new_result(x, tuple(rows), (weight.shape or (1,))[0], out_dtype, options[ACTIVATION])


def new_quantized(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The values and the scales."""
    if format not in FORMATS:
        raise ValueError(f'quantize: format is "{format}"; expected "fp8" or "int8"')
    scales = weight.new_empty(weight.shape[:1], dtype=torch.float32)
    return _launch.new_like(weight, FORMATS[format]), scales


def gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, *options: Option) -> Tensor:
    """The options are those of GEMM_OPTIONS_SCHEMA."""
    out = new_gemm_result(a, b, out_dtype, *options)
    _core.gemm(a, b, out, *options)
    return out


def linear(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None, *options: Option) -> Tensor:
    """The options are those of LINEAR_OPTIONS_SCHEMA."""
    out = new_linear_result(x, weight, out_dtype, *options)
    _core.linear(x, weight, out, *options)
    return out


def quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The values and the scales."""
    values, scales = new_quantized(weight, format)
    _core.quantize(weight, values, scales)
    return values, scales
