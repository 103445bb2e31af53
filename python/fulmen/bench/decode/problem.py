"""A random cache in scattered pages, its queries, and what some of them should give."""

import itertools
import math
from collections.abc import Sequence

import torch

from fulmen.bench.check import TOLERANCE, checked_error, require_finite, spaced_rows
from fulmen.bench.decode.shapes import PAGE_SIZE, DecodeShape
from fulmen.bench.inputs import DTYPES

# Of an FP8 cache's keys and values. They differ, so that mixing them up gives a wrong result.
FP8_SCALES = (0.75, 1.5)


class Problem:
    """q is [B, Sq, H, D], and each pool [pages, PAGE_SIZE, Hk, D]."""

    def __init__(self, shape: DecodeShape, device: str) -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=generator, dtype=DTYPES[shape.dtype], device=device)

        counts = [math.ceil(length / PAGE_SIZE) for length in shape.lengths]
        pool = (sum(counts), PAGE_SIZE, shape.kv_heads, shape.head_dim)
        stored = torch.float8_e4m3fn if shape.fp8_cache else DTYPES[shape.dtype]
        self.q = normal(shape.batch, shape.queries, shape.heads, shape.head_dim)
        self.pools = [normal(*pool).to(stored) for _ in range(1 if shape.latent else 2)]
        self.scales = FP8_SCALES if shape.fp8_cache else (None, None)
        self.page_table = _scattered_pages(counts).to(device)
        self.lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)

        self._rows = torch.tensor(spaced_rows(shape.queries), device=device)
        extremes = (shape.lengths.index(pick(shape.lengths)) for pick in (min, max))
        sampled = {0, shape.batch // 2, shape.batch - 1, *extremes}
        self._expected = {sequence: self._attend(sequence) for sequence in sampled}

    def keys_and_values(self, pools: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Of `self.pools` or a copy."""
        return pools[0], pools[-1][..., : self.shape.value_dim]

    def unpaged(self) -> list[torch.Tensor]:
        """Keys and values as [B, S, Hk, D] in q's dtype. All lengths must be the same."""
        caches = self._gather(self.page_table, self.shape.length, self.q.dtype)
        return [cache.contiguous() for cache in caches]

    def verify(self, out: torch.Tensor) -> float:
        """Returns the largest relative error of a sampled sequence, or raises."""
        require_finite("out", out)
        out = out.reshape(*self.q.shape[:-1], -1)
        return max(
            checked_error("out", out[sequence, self._rows], expected, TOLERANCE[self.shape.dtype])
            for sequence, expected in self._expected.items()
        )

    def _gather(self, table: torch.Tensor, length: int, dtype: torch.dtype) -> list[torch.Tensor]:
        pages = table[:, : math.ceil(length / PAGE_SIZE)].long()
        caches = []
        for pool, scale in zip(self.keys_and_values(self.pools), self.scales, strict=True):
            if scale is None:
                cache = pool[pages].to(dtype)
            else:  # Not every torch can index FP8.
                cache = pool.view(torch.uint8)[pages].view(pool.dtype).float().to(dtype) * scale
            caches.append(cache.flatten(1, 2)[:, :length])
        return caches

    def _attend(self, sequence: int) -> torch.Tensor:
        """The sampled rows of every head in float64: [rows, H, D]."""
        shape, length = self.shape, self.shape.lengths[sequence]
        table = self.page_table[sequence : sequence + 1]
        k, v = (x[0] for x in self._gather(table, length, torch.float64))
        q = self.q[sequence, self._rows].double().unflatten(1, (shape.kv_heads, -1))
        scores = torch.einsum("rhgd,shd->hgrs", q, k) / math.sqrt(shape.head_dim)
        positions = length - shape.queries + self._rows
        scores.masked_fill_(torch.arange(length, device=q.device) > positions[:, None], -math.inf)
        return torch.einsum("hgrs,shd->rhgd", scores.softmax(-1), v).flatten(1, 2)


def _scattered_pages(counts: list[int]) -> torch.Tensor:
    """A page table that deals out every page of the pool in a random order."""
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    table = torch.zeros(len(counts), max(counts), dtype=torch.int32)
    for row, count, end in zip(table, counts, itertools.accumulate(counts), strict=True):
        row[:count] = order[end - count : end]
    return table
