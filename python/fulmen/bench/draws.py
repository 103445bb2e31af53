"""What the random suites are drawn from."""

import math
from random import Random

# Query heads for each key/value head.
GROUPS = (1, 2, 4, 6, 7, 8, 16)
MOST_HEADS = 64


def log_uniform(rng: Random, least: int, most: int, step: int = 1) -> int:
    """A multiple of `step` from `least` to `most`, which are multiples too."""
    low, high = math.log(least // step), math.log(most // step + 1)
    return step * int(math.exp(rng.uniform(low, high)))


def draw_heads(rng: Random) -> tuple[int, int]:
    """Query heads, and key/value heads."""
    group = rng.choice(GROUPS)
    kv_heads = log_uniform(rng, 1, MOST_HEADS // group)
    return group * kv_heads, kv_heads


def spread_lengths(count: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Lengths spread geometrically, in no order."""
    lengths = [round(shortest * (longest / shortest) ** (i / (count - 1))) for i in range(count)]
    Random(0).shuffle(lengths)
    return tuple(lengths)
