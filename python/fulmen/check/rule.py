"""The accuracy rule of docs/contributing.md."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# For results from 8-bit and 4-bit inputs, as a share of the norm.
QUANTIZED_ERROR = 0.01
FP8_ATTENTION_ERROR = 0.04
_FLOAT32_STEP = 2e-5


class Trial(NamedTuple):
    """What Fulmen gave: a result, and then any gradients."""

    results: Sequence[Tensor]
    # The same in plain PyTorch, computed in a dtype.
    formula: Callable[[torch.dtype], Sequence[Tensor]]
    dtype: torch.dtype
    # The share of the norm that a result may be off by, if that is its rule.
    norm_share: float | None = None


def results_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor | None
) -> list[Tensor]:
    """The function's result, and with `dout` the gradient of each input."""
    leaves = [x.detach().requires_grad_(dout is not None) for x in inputs]
    out = function(*leaves)
    return [out] if dout is None else [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]


def _rounding_step(dtype: torch.dtype, value: float) -> float:
    if dtype == torch.float32:
        return _FLOAT32_STEP * value
    return math.ldexp(torch.finfo(dtype).eps, math.frexp(value)[1] - 1)


def _largest(values: Tensor) -> float:
    return float(values.abs().nan_to_num(math.inf, math.inf).max())


def share_of_allowance(trial: Trial) -> float:
    """The worst result's error over what the rule allows it. Up to 1 passes."""
    exact = [x.detach() for x in trial.formula(torch.float64)]
    errors = [x.detach().double() - y for x, y in zip(trial.results, exact, strict=True)]
    if trial.norm_share is not None:
        pairs = zip(errors, exact, strict=True)
        return max(_largest(error.norm() / y.norm()) for error, y in pairs) / trial.norm_share
    shares = []
    for index, plain in enumerate(trial.formula(trial.dtype)):
        plain_error = _largest(plain.detach().double() - exact[index])
        step = _rounding_step(trial.dtype, _largest(exact[index]))
        shares.append(_largest(errors[index]) / ((3 if index else 2) * plain_error + step))
    return max(shares)
