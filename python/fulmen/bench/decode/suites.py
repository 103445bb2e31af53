"""The named sets of paged shapes, and what each is compared with."""

from dataclasses import replace

from fulmen.bench.cases import Catalogue, Suite, spread_lengths
from fulmen.bench.decode.shapes import SHAPE_EXAMPLE, DecodeShape, parse_shape
from fulmen.bench.records import DEFAULT, DENSE, READ
from fulmen.bench.shapes import default_dtype

K = 1024


def _shape(
    batch: int, length: int, head_dim: int = 128, heads: tuple[int, int] = (32, 8), queries: int = 1
) -> DecodeShape:
    return DecodeShape((length,) * batch, *heads, head_dim, queries)


_SHORT = _shape(1, 8 * K)
_LONG = [_shape(1, 128 * K), _shape(16, 4 * K), _shape(64, 4 * K), _shape(256, K)]
_BF16 = [
    _shape(32, 4 * K, 64),
    _shape(8, 32 * K, 64, (64, 8)),
    *_LONG,
    _shape(8, 4 * K, 128, (32, 32)),
    _shape(8, 4 * K, 256, (16, 8)),
    _shape(128, K, 256, (16, 8)),
]
_MIXED = [
    DecodeShape(spread_lengths(32, 100, 32 * K), heads, 8, head_dim)
    for head_dim, heads in ((64, 32), (128, 32), (256, 16))
]
_FP8 = [
    replace(shape, fp8_cache=True)
    for shape in (
        _shape(64, 4 * K, 64),
        _shape(1, 128 * K),
        _shape(64, 4 * K),
        _shape(256, K),
        _shape(32, 4 * K, 256, (16, 8)),
    )
]
_PREFILL = [
    _shape(4, 4 * K, 64, queries=4 * K),
    _shape(16, K, queries=K),
    _shape(4, 4 * K, queries=4 * K),
    _shape(2, 16 * K, queries=2 * K),
    _shape(4, 4 * K, 256, (16, 8), queries=4 * K),
]
_INVARIANT = [
    replace(shape, batch_invariant=True)
    for shape in (
        _SHORT,
        _shape(1, 128 * K),
        _shape(16, 4 * K),
        _shape(256, K),
        _MIXED[1],
        _PREFILL[2],
    )
]
_CPU_EVEN = [
    replace(shape, dtype=dtype)
    for dtype in ("fp32", "bf16")
    for shape in (_SHORT, _shape(16, K, 64, (12, 12)))
]
_CPU = [
    *_CPU_EVEN,
    replace(_SHORT, fp8_cache=True),
    DecodeShape(spread_lengths(8, 100, 8 * K), 32, 8, 128),
]


def _parse(text: str, device: str) -> tuple[DecodeShape, str, tuple[str, ...]]:
    shape = parse_shape(text, default_dtype(device))
    kind, peer = ("decode", READ) if shape.memory_bound else ("prefill", DENSE)
    if shape.batch_invariant:
        return shape, f"invariant {kind}", (DEFAULT,)
    return shape, kind, (peer,)


DECODE = Catalogue(
    "time attention over a paged cache",
    {
        "bf16": Suite("caches of 256 MiB or more, against a read-only kernel", _BF16, (READ,)),
        "mixed": Suite("the same with lengths from 100 to 32k", _MIXED, (READ,)),
        "fp8": Suite("the same with an FP8 cache, counting its own bytes", _FP8, (READ,)),
        "short": Suite(
            "1 x 8k, against PyTorch's kernels on an unpaged cache",
            [_SHORT],
            ("cudnn", "flash", "efficient"),
        ),
        "prefill": Suite("prompts and chunks, against Fulmen's dense forward", _PREFILL, (DENSE,)),
        "invariant": Suite("batch_invariant=True, against the default", _INVARIANT, (DEFAULT,)),
        "unpaged": Suite(
            "large caches, against PyTorch's kernels on an unpaged one", _LONG, ("cudnn", "flash")
        ),
        "flash": Suite(
            "the shapes of bf16 and short, against FlashAttention-2 alone",
            [_SHORT, *_BF16],
            ("flash",),
        ),
        "cpu": Suite("on the CPU, against a sum over memory", _CPU, (READ,), "cpu"),
        "cpu-unpaged": Suite(
            "on the CPU, against torch on an unpaged cache", _CPU_EVEN, ("sdpa",), "cpu"
        ),
    },
    SHAPE_EXAMPLE,
    _parse,
)
