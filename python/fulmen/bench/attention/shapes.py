"""An attention problem's dimensions, and the work that follows from them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from fulmen.bench.shapes import ITEM_BYTES, Batch, band, batch_of, last_of, parse_parts

VARIANTS = ("bias", "learned-bias", "padding", "sparse", "dropout", "softcap", "alibi", "fp8")
BACKWARD_WORK = 2.5
SHAPE_EXAMPLE = "b=4,s=4096,h=32,hk=8,d=128,causal,fp16"


@dataclass(frozen=True)
class Shape(Batch):
    """Attention over a batch of sequences of keys, which are packed if their lengths differ."""

    causal: bool = False
    dtype: str = "bf16"
    # One of VARIANTS, or none. Work is counted as if there were none.
    variant: str = ""
    # Each sequence's queries, or 0 for as many as it has keys.
    queries: int = 0
    # How far from its own position a query sees, or 0 for no limit.
    window: int = 0

    @property
    def query_length(self) -> int:
        return self.queries or self.length

    @property
    def q_offset(self) -> int:
        """Fewer queries than keys are the last tokens. More start at the first, so all see one."""
        return max(self.length - self.query_length, 0)

    @property
    def option(self) -> str:
        """What the shape has beyond a causal mask."""
        return f"{self.variant} window={self.window}".strip() if self.window else self.variant

    def facets(self) -> dict[str, str]:
        """The ways in which a suite's shapes are grouped for means of their own."""
        return {
            "head dim": f"D={self.head_dim}",
            "queries": band(self.query_length, 16, 128, 1024),
            "variant": self.variant or ("window" if self.window else "none"),
        }

    def query_count(self) -> int:
        return self.queries * self.batch or sum(self.lengths)

    def flops(self, backward: bool = False) -> float:
        """4·H·D for each score that is not hidden. The backward pass is 2.5 times that."""
        scores = sum(count * self._scores(keys) for keys, count in Counter(self.lengths).items())
        return 4 * self.heads * self.head_dim * scores * (BACKWARD_WORK if backward else 1.0)

    def _scores(self, keys: int) -> float:
        """A causal mask hides half a square. Under a window, every row is counted as full."""
        queries = self.queries or keys
        unmasked = queries * keys - self.causal * min(queries, keys) ** 2 / 2
        if not self.window:
            return unmasked
        return min(unmasked, queries * (1 + self.window * (1 if self.causal else 2)))

    def input_bytes(self) -> int:
        """The size of q, k and v together."""
        rows = self.query_count() * self.heads + 2 * sum(self.lengths) * self.kv_heads
        return rows * self.head_dim * ITEM_BYTES[self.dtype]

    def work_weighted_length(self) -> float:
        """The mean length, with each sequence weighted by its work."""
        return sum(n**3 for n in self.lengths) / sum(n**2 for n in self.lengths)

    def dense_equivalent(self) -> Shape:
        """A dense batch of about the same work, at the work-weighted mean length.

        The length is rounded to whole tiles, so that a ragged edge doesn't lower the bar.
        """
        length = 128 * max(1, round(self.work_weighted_length() / 128))
        batch = max(1, round(sum(n * n for n in self.lengths) / length**2))
        return replace(self, lengths=(length,) * batch)

    def columns(self) -> dict[str, str]:
        return {
            "D": str(self.head_dim),
            "causal": "yes" if self.causal else "no",
            "S": self.length_label,
            "B": str(self.batch),
            "H": self.heads_label,
            "dtype": self.dtype,
        }

    def __str__(self) -> str:
        queries = f" Sq={self.queries}" if self.queries else ""
        return (
            f"B={self.batch} S={self.length_label}{queries} H={self.heads_label} D={self.head_dim} "
            f"{self.dtype}{' causal' if self.causal else ''} {self.option}"
        ).rstrip()


def parse_shape(text: str, default_dtype: str) -> Shape:
    """Reads a shape written like SHAPE_EXAMPLE, in which only s, h and d are required."""
    known, optional = ("causal", *ITEM_BYTES, *VARIANTS), ("b", "hk", "q", "window")
    sizes, words = parse_parts(text, SHAPE_EXAMPLE, ("s", "h", "d"), optional, known)
    dtype, variant = last_of(words, ITEM_BYTES, default_dtype), last_of(words, VARIANTS, "")
    queries, window = sizes.get("q", sizes["s"]), sizes.get("window", 0)
    if window and queries > sizes["s"]:
        raise ValueError(f"shape {text!r}: a window needs q={queries} to be at most s")
    if window and variant == "padding":
        raise ValueError(f"shape {text!r}: padding would leave some windows without a key")
    if variant == "sparse" and (window or queries != sizes["s"]):
        raise ValueError(f"shape {text!r}: sparse goes with neither q nor window")
    queries = 0 if queries == sizes["s"] else queries
    return Shape(*batch_of(text, sizes), "causal" in words, dtype, variant, queries, window)
