"""Checks the Python types of the matrix products' options, and flattens them into tuples.

The schemas list the items in the order that the operators and the binding take them.
"""

from numbers import Real

import torch
from torch import Tensor

from fulmen._torch.options import Option, refuse

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_SHARED = "str? activation, bool allow_tf32, bool batch_invariant, str? backend"
_SCALES = "Tensor? weight_scale, Tensor? block_scale"

GEMM_OPTIONS_SCHEMA = (
    "Tensor? bias, Tensor? c, Tensor? a_scales, Tensor? b_scales, float? a_scale, float? b_scale, "
    f"float alpha, float beta, {_SHARED}"
)
LINEAR_OPTIONS_SCHEMA = f"Tensor? bias, Tensor? residual, {_SCALES}, {_SHARED}"
GROUPED_OPTIONS_SCHEMA = (
    f"Tensor group_ends, Tensor? bias, {_SCALES}, str? activation, bool batch_invariant, "
    "str? backend"
)
EXPERTS_OPTIONS_SCHEMA = (
    "Tensor router_logits, Tensor? up_bias, Tensor? down_bias, Tensor? up_scales, "
    "Tensor? up_block_scales, Tensor? down_scales, Tensor? down_block_scales, int top_k, "
    "bool renormalize, float gate_slope, float up_offset, float? swiglu_limit, "
    "bool batch_invariant, str? backend"
)

ACTIVATION = -4
"""Where the tuples of gemm and linear hold the activation."""


def check_shared_options(
    operation: str,
    activation: object,
    allow_tf32: object,
    batch_invariant: object,
    backend: object,
) -> None:
    """Raises TypeError if one of the options that end both tuples has the wrong type."""
    if activation is not None and not isinstance(activation, str):
        refuse(operation, "activation", "a str or None", activation)
    if not isinstance(allow_tf32, bool):
        refuse(operation, "allow_tf32", "a bool", allow_tf32)
    if not isinstance(batch_invariant, bool):
        refuse(operation, "batch_invariant", "a bool", batch_invariant)
    if backend is not None and not isinstance(backend, str):
        refuse(operation, "backend", "a str or None", backend)


def given(**arguments: object) -> dict[str, object]:
    """Those that are not None."""
    return {name: value for name, value in arguments.items() if value is not None}


def refuse_out_dtype(operation: str, out_dtype: object, others: str = "") -> None:
    """`others` are the dtypes that are allowed beside FLOATS."""
    raise TypeError(
        f"{operation}: out_dtype is {out_dtype!r}; expected torch.float16, torch.bfloat16 or "
        f"torch.float32{others}"
    )


def flatten_factors(
    a_scale: object, b_scale: object, alpha: object, beta: object
) -> tuple[Option, ...]:
    """What GEMM_OPTIONS_SCHEMA lists from a_scales to beta."""
    a_tensor, a_number = (None, None) if a_scale is None else _split_scale("a_scale", a_scale)
    b_tensor, b_number = (None, None) if b_scale is None else _split_scale("b_scale", b_scale)
    if not isinstance(alpha, float):
        alpha = number("gemm", "alpha", "a number", alpha)
    if not isinstance(beta, float):
        beta = number("gemm", "beta", "a number", beta)
    return a_tensor, b_tensor, a_number, b_number, alpha, beta


def _split_scale(name: str, scale: object) -> tuple[Tensor | None, float | None]:
    if isinstance(scale, Tensor):
        return scale, None
    return None, number("gemm", name, "a number, a float32 tensor or None", scale)


def number(operation: str, name: str, allowed: str, value: object) -> float:
    """Raises TypeError for anything else."""
    if not isinstance(value, (float, int, Real, torch.SymFloat)):
        refuse(operation, name, allowed, value)
    return float(value)
