"""A matrix product's dimensions, and the work that follows from them."""

from dataclasses import dataclass

from fulmen.bench import shapes

ITEM_BYTES = {**shapes.ITEM_BYTES, "tf32": 4, "fp8": 1, "int8": 1}
# Up to this many rows, a product's speed is told in bytes of weights.
FEW_ROWS = 128
SHAPE_EXAMPLE = "m=16,n=4096,k=4096,bf16"

_QUANTIZED = {"fp8-weights": "fp8", "int8-weights": "int8"}


@dataclass(frozen=True)
class GemmShape:
    """[M, K] times the transpose of weights [N, K]."""

    m: int
    n: int
    k: int
    # Of both factors. "tf32" is fp32 with TF32 allowed; "fp8" gives bf16, and "int8" int32.
    dtype: str = "bf16"
    # The format that the weights are quantised to, if any.
    weights: str = ""
    # Whether the N columns are gates and values, which make N / 2.
    swiglu: bool = False

    @property
    def memory_bound(self) -> bool:
        return self.m <= FEW_ROWS

    @property
    def group(self) -> str:
        """What the shapes have in common that get a mean of their own."""
        return f"{self.weights} weights" if self.weights else self.dtype

    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    def weight_bytes(self) -> int:
        return self.n * self.k * ITEM_BYTES[self.weights or self.dtype]

    def input_bytes(self) -> int:
        return self.m * self.k * ITEM_BYTES[self.dtype] + self.weight_bytes()

    def columns(self) -> dict[str, str]:
        sizes = {"M": str(self.m), "N": str(self.n), "K": str(self.k), "dtype": self.dtype}
        return {**sizes, "weights": self.weights} if self.weights else sizes

    def __str__(self) -> str:
        return f"M={self.m} N={self.n} K={self.k} {self.group}{' SwiGLU' if self.swiglu else ''}"


def parse_shape(text: str, default_dtype: str) -> GemmShape:
    """Reads m, n and k, and optionally a dtype and one of swiglu, fp8-weights and int8-weights."""
    known = ("swiglu", *_QUANTIZED, *ITEM_BYTES)
    sizes, words = shapes.parse_parts(text, SHAPE_EXAMPLE, ("m", "n", "k"), (), known)
    dtype = shapes.last_of(words, ITEM_BYTES, default_dtype)
    extras = set(words) - set(ITEM_BYTES)
    if len(extras) > 1 or (extras and dtype not in shapes.ITEM_BYTES):
        raise ValueError(
            f"shape {text!r} may have one of swiglu, fp8-weights and int8-weights, "
            "and only with bf16, fp16 or fp32"
        )
    if "swiglu" in extras and sizes["n"] % 2:
        raise ValueError(f"shape {text!r}: swiglu needs an even n, got {sizes['n']}")
    weights = _QUANTIZED.get(next(iter(extras), ""), "")
    return GemmShape(sizes["m"], sizes["n"], sizes["k"], dtype, weights, "swiglu" in extras)
