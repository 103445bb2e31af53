"""The named sets of GEMMs, and what each is compared with."""

from dataclasses import replace
from random import Random

from fulmen.bench.cases import Catalogue, Suite
from fulmen.bench.draws import log_uniform
from fulmen.bench.gemm.shapes import LAYOUTS, SHAPE_EXAMPLE, GemmShape, parse_shape
from fulmen.bench.shapes import default_dtype

CUBLAS = ("cublas",)
# cuBLAS can leave FP8 sums in the tensor cores' short accumulators, which is faster.
FP8_PEERS = ("cublas", "fast-accum")
TORCH = ("torch",)

_LARGE = (
    (1024, 1024, 512),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 28672, 4096),
    (4096, 4096, 14336),
)
# N and K of Llama-3 8B's output, gate and up, and down projections.
_WEIGHTS = ((4096, 4096), (28672, 4096), (4096, 14336))
_QUANTIZED = ((1, 4096, 4096), (1, 4096, 14336), (16, 28672, 4096), (64, 28672, 4096))
_ROWS = (1, 16, 48, 128, 512, 4096)
_FP4 = ((1, 28672, 4096), (16, 28672, 4096))
# N, K and E of both GEMMs of Qwen3-30B-A3B, with 8 rows for each token, and of Mixtral 8x7B,
# with 2.
_QWEN = ((1536, 2048, 128), (2048, 768, 128))
_MIXTRAL = ((28672, 4096, 8), (4096, 14336, 8))
_CPU_LARGE = ((1024, 1024, 512), (2048, 2048, 2048), (512, 3072, 768))
_CPU_WEIGHTS = ((3072, 768), (4096, 4096), (50257, 768))
# Tokens, outputs and inputs of a linear layer, and which of its GEMMs.
_MODELS = {
    "Qwen3-8B down": [(tokens, 4096, 12288, "nt") for tokens in (1, 48, 320, 1100)],
    "Qwen3-0.6B q": [(96, 2048, 1024, "nt")],
    "Qwen3-0.6B down": [(200, 1024, 3072, "nt")],
    "Qwen2.5 7B qkv": [(3000, 4608, 3584, layout) for layout in LAYOUTS],
    "Llama-3 8B qkv": [(tokens, 6144, 4096, "nt") for tokens in (32, 200, 700)],
    "Llama-3 8B up": [(200, 28672, 4096, "nt"), (2048, 28672, 4096, "tn")],
    "Llama-3 8B head": [(200, 128256, 4096, "nt")],
    "Llama-3 70B out": [(512, 8192, 8192, "nt")],
    "gpt-oss 20B qkv": [(130, 5120, 2880, "nt")],
    "BERT out": [(32768, 768, 768, layout) for layout in LAYOUTS],
    "ViT-B/16 up": [(12608, 3072, 768, layout) for layout in LAYOUTS],
    "SigLIP 400M up": [(5832, 4304, 1152, "nt")],
}


def _of_linear(tokens: int, outputs: int, inputs: int, layout: str) -> GemmShape:
    """A layer's forward GEMM, or that of its input's or its weight's gradient."""
    m, n, k = {
        "nt": (tokens, outputs, inputs),
        "nn": (tokens, inputs, outputs),
        "tn": (outputs, inputs, tokens),
    }[layout]
    return GemmShape(m, n, k, layout=layout)


def draw(rng: Random) -> GemmShape:
    dtype, layout = rng.choice([("fp8", "nt"), *(("bf16", layout) for layout in LAYOUTS)])
    # cuBLAS takes rows of whole 16 bytes.
    step = 128 if rng.random() >= 0.1 else 16 if dtype == "fp8" else 8
    tokens = log_uniform(rng, 1, 16384)
    outputs, inputs = (log_uniform(rng, 512, 32768, step) for _ in range(2))
    return replace(_of_linear(tokens, outputs, inputs, layout), dtype=dtype)


def _large(*dtypes: str) -> list[GemmShape]:
    return [GemmShape(*sizes, dtype) for dtype in dtypes for sizes in _LARGE]


def _experts(rows: int, layers: tuple[tuple[int, int, int], ...]) -> list[GemmShape]:
    return [GemmShape(rows, n, k, groups=groups, uneven=True) for n, k, groups in layers]


