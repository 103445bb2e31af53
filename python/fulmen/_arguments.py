"""Checks and conversions of single arguments, for all functions that take tensors."""

from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral)) and not isinstance(value, bool)


def to_integer(value: Any) -> Any:
    """`int` would fix the value of a symbolic one."""
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def to_number(value: Any) -> Any:
    """torch and flash_attn take a constant tensor of one element for a number."""
    is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    return value.item() if is_number else value


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    spare = len(to) - len(shape)
    return spare >= 0 and all(a == 1 or a == b for a, b in zip(shape, to[spare:], strict=True))


def require_tensors(operation: str, **arguments: object) -> None:
    """Raises TypeError for the first argument that is not a tensor."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            refuse(operation, name, "a torch.Tensor", value)


def refuse(operation: str, name: str, allowed: str, value: object) -> NoReturn:
    """Raises the TypeError for an argument of the wrong type."""
    came = type(value).__name__
    if isinstance(value, (tuple, list)):
        came += f" of length {len(value)}"
    raise TypeError(f"{operation}: {name} has type {came}; expected {allowed}")
