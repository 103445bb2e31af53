"""An attention problem's dimensions, and the work that follows from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fulmen.bench.shapes import ITEM_BYTES, Batch, batch_of, last_of, parse_parts

VARIANTS = ("bias", "learned-bias", "sparse", "dropout", "softcap", "alibi", "fp8")
BACKWARD_WORK = 2.5
SHAPE_EXAMPLE = "b=4,s=4096,h=32,hk=8,d=128,causal,fp16"


@dataclass(frozen=True)
class Shape(Batch):
    """Self-attention over a batch of sequences, which are packed if their lengths differ."""

    causal: bool = False
    dtype: str = "bf16"
    # One of VARIANTS, or none. Work is counted as if there were none.
    variant: str = ""

    @property
    def group(self) -> str:
        return f"{self.variant} {super().group}".strip()

    def flops(self, backward: bool = False) -> float:
        """4·H·D for each score, halved when causal. The backward pass is 2.5 times that."""
        forward = 4 * self.heads * self.head_dim * sum(n * n for n in self.lengths)
        return forward * (0.5 if self.causal else 1.0) * (BACKWARD_WORK if backward else 1.0)

    def input_bytes(self) -> int:
        """The size of q, k and v together."""
        rows = sum(self.lengths) * (self.heads + 2 * self.kv_heads)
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
        return (
            f"B={self.batch} S={self.length_label} H={self.heads_label} D={self.head_dim} "
            f"{self.dtype}{' causal' if self.causal else ''} {self.variant}"
        ).rstrip()


def parse_shape(text: str, default_dtype: str) -> Shape:
    """Reads a shape written like SHAPE_EXAMPLE, in which only s, h and d are required."""
    known = ("causal", *ITEM_BYTES, *VARIANTS)
    sizes, words = parse_parts(text, SHAPE_EXAMPLE, ("s", "h", "d"), ("b", "hk"), known)
    dtype = last_of(words, ITEM_BYTES, default_dtype)
    return Shape(*batch_of(text, sizes), "causal" in words, dtype, last_of(words, VARIANTS, ""))
