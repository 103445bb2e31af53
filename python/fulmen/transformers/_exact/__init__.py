"""`patch(model, exact=True)`: a training forward pass with the engine's bits.

Equality holds by construction. Each module calls the operations that its twin in src/layers calls,
on operands of the same shapes and dtypes, with `batch_invariant`. Only the backward pass uses the
training kernels. So a change to the arithmetic of src/layers must be made in `layers.py` too.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """A compiler may fuse a rounding away."""
    wrapped: _Function = torch.compiler.disable(function)
    return wrapped


def refuse(what: str, expected: str) -> NoReturn:
    raise ValueError(f"fulmen.transformers.patch(exact=True): {what}; expected {expected}")
