"""Attention shapes that nobody tuned for."""

import math
from dataclasses import replace
from random import Random

from fulmen.bench.attention.shapes import Shape
from fulmen.bench.draws import draw_heads, log_uniform

HEAD_DIMS = (32, 40, 64, 72, 80, 96, 128, 160, 192, 256)
OPTIONS = ("bias", "padding", "dropout", "window")
# The best peer's forward pass is to take 20 µs to 5 ms. Its time is estimated, so that a seed gives
# the same shapes on every machine, and these limits leave room for the estimate's error.
LEAST_MICROSECONDS, MOST_MICROSECONDS = 30, 3500
# The peers put the batch on an axis of their grid that ends here.
MOST_SEQUENCES = 65535
# Of q, k and v together, and of a bias or of the dense mask that a peer needs.
MOST_BYTES = 2 * 2**30

# Round figures for torch's kernels on an H100.
_FLOPS_PER_MICROSECOND = 450e6
_BYTES_PER_MICROSECOND = 2.5e6
_BLOCKS_PER_MICROSECOND = 100
_TILE = 128


def draw(rng: Random) -> Shape:
    option = rng.choice(OPTIONS) if rng.random() < 1 / 3 else ""
    cross = rng.random() < 1 / 3
    while True:
        shape = _draw_sequence(rng, option, cross)
        each = estimated_microseconds(shape)
        batch = round(log_uniform(rng, LEAST_MICROSECONDS, MOST_MICROSECONDS) / each)
        batch = max(1, min(batch, MOST_SEQUENCES, MOST_BYTES // shape.input_bytes()))
        shape = replace(shape, lengths=shape.lengths * batch)
        if LEAST_MICROSECONDS <= batch * each <= MOST_MICROSECONDS and _is_practical(shape):
            return shape


def _draw_sequence(rng: Random, option: str, cross: bool) -> Shape:
    queries = log_uniform(rng, 1, 16384)
    keys = log_uniform(rng, 16, 65536) if cross else queries
    shape = Shape((keys,), *draw_heads(rng), rng.choice(HEAD_DIMS), rng.random() < 0.5)
    shape = replace(shape, queries=0 if queries == keys else queries)
    if option == "window":
        return replace(shape, window=log_uniform(rng, max(keys // 32, 1), max(keys // 2, 1)))
    return replace(shape, variant=option)


def _is_practical(shape: Shape) -> bool:
    """Whether it fits in memory, and its window, if any, hides something and leaves each a key."""
    if shape.window and not max(shape.window + 2, shape.queries) <= shape.length:
        return False
    masks = {"bias": shape.heads, "padding": shape.batch * shape.causal}
    mask_bytes = 2 * masks.get(shape.variant, 1) * shape.query_length * shape.length
    return max(shape.input_bytes(), mask_bytes) <= MOST_BYTES


def estimated_microseconds(sequence: Shape) -> float:
    """What one more such sequence costs a peer, which works in whole tiles."""
    rows, keys, head_dim = (
        math.ceil(size / tile) * tile
        for size, tile in (
            (sequence.query_length, 64),
            (sequence.length, _TILE),
            (sequence.head_dim, 32),
        )
    )
    window = sequence.window and sequence.window + _TILE
    padded = replace(sequence, lengths=(keys,), queries=rows, head_dim=head_dim, window=window)
    arithmetic = padded.flops() / _FLOPS_PER_MICROSECOND * (2 if sequence.variant else 1)
    blocks = sequence.heads * math.ceil(rows / _TILE) / _BLOCKS_PER_MICROSECOND
    keys_read = min(sequence.length, rows + 2 * window) if window else sequence.length
    read = replace(sequence, lengths=(keys_read,), queries=sequence.query_length).input_bytes()
    return max(arithmetic + blocks, read / _BYTES_PER_MICROSECOND)
