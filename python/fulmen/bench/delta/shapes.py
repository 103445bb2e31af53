"""The dimensions of the gated delta rule, and the work that follows from them."""

from dataclasses import dataclass

from fulmen.bench.shapes import ITEM_BYTES, Batch, batch_of, last_of, parse_parts

SHAPE_EXAMPLE = "b=1,s=8192,h=32,hk=16,d=128,bf16,backward"


@dataclass(frozen=True)
class DeltaShape(Batch):
    """`kv_heads` counts the heads of q and k. Sequences of one token are a decode step."""

    dtype: str = "bf16"
    backward: bool = False

    @property
    def memory_bound(self) -> bool:
        return self.length == 1 and not self.backward

    @property
    def kind(self) -> str:
        return "decode" if self.memory_bound else "backward" if self.backward else "forward"

    def state_bytes(self) -> int:
        return 4 * self.batch * self.heads * self.head_dim**2

    def flops(self) -> float:
        """Those of the recurrence: three products with the state, and twice that backwards."""
        return (12 if self.backward else 6) * sum(self.lengths) * self.heads * self.head_dim**2

    def facets(self) -> dict[str, str]:
        return {"sequences": "one" if self.batch == 1 else "several"}

    def columns(self) -> dict[str, str]:
        sizes = (self.head_dim, self.batch, self.length, self.heads_label, self.dtype)
        return dict(zip(("D", "B", "S", "H", "dtype"), map(str, sizes), strict=True))

    def __str__(self) -> str:
        sizes = f"B={self.batch} S={self.length} H={self.heads_label} D={self.head_dim}"
        return f"{sizes} {self.dtype}{' backward' * self.backward}"


def parse_shape(text: str, default_dtype: str) -> DeltaShape:
    """Reads a shape written like SHAPE_EXAMPLE, in which only s, h and d are required."""
    known = ("backward", *ITEM_BYTES)
    sizes, words = parse_parts(text, SHAPE_EXAMPLE, ("s", "h", "d"), ("b", "hk"), known)
    dtype = last_of(words, ITEM_BYTES, default_dtype)
    return DeltaShape(*batch_of(text, sizes), dtype, "backward" in words)
