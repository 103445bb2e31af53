"""An attention problem's dimensions, and the work that follows from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
BACKWARD_WORK = 2.5
SHAPE_EXAMPLE = "b=4,s=4096,h=32,hk=8,d=128,causal,fp16"


@dataclass(frozen=True)
class Shape:
    """Self-attention over a batch of sequences, which are packed if their lengths differ."""

    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False
    dtype: str = "bf16"

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def length(self) -> int:
        """The longest sequence."""
        return max(self.lengths)

    @property
    def packed(self) -> bool:
        return min(self.lengths) != self.length

    @property
    def grouped(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def length_label(self) -> str:
        return f"{min(self.lengths)}-{self.length}" if self.packed else str(self.length)

    @property
    def heads_label(self) -> str:
        return f"{self.heads}:{self.kv_heads}" if self.grouped else str(self.heads)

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

    def __str__(self) -> str:
        return (
            f"B={self.batch} S={self.length_label} H={self.heads_label} D={self.head_dim} "
            f"{self.dtype}{' causal' if self.causal else ''}"
        )


def parse_shape(text: str, default_dtype: str) -> Shape:
    """Reads a shape written like SHAPE_EXAMPLE, in which only s, h and d are required."""
    sizes = {"b": 1}
    causal, dtype = False, default_dtype
    for part in text.lower().replace(",", " ").split():
        key, _, value = part.partition("=")
        if part == "causal":
            causal = True
        elif part in ITEM_BYTES:
            dtype = part
        elif key not in ("b", "s", "h", "hk", "d"):
            raise ValueError(f"shape {text!r} has an unknown part {part!r}; try {SHAPE_EXAMPLE}")
        elif not value.isdecimal() or int(value) < 1:
            raise ValueError(f"shape {text!r}: {key} must be a positive integer, got {value!r}")
        else:
            sizes[key] = int(value)
    if missing := [key for key in ("s", "h", "d") if key not in sizes]:
        raise ValueError(f"shape {text!r} lacks {', '.join(missing)}; try {SHAPE_EXAMPLE}")
    kv_heads = sizes.get("hk", sizes["h"])
    if sizes["h"] % kv_heads:
        raise ValueError(f"shape {text!r}: hk={kv_heads} must divide h={sizes['h']}")
    return Shape((sizes["s"],) * sizes["b"], sizes["h"], kv_heads, sizes["d"], causal, dtype)
