"""What the benchmarks' shapes share: a batch of sequences, and how a shape is written."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}


@dataclass(frozen=True)
class Batch:
    """Sequences and their heads."""

    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    # Where the shape is from, in a suite of real ones.
    model: str = field(default="", kw_only=True)

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def length(self) -> int:
        """The longest sequence."""
        return max(self.lengths)

    @property
    def packed(self) -> bool:
        return self.lengths.count(self.lengths[0]) != self.batch

    @property
    def grouped(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def length_label(self) -> str:
        return f"{min(self.lengths)}-{self.length}" if self.packed else str(self.length)

    @property
    def heads_label(self) -> str:
        return f"{self.heads}:{self.kv_heads}" if self.grouped else str(self.heads)


def band(size: int, *limits: int) -> str:
    """Which of the ranges that end at `limits` holds `size`, as a label."""
    return next((f"up to {limit}" for limit in limits if size <= limit), f"over {limits[-1]}")


def parse_parts(
    text: str,
    example: str,
    required: Sequence[str],
    optional: Sequence[str],
    words: Collection[str],
) -> tuple[dict[str, int], list[str]]:
    """Splits a shape written like `example` into its sizes and its bare words.

    A shape as the tables print it is read too, with its "Sq=4" and "H=32:8".
    """
    sizes, found = {}, []
    spelled = re.sub(r"\bh=(\d+):", r"h=\1 hk=", text.lower()).replace("sq=", "q=")
    for part in spelled.replace(",", " ").split():
        key, _, value = part.partition("=")
        if part in words:
            found.append(part)
        elif key not in (*required, *optional):
            raise ValueError(f"shape {text!r} has an unknown part {part!r}; try {example}")
        elif not value.isdecimal() or int(value) < 1:
            raise ValueError(f"shape {text!r}: {key} must be a positive integer, got {value!r}")
        else:
            sizes[key] = int(value)
    if missing := [key for key in required if key not in sizes]:
        raise ValueError(f"shape {text!r} lacks {', '.join(missing)}; try {example}")
    return sizes, found


def last_of(words: Sequence[str], choices: Collection[str], default: str) -> str:
    return next((word for word in reversed(words) if word in choices), default)


def batch_of(text: str, sizes: dict[str, int]) -> tuple[tuple[int, ...], int, int, int]:
    """The fields of a Batch, from the sizes b, s, h, hk and d in `text`."""
    kv_heads = sizes.get("hk", sizes["h"])
    if sizes["h"] % kv_heads:
        raise ValueError(f"shape {text!r}: hk={kv_heads} must divide h={sizes['h']}")
    return (sizes["s"],) * sizes.get("b", 1), sizes["h"], kv_heads, sizes["d"]


def default_dtype(device: str) -> str:
    return "fp32" if device == "cpu" else "bf16"
