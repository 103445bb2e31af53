"""The named sets of paged shapes, and what each is compared with."""

from dataclasses import replace
from random import Random

from fulmen.bench.cases import Catalogue, Suite
from fulmen.bench.decode.shapes import SHAPE_EXAMPLE, DecodeShape, parse_shape
from fulmen.bench.draws import draw_heads, log_uniform, spread_lengths
from fulmen.bench.records import DEFAULT, DENSE, READ
from fulmen.bench.shapes import default_dtype

K = 1024
# A random shape's cache is far larger than L2, and leaves room for its reference.
LEAST_CACHE_BYTES, MOST_CACHE_BYTES = 128 * 10**6, 2 * 2**30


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
_MODELS = {
    "Llama-3 8B": "b=32,s=4096,h=32:8,d=128",
    "Llama-3 8B, 4 drafts": "b=32,s=4096,q=5,h=32:8,d=128",
    "The same, FP8": "b=64,s=4096,q=5,h=32:8,d=128,fp8",
    "Llama-3 70B": "b=16,s=8192,h=64:8,d=128",
    "Llama-3 70B, 7 drafts": "b=16,s=8192,q=8,h=64:8,d=128",
    "Llama-3 405B, FP8": "b=32,s=8192,h=128:8,d=128,fp8",
    "Qwen2.5 7B": "b=200,s=1250,h=28:4,d=128",
    "Qwen2.5 0.5B": "b=256,s=2048,h=14:2,d=64",
    "Qwen3-30B-A3B": "b=1,s=131072,h=32:4,d=128",
    "Qwen3-235B, FP8": "b=64,s=8192,h=64:4,d=128,fp8",
    "Qwen3.5 27B": "b=32,s=4096,h=24:4,d=256",
    "Gemma 3 12B": "b=16,s=4096,h=16:8,d=256",
    "gpt-oss 20B": "b=64,s=4096,h=64:8,d=64",
    "Phi-3 mini": "b=16,s=2048,h=32,d=96",
    "DeepSeek-V3 over 8": "b=128,s=4096,h=16:1,d=576,latent=512",
}
_LATENT = [
    replace(_shape(batch, length, 576, (128, 1), queries), latent=512)
    for batch, length, queries in ((128, 4 * K, 1), (128, 4 * K, 2), (16, 32 * K, 1))
]


def draw(rng: Random) -> DecodeShape:
    kind = DecodeShape((), *draw_heads(rng), rng.choice((64, 96, 128, 256)), log_uniform(rng, 1, 8))
    kind = replace(kind, fp8_cache=rng.random() < 0.5)
    while True:
        batch, longest = log_uniform(rng, 1, 512), log_uniform(rng, 64, 128 * K)
        shape = replace(kind, lengths=tuple(log_uniform(rng, 64, longest) for _ in range(batch)))
        if LEAST_CACHE_BYTES <= shape.cache_bytes() <= MOST_CACHE_BYTES:
            return shape


def _parse(text: str, device: str) -> tuple[DecodeShape, str, tuple[str, ...]]:
    shape = parse_shape(text, default_dtype(device))
    kind, peer = ("decode", READ) if shape.memory_bound else ("prefill", DENSE)
    if shape.latent and not shape.memory_bound:
        return shape, "latent", ()
    if shape.batch_invariant:
        return shape, f"invariant {kind}", (DEFAULT,)
    return shape, kind, (peer,)


DECODE = Catalogue(
    "time attention over a paged cache",
    {
        "bf16": Suite("caches of 256 MiB or more, against a read-only kernel", _BF16, (READ,)),
        "mixed": Suite("the same with lengths from 100 to 32k", _MIXED, (READ,)),
        "fp8": Suite("the same with an FP8 cache, counting its own bytes", _FP8, (READ,)),
        "random": Suite("the same with random shapes, of 128 MB or more", draw, (READ,)),
        "models": Suite(
            "the same with real models' shapes",
            [replace(parse_shape(text, "bf16"), model=name) for name, text in _MODELS.items()],
            (READ,),
        ),
        "latent": Suite("latent attention (MLA) with 128 heads, which has no peer", _LATENT, ()),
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
