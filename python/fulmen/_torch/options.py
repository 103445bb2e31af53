"""Checks the Python types of arguments, and flattens attention's options into one tuple.

Shapes, dtypes and values are checked in C++.
"""

from numbers import Integral, Real
from typing import NoReturn

import torch
from torch import Tensor

Option = Tensor | torch.SymInt | int | float | str | None

OPTIONS_SCHEMA = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_offsets, SymInt? q_offset, "
    "bool causal, float? scale, SymInt? window_left, SymInt? window_right, "
    "bool deterministic, str? backend"
)
"""The tuple's items, in the order that the operators and the binding take them."""

OPTION_COUNT = OPTIONS_SCHEMA.count(",") + 1

TENSOR_OPTIONS = 3
"""How many of them, from the first, are tensors."""


def flatten_options(
    operation: str,
    causal: object,
    scale: object,
    window: object,
    cu_seqlens_q: object,
    cu_seqlens_k: object,
    q_offset: object,
    deterministic: object,
    backend: object,
) -> tuple[Option, ...]:
    """The options as OPTIONS_SCHEMA lists them. Raises TypeError for one of the wrong type."""
    if not isinstance(causal, bool):
        refuse(operation, "causal", "a bool", causal)
    if not isinstance(deterministic, bool):
        refuse(operation, "deterministic", "a bool", deterministic)
    if backend is not None and not isinstance(backend, str):
        refuse(operation, "backend", "a str or None", backend)
    if cu_seqlens_q is not None and not isinstance(cu_seqlens_q, Tensor):
        refuse(operation, "cu_seqlens_q", "an int32 tensor or None", cu_seqlens_q)
    if cu_seqlens_k is not None and not isinstance(cu_seqlens_k, Tensor):
        refuse(operation, "cu_seqlens_k", "an int32 tensor or None", cu_seqlens_k)
    if scale is not None and not isinstance(scale, float):
        if not isinstance(scale, (Real, torch.SymFloat)):
            refuse(operation, "scale", "a number or None", scale)
        scale = float(scale)

    offsets = offset = None
    if q_offset is not None:
        if isinstance(q_offset, Tensor):
            offsets = q_offset
        else:
            offset = _integer(operation, "q_offset", "an int, an int32 tensor or None", q_offset)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        refuse(operation, "window", "a pair (left, right)", window)
    left, right = window
    if left is not None:
        left = _integer(operation, "window's left bound", "an int or None", left)
    if right is not None:
        right = _integer(operation, "window's right bound", "an int or None", right)
    return (
        cu_seqlens_q,
        cu_seqlens_k,
        offsets,
        offset,
        causal,
        scale,
        left,
        right,
        deterministic,
        backend,
    )


def require_tensors(operation: str, **arguments: object) -> None:
    """Raises TypeError for the first argument that is not a tensor."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            refuse(operation, name, "a torch.Tensor", value)


def require_dtype_or_none(operation: str, out_dtype: object) -> None:
    """Raises TypeError unless `out_dtype` is a dtype or None."""
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        refuse(operation, "out_dtype", "a torch.dtype or None", out_dtype)


def tensor_or_number(operation: str, name: str, scale: object) -> tuple[Tensor | None, float]:
    """The number counts only when there is no tensor."""
    if scale is None:
        return None, 1.0
    if isinstance(scale, float):
        return None, scale
    if isinstance(scale, Tensor):
        return scale, 1.0
    if not isinstance(scale, (Real, torch.SymFloat)):
        refuse(operation, name, "a number, a float32 tensor or None", scale)
    return None, float(scale)


def _integer(operation: str, name: str, allowed: str, value: object) -> torch.SymInt | int:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if not isinstance(value, Integral):
        refuse(operation, name, allowed, value)
    return int(value)


def refuse(operation: str, name: str, allowed: str, value: object) -> NoReturn:
    """Raises the TypeError for an argument of the wrong type."""
    came = type(value).__name__
    if isinstance(value, (tuple, list)):
        came += f" of length {len(value)}"
    raise TypeError(f"{operation}: {name} has type {came}; expected {allowed}")
