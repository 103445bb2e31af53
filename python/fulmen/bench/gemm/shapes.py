"""A GEMM's dimensions, and the work that follows from them."""

import itertools
import math
import random
from dataclasses import dataclass, field

from fulmen.bench import shapes

ITEM_BYTES = {**shapes.ITEM_BYTES, "tf32": 4, "fp8": 1, "int8": 1}
# Up to this many rows, a GEMM's speed is given in bytes of weights.
FEW_ROWS = 128
SHAPE_EXAMPLE = "m=16,n=4096,k=4096,bf16"
# BLAS's names for the orders in memory of a linear layer, x @ w.T, of its input's gradient,
# dy @ w, and of its weight's, dy.T @ x.
LAYOUTS = ("nt", "nn", "tn")

# With the blocks' scales.
_WEIGHT_BITS = {"fp8": 8, "int8": 8, "mxfp4": 4.25, "nvfp4": 4.5, "int4": 4.25}
_QUANTIZED = {f"{name}-weights": name for name in _WEIGHT_BITS}
_EXTRAS = ("swiglu", "uneven", *_QUANTIZED)


@dataclass(frozen=True)
class GemmShape:
    """[M, K] times the transpose of weights [N, K]."""

    m: int
    n: int
    k: int
    # Of both operands. "tf32" is fp32 with TF32 allowed; "fp8" gives bf16, and "int8" int32.
    dtype: str = "bf16"
    # The format that the weights are quantised to, if any.
    weights: str = ""
    # Whether the N columns are gates and values, which make N / 2.
    swiglu: bool = False
    # How many weights share the rows out among them, or 0 for a dense GEMM.
    groups: int = 0
    uneven: bool = False
    # One of LAYOUTS, which every contender gets. With none, Fulmen gets "nt" and torch its best.
    layout: str = ""
    # Where the shape is from, in a suite of real ones.
    model: str = field(default="", kw_only=True)

    @property
    def memory_bound(self) -> bool:
        """Shapes with a layout come in suites of all sizes, which need one unit."""
        return not self.layout and self.m <= FEW_ROWS * max(self.groups, 1)

    @property
    def kind(self) -> str:
        return f"{self.weights} weights" if self.weights else self.dtype

    @property
    def group_size(self) -> int | None:
        """For int4, the one that the engine would round with."""
        return max(math.gcd(self.k, 128), 32) if self.weights == "int4" else None

    def facets(self) -> dict[str, str]:
        """The ways in which a suite's shapes are grouped for means of their own."""
        rows = shapes.band(self.m, 16, 128, 1024)
        return {"type": self.kind, "layout": self.layout or "any", "rows": rows}

    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    def weight_bytes(self) -> int:
        bits = _WEIGHT_BITS[self.weights] if self.weights else 8 * ITEM_BYTES[self.dtype]
        return int(sum(map(bool, self.group_sizes())) * self.n * self.k * bits / 8)

    def group_sizes(self) -> list[int]:
        """Uneven groups have log-normal sizes, as a router's choices roughly do."""
        rng = random.Random(0)
        shares = [rng.lognormvariate(0, 0.7 * self.uneven) for _ in range(max(self.groups, 1))]
        totals = list(itertools.accumulate(shares, initial=0.0))
        ends = [round(self.m * total / totals[-1]) for total in totals]
        return [end - start for start, end in itertools.pairwise(ends)]

    def input_bytes(self) -> int:
        return self.m * self.k * ITEM_BYTES[self.dtype] + self.weight_bytes()

    def columns(self) -> dict[str, str]:
        sizes = {"M": str(self.m), "N": str(self.n), "K": str(self.k), "dtype": self.dtype}
        if self.layout:
            sizes["layout"] = self.layout
        if self.groups:
            sizes["groups"] = f"{self.groups} {'uneven' if self.uneven else 'even'}"
        return {**sizes, "weights": self.weights} if self.weights else sizes

    def __str__(self) -> str:
        sizes = f"M={self.m} N={self.n} K={self.k}{f' E={self.groups}' if self.groups else ''}"
        extras = " SwiGLU" * self.swiglu + " uneven" * self.uneven
        return f"{sizes} {self.kind}{extras} {self.layout}".rstrip()


def parse_shape(text: str, default_dtype: str) -> GemmShape:
    """Reads m, n and k, and perhaps a dtype, a layout, a count e of groups and one of _EXTRAS."""
    known = (*_EXTRAS, *ITEM_BYTES, *LAYOUTS)
    spelled = text.replace(" weights", "-weights")  # As the tables print it.
    sizes, words = shapes.parse_parts(spelled, SHAPE_EXAMPLE, ("m", "n", "k"), ("e",), known)
    dtype = shapes.last_of(words, ITEM_BYTES, default_dtype)
    extras, groups = set(words) & set(_EXTRAS), sizes.get("e", 0)
    if len(extras) > 1 or (extras and dtype not in shapes.ITEM_BYTES):
        raise ValueError(
            f"shape {text!r} may have one of {', '.join(_EXTRAS)}, and only with bf16, fp16 or fp32"
        )
    if "swiglu" in extras and sizes["n"] % 2:
        raise ValueError(f"shape {text!r}: swiglu needs an even n, got {sizes['n']}")
    uneven = "uneven" in extras
    if groups and (dtype not in shapes.ITEM_BYTES or "swiglu" in extras):
        raise ValueError(f"shape {text!r}: groups need bf16, fp16 or fp32, and no swiglu")
    if uneven and not groups:
        raise ValueError(f"shape {text!r}: uneven needs groups, such as e=8")
    weights = _QUANTIZED.get(next(iter(extras), ""), "")
    layout = shapes.last_of(words, LAYOUTS, "")
    if layout in LAYOUTS[1:] and (extras or groups or dtype in ("fp8", "int8")):
        raise ValueError(f"shape {text!r}: {layout} needs a plain GEMM of 16 or 32 bits")
    m, n, k = (sizes[name] for name in "mnk")
    return GemmShape(m, n, k, dtype, weights, "swiglu" in extras, groups, uneven, layout)
