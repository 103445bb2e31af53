"""A result is compared with float64 before its speed counts."""

import math

import torch

# A prime, so that evenly spaced rows fall at different places in their tiles.
SAMPLED_ROWS = 37
# On ‖error‖ / ‖reference‖: about ten times what rounding gives, and less than one wrong row does.
TOLERANCE = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}


class WrongResultError(Exception):
    """A contender's result is wrong, so its speed means nothing."""


def spaced_rows(length: int, count: int = SAMPLED_ROWS) -> list[int]:
    """Up to `count` rows, the last among them."""
    return sorted({(length - 1) * (i + 1) // count for i in range(count)})


def require_finite(name: str, result: torch.Tensor) -> None:
    if not result.isfinite().all():
        raise WrongResultError(f"{name} holds NaN or infinity")


def checked_error(
    name: str,
    result: torch.Tensor,
    expected: torch.Tensor,
    tolerance: float,
    *,
    by_row: bool = False,
    floor: float = 0.0,
) -> float:
    """Returns ‖error‖ / ‖expected‖, or raises.

    With `by_row`, every row counts as the worst one. The expected values count as having a root
    mean square of at least `floor`.
    """
    if result.shape != expected.shape:
        raise WrongResultError(f"{name} is {list(result.shape)}; expected {list(expected.shape)}")
    squares = (result.double() - expected).square_()
    mean_square = squares.mean(-1).max() if by_row else squares.mean()
    error = math.sqrt(mean_square) / (max(math.sqrt(expected.square().mean()), floor) or 1.0)
    if not error <= tolerance:
        raise WrongResultError(
            f"{name} has a relative error of {error:.1e}; {tolerance:.0e} is allowed"
        )
    return error
