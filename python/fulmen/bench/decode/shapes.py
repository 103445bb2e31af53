"""The dimensions of attention over a paged cache, and the work that follows from them."""

from dataclasses import dataclass

from fulmen.bench.shapes import ITEM_BYTES, Batch, band, batch_of, last_of, parse_parts

PAGE_SIZE = 16
# Up to this many queries for each sequence, a call's speed is given in bytes of cache.
FEW_QUERIES = 16
FEW_LATENT_ROWS = 32
SHAPE_EXAMPLE = "b=16,s=4096,q=1,h=32,hk=8,d=128,bf16,fp8,invariant"


@dataclass(frozen=True)
class DecodeShape(Batch):
    """The last `queries` tokens of each sequence attend, causally, to its cache."""

    queries: int = 1
    dtype: str = "bf16"
    fp8_cache: bool = False
    batch_invariant: bool = False
    # If not 0, the values are this many of the keys' first columns, as in latent attention.
    latent: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def rows(self) -> int:
        """The rows of scores for each key/value head."""
        return self.queries * self.heads // self.kv_heads

    @property
    def memory_bound(self) -> bool:
        return self.rows <= FEW_LATENT_ROWS if self.latent else self.queries <= FEW_QUERIES

    @property
    def cache_dtype(self) -> str:
        return "fp8" if self.fp8_cache else self.dtype

    def cache_bytes(self) -> int:
        """The keys and values that a call has to read."""
        item = 1 if self.fp8_cache else ITEM_BYTES[self.dtype]
        return (1 if self.latent else 2) * sum(self.lengths) * self.kv_heads * self.head_dim * item

    def flops(self) -> float:
        """4·H·D for each score: all of those on the prefix, and half of those among the queries."""
        scores = sum(self.queries * (length - self.queries / 2) for length in self.lengths)
        return 2 * self.heads * (self.head_dim + self.value_dim) * scores

    def facets(self) -> dict[str, str]:
        """The ways in which a suite's shapes are grouped for means of their own."""
        rows = band(self.rows, 8, 16, 32, 64)
        return {"head dim": f"D={self.head_dim}", "cache": self.cache_dtype, "rows": rows}

    def columns(self) -> dict[str, str]:
        return {
            "D": str(self.head_dim),
            "B": str(self.batch),
            "S": self.length_label,
            "Sq": str(self.queries),
            "H": self.heads_label,
            "cache": self.cache_dtype,
            "MiB": f"{self.cache_bytes() / 2**20:.0f}",
        }

    def __str__(self) -> str:
        queries = f" Sq={self.queries}" if self.queries > 1 else ""
        return (
            f"B={self.batch} S={self.length_label}{queries} H={self.heads_label} "
            f"D={self.head_dim} {self.cache_dtype}{f' latent={self.latent}' * bool(self.latent)}"
        )


def parse_shape(text: str, default_dtype: str) -> DecodeShape:
    """Reads a shape written like SHAPE_EXAMPLE, in which only s, h and d are required."""
    known = ("fp8", "invariant", *ITEM_BYTES)
    sizes, words = parse_parts(
        text, SHAPE_EXAMPLE, ("s", "h", "d"), ("b", "q", "hk", "latent"), known
    )
    queries = sizes.get("q", 1)
    if queries > sizes["s"]:
        raise ValueError(f"shape {text!r}: s counts the queries too, so q={queries} is too many")
    latent = sizes.get("latent", 0)
    if latent > sizes["d"]:
        raise ValueError(f"shape {text!r}: latent={latent} must be at most d={sizes['d']}")
    dtype, flags = last_of(words, ITEM_BYTES, default_dtype), ("fp8" in words, "invariant" in words)
    return DecodeShape(*batch_of(text, sizes), queries, dtype, *flags, latent)