def _parse(text: str, device: str) -> tuple[GemmShape, str, tuple[str, ...]]:
    shape = parse_shape(text, default_dtype(device))
    kind = "few-rows" if shape.memory_bound else "large"
    if shape.layout and not shape.groups and not shape.weights:
        return shape, "with a layout", TORCH if device == "cpu" else CUBLAS
    if shape.groups:
        return shape, f"{kind} grouped{' quantized' * bool(shape.weights)}", TORCH
    if shape.weights or shape.swiglu or shape.dtype == "fp8":
        kind += " quantized" if shape.weights else " swiglu" if shape.swiglu else " fp8"
    return shape, kind, TORCH if device == "cpu" else FP8_PEERS if shape.dtype == "fp8" else CUBLAS


GEMM = Catalogue(
    "time GEMMs beside cuBLAS",
    {
        "large": Suite("bf16 and fp16", _large("bf16", "fp16"), CUBLAS),
        "few-rows": Suite(
            "bf16 with M of 1, 16 and 64",
            [GemmShape(m, *sizes) for sizes in _WEIGHTS for m in (1, 16, 64)],
            CUBLAS,
        ),
        "random": Suite("random linear layers and their gradients, in bf16 and FP8", draw, CUBLAS),
        "models": Suite(
            "real models' linear layers and their gradients",
            [
                replace(_of_linear(*product), model=name)
                for name, products in _MODELS.items()
                for product in products
            ],
            CUBLAS,
        ),
        "fp8": Suite("e4m3 to bf16, with a scale for each tensor", _large("fp8"), FP8_PEERS),
        "int8": Suite("int8 to int32", _large("int8"), CUBLAS),
        "tf32": Suite("fp32 with TF32 allowed", _large("tf32"), CUBLAS),
        "swiglu": Suite(
            "bf16 with SwiGLU, against cuBLAS and torch's elementwise kernels",
            [GemmShape(*sizes, swiglu=True) for sizes in _LARGE[2:5]],
            CUBLAS,
        ),
        "quantized": Suite(
            "few rows times fp8 and int8 weights, against cuBLAS with bf16 weights",
            [GemmShape(*sizes, weights=kind) for kind in ("fp8", "int8") for sizes in _QUANTIZED],
            CUBLAS,
        ),
        "fp4": Suite(
            "the same with 4-bit weights",
            [GemmShape(*sizes, weights=kind) for kind in ("mxfp4", "nvfp4") for sizes in _FP4],
            CUBLAS,
        ),
        "fp4-rows": Suite(
            "the same from 1 to 4,096 rows",
            [GemmShape(m, 4096, 4096, weights="mxfp4", layout="nt") for m in _ROWS],
            CUBLAS,
        ),
        "int4": Suite(
            "int4 weights from 1 to 4,096 rows, against cuBLAS with bf16 weights",
            [GemmShape(m, n, k, weights="int4", layout="nt") for n, k in _WEIGHTS for m in _ROWS],
            CUBLAS,
        ),
        "grouped": Suite(
            "bf16 experts at 4,096 tokens, against torch._grouped_mm",
            [
                GemmShape(32768, 1536, 2048, groups=128),
                *_experts(32768, _QWEN),
                *_experts(8192, _MIXTRAL),
            ],
            TORCH,
        ),
        "grouped-few": Suite(
            "the same at 64 tokens", [*_experts(512, _QWEN), *_experts(128, _MIXTRAL)], TORCH
        ),
        "cpu": Suite(
            "fp32 on the CPU, against torch",
            [GemmShape(*sizes, "fp32") for sizes in _CPU_LARGE],
            TORCH,
            "cpu",
        ),
        "cpu-one-row": Suite(
            "the same with M = 1",
            [GemmShape(1, *sizes, "fp32") for sizes in _CPU_WEIGHTS],
            TORCH,
            "cpu",
        ),
    },
    f"{SHAPE_EXAMPLE}, or with fp16, fp32, tf32, fp8 or int8; add swiglu, or a format as in "
    "nvfp4-weights; e=8 makes groups, which may be uneven; nt, nn or tn fixes the layout",
    _parse,
)
