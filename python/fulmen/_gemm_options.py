"""Checks the Python types of the matrix products' options, and flattens them into tuples.

The schemas list the items in the order that the operators and the binding take them.
"""

from numbers import Real

import torch
from torch import Tensor

from fulmen._options import Option, refuse

_SHARED = "str? activation, bool allow_tf32, bool batch_invariant, str? backend"

GEMM_OPTIONS_SCHEMA = (
    "Tensor? bias, Tensor? c, Tensor? a_scales, Tensor? b_scales, float? a_scale, float? b_scale, "
    f"float alpha, float beta, {_SHARED}"
)
LINEAR_OPTIONS_SCHEMA = f"Tensor? bias, Tensor? residual, Tensor? weight_scale, {_SHARED}"

ACTIVATION = -4
"""Where both tuples hold the activation."""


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


def flatten_factors(
    a_scale: object, b_scale: object, alpha: object, beta: object
) -> tuple[Option, ...]:
    """What GEMM_OPTIONS_SCHEMA lists from a_scales to beta."""
    a_tensor, a_number = (None, None) if a_scale is None else _split_scale("a_scale", a_scale)
    b_tensor, b_number = (None, None) if b_scale is None else _split_scale("b_scale", b_scale)
    if not isinstance(alpha, float):
        alpha = _number("alpha", "a number", alpha)
    if not isinstance(beta, float):
        beta = _number("beta", "a number", beta)
    return a_tensor, b_tensor, a_number, b_number, alpha, beta


def _split_scale(name: str, scale: object) -> tuple[Tensor | None, float | None]:
    if isinstance(scale, Tensor):
        return scale, None
    return None, _number(name, "a number, a float32 tensor or None", scale)


def _number(name: str, allowed: str, value: object) -> float:
    if not isinstance(value, (float, int, Real, torch.SymFloat)):
        refuse("gemm", name, allowed, value)
    return float(value)
