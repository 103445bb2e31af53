"""Translates between flash_attn's conventions and Fulmen's."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fulmen._torch.options import refuse


def score_options(
    operation: str,
    longest_keys: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that `attention` and `paged_attention` share."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        refuse(operation, "window_size", "a pair (left, right)", window_size)
    if any(bound is None for bound in window_size):
        raise TypeError(f"{operation}: window_size is {window_size}; expected -1 for no bound")
    # flash_attn drops a bound that is as long as the keys, which matters when Sq > Sk.
    left, right = (None if bound < 0 or bound >= longest_keys else bound for bound in window_size)
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": (left, None if causal else right),
        "softcap": None if softcap == 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def flash_lse(lse: Tensor) -> Tensor:
    """flash_attn 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
