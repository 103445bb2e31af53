"""Views two caches, [B, S, H, D], as pools of rows, [rows, H, D], without copying them."""

import math
from typing import NamedTuple

from torch import Tensor


class RowPool(NamedTuple):
    """Token s of entry b is row b * batch_step + s * token_step.

    The other rows lie in the caches' storage but mean nothing, and rows may overlap, so the pools
    are only for reading.
    """

    k: Tensor
    v: Tensor
    batch_step: int
    token_step: int


def row_pool(k: Tensor, v: Tensor) -> RowPool | None:
    """None when the two are laid out so differently that no steps serve both."""
    batch, tokens = k.shape[:2]
    if batch <= 1 or tokens <= 1:
        return RowPool(k.flatten(0, 1), v.flatten(0, 1), tokens, 1)
    k_unit, v_unit = (math.gcd(*x.stride()[:2]) or 1 for x in (k, v))
    steps = [stride // k_unit for stride in k.stride()[:2]]
    if steps != [stride // v_unit for stride in v.stride()[:2]]:
        return None
    rows = (batch - 1) * steps[0] + (tokens - 1) * steps[1] + 1
    return RowPool(
        k.as_strided((rows, *k.shape[2:]), (k_unit, *k.stride()[2:])),
        v.as_strided((rows, *v.shape[2:]), (v_unit, *v.stride()[2:])),
        *steps,
    )
