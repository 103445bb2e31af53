"""The tensors and numbers that a shape's variant stands for. Every contender gets the same."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fulmen.bench.attention.shapes import Shape
from fulmen.bench.inputs import DTYPES

BLOCK = 128
KEPT_BLOCKS = 0.1
DROPOUT = 0.1
SOFTCAP = 30.0


@dataclass(frozen=True)
class Variation:
    # [1, H, Sq, Sk]
    bias: torch.Tensor | None = None
    # Booleans, [B, 1, 1, Sk]: the keys that are not padding.
    unpadded: torch.Tensor | None = None
    # Booleans, [1, H, S / BLOCK, S / BLOCK].
    blocks: torch.Tensor | None = None
    slopes: torch.Tensor | None = None
    softcap: float | None = None
    dropout: float = 0.0

    @property
    def noise(self) -> float:
        """The relative difference that dropout makes to a result."""
        return math.sqrt(self.dropout / (1 - self.dropout))

    def change(
        self, scores: torch.Tensor, sequence: int, rows: torch.Tensor, heads: slice, offset: int
    ) -> torch.Tensor:
        """For a sequence's scores of [rows, heads, keys]. Row i stands at i + offset."""
        keys = torch.arange(scores.shape[-1], device=scores.device)
        if self.softcap is not None:
            scores = self.softcap * (scores / self.softcap).tanh()
        if self.bias is not None:
            scores = scores + self.bias.detach()[0, heads, rows].transpose(0, 1)
        if self.slopes is not None:
            scores = scores - self.slopes[heads, None] * (rows[:, None, None] + offset - keys).abs()
        if self.unpadded is not None:
            scores = scores.masked_fill(~self.unpadded[sequence], -math.inf)
        if self.blocks is not None:
            kept = self.blocks[0, heads, rows // BLOCK][..., keys // BLOCK]
            scores = scores.masked_fill(~kept.transpose(0, 1), -math.inf)
        return scores


def in_sight(shape: Shape) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """From rows and keys that broadcast, to whether the causal mask and the window keep them."""
    offset, causal, window = shape.q_offset, shape.causal, shape.window or 2**30

    def kept(rows: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return (keys >= rows + (offset - window)) & (keys <= rows + offset + window * (not causal))

    return kept


def _random_blocks(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """Each head has its own. They include the diagonal, so that every query sees a key."""
    count = math.ceil(shape.length / BLOCK)
    lots = torch.rand(shape.heads, count, count, generator=generator, device=generator.device)
    lots.diagonal(dim1=1, dim2=2).zero_()
    limits = lots.flatten(1).kthvalue(max(count, round(KEPT_BLOCKS * count**2))).values
    return (lots <= limits[:, None, None])[None]


@functools.lru_cache(maxsize=2)
def variation_of(shape: Shape, device: str) -> Variation:
    generator = torch.Generator(device).manual_seed(1)
    if shape.variant in ("bias", "learned-bias"):
        size = (1, shape.heads, shape.query_length, shape.length)
        bias = torch.randn(size, generator=generator, dtype=DTYPES[shape.dtype], device=device)
        return Variation(bias=bias.requires_grad_(shape.variant == "learned-bias"))
    if shape.variant == "padding":
        least, size = math.ceil(shape.length / 2), (shape.batch, 1, 1, 1)
        counts = torch.randint(least, shape.length + 1, size, generator=generator, device=device)
        return Variation(unpadded=torch.arange(shape.length, device=device) < counts)
    if shape.variant == "sparse":
        return Variation(blocks=_random_blocks(shape, generator))
    if shape.variant == "alibi":
        steps = torch.arange(1, shape.heads + 1, device=device)
        return Variation(slopes=2.0 ** (-8 * steps / shape.heads))
    return Variation(
        softcap=SOFTCAP if shape.variant == "softcap" else None,
        dropout=DROPOUT if shape.variant == "dropout" else 0.0,
    )
