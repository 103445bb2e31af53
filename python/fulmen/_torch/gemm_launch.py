"""Allocates the results of matrix products and runs them in C++. Knows nothing of autograd.

The functions that only allocate also serve as the operators' fake kernels. They let shapes that
don't fit pass, for C++ to refuse.
"""

import torch
from torch import Tensor

from fulmen import _core
from fulmen._torch import launch
from fulmen._torch.gemm_options import ACTIVATION
from fulmen._torch.options import Option


def new_gemm_result(
    a: Tensor, b: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    """[M, N], or [B, M, N] if either factor has a batch."""
    if out_dtype is None and a.itemsize == 1:
        exact = a.dtype == torch.int8 and all(scale is None for scale in options[2:6])
        out_dtype = torch.int32 if exact else torch.bfloat16
    size, right = [*a.shape] or [1], b.shape or (1,)
    size[-1] = right[-1] // 2 if options[ACTIVATION] == "swiglu" else right[-1]
    if len(right) == 3 and (len(size) == 2 or size[0] == 1):
        size = [right[0], *size[-2:]]
    return a.new_empty(size=size, dtype=out_dtype)


def new_linear_result(
    x: Tensor, weight: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    """x's shape, with N in the place of K."""
    size, columns = [*x.shape] or [1], (weight.shape or (1,))[0]
    size[-1] = columns // 2 if options[ACTIVATION] == "swiglu" else columns
    return x.new_empty(size=size, dtype=out_dtype)


def new_grouped_result(
    a: Tensor, b: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    """[T, N]. A b with scales is a weight, whose N comes before its K."""
    _, _, scales, _, activation, *_ = options
    columns = (1, 1, *b.shape)[-1 if scales is None else -2]
    size = [*a.shape[:1], columns // 2 if activation == "swiglu" else columns]
    return a.new_empty(size=size, dtype=out_dtype)


def gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, *options: Option) -> Tensor:
    """The options are those of GEMM_OPTIONS_SCHEMA."""
    out = new_gemm_result(a, b, out_dtype, options)
    _core.gemm(a, b, out, *options)
    return out


def linear(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None, *options: Option) -> Tensor:
    """The options are those of LINEAR_OPTIONS_SCHEMA."""
    out = new_linear_result(x, weight, out_dtype, options)
    _core.linear(x, weight, out, *options)
    return out


def grouped_gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, *options: Option) -> Tensor:
    """The options are those of GROUPED_OPTIONS_SCHEMA."""
    out = new_grouped_result(a, b, out_dtype, options)
    _core.grouped_gemm(a, b, out, *options)
    return out


def mixture_of_experts(x: Tensor, up: Tensor, down: Tensor, *options: Option) -> Tensor:
    """The options are those of EXPERTS_OPTIONS_SCHEMA."""
    out = launch.new_like(x, x.dtype)
    _core.mixture_of_experts(x, up, down, out, *options)
    return out
