"""Random inputs for a shape."""

import itertools
from typing import NamedTuple

import torch

from fulmen.bench.attention.shapes import Shape
from fulmen.bench.inputs import DTYPES, copies_for


class Inputs(NamedTuple):
    """[B, S, H, D], or [T, H, D] when packed. Only the backward pass has a dout."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor | None


def offsets(shape: Shape) -> list[int]:
    """The token at which each sequence starts, and then the total."""
    return [0, *itertools.accumulate(shape.lengths)]


def copies_needed(shape: Shape, device: str) -> int:
    return 1 if device == "cpu" else copies_for(shape.flops(), shape.input_bytes())


def make_inputs(shape: Shape, device: str, *, backward: bool, copies: int = 1) -> list[Inputs]:
    generator = torch.Generator(device).manual_seed(0)
    queries, keys = (
        (sum(shape.lengths),) if shape.packed else (shape.batch, length)
        for length in (shape.query_length, shape.length)
    )

    def normal(tokens: tuple[int, ...], heads: int) -> torch.Tensor:
        size = (*tokens, heads, shape.head_dim)
        x = torch.randn(size, generator=generator, dtype=DTYPES[shape.dtype], device=device)
        # Contenders without FP8 get the same values in their own dtype.
        return x.to(torch.float8_e4m3fn).to(x.dtype) if shape.variant == "fp8" else x

    return [
        Inputs(
            normal(queries, shape.heads),
            normal(keys, shape.kv_heads),
            normal(keys, shape.kv_heads),
            normal(queries, shape.heads) if backward else None,
        )
        for _ in range(copies)
    ]
