"""The named sets of attention shapes, and who runs on each."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fulmen.bench.attention import random_shapes
from fulmen.bench.attention.shapes import Shape, parse_shape
from fulmen.bench.cases import Case, Sample
from fulmen.bench.draws import spread_lengths
from fulmen.bench.records import DENSE, DETERMINISTIC, FULMEN, HOST_SUITE, PLAIN, VARIANT_SUITES
from fulmen.bench.shapes import default_dtype

GPU_PEERS = ("cudnn", "flash", "efficient", "flex")
# "sdpa" is whichever kernel torch picks by itself.
PEERS = (*GPU_PEERS, "sdpa")
GPU_SUITES = ("grid", "off-grid", "random", "models", "packed", *VARIANT_SUITES)
SUITES = (*GPU_SUITES, HOST_SUITE, "cpu")

GRID_TOKENS = 16384
GRID_WIDTH = 2048
GRID_LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)

_MODELS = {
    "Llama-3 8B": "b=2,s=8192,h=32:8,d=128,causal",
    "Llama-3 8B decode": "b=1,s=32768,q=1,h=32:8,d=128,causal",
    "Llama-3 70B chunk": "b=1,s=16384,q=512,h=64:8,d=128,causal",
    "Qwen2.5 7B": "b=4,s=3000,h=28:4,d=128,causal",
    "Qwen2.5 0.5B decode": "b=32,s=2000,q=1,h=14:2,d=64,causal,padding",
    "Mistral 7B": "b=1,s=16384,h=32:8,d=128,causal,window=4095",
    "Gemma 3 4B": "b=2,s=8192,h=8:4,d=256,causal,window=1023",
    "gpt-oss 20B": "b=2,s=4096,h=64:8,d=64,causal,window=127",
    "Phi-3 mini": "b=4,s=2048,h=32,d=96,causal",
    "Phi-2": "b=4,s=2048,h=32,d=80,causal",
    "GPT-2": "b=16,s=1024,h=12,d=64,causal,dropout",
    "BERT training": "b=64,s=512,h=12,d=64,dropout",
    "BERT padded": "b=256,s=128,h=12,d=64,padding",
    "T5 base": "b=32,s=512,h=12,d=64,bias",
    "Whisper large": "b=8,s=1500,h=20,d=64",
    "Whisper decode": "b=16,s=1500,q=1,h=20,d=64",
    "ViT-B/16": "b=256,s=197,h=12,d=64",
    "SigLIP 400M": "b=32,s=729,h=16,d=72",
    "CLIP text": "b=256,s=77,h=12,d=64,causal",
    "Swin-T": "b=4096,s=49,h=3,d=32,bias",
    "Video frames": "b=4096,s=16,h=8,d=64",
    "Perceiver": "b=2,s=50176,q=64,h=8,d=64",
    "SD 1.5": "b=8,s=4096,h=8,d=40",
    "SD 1.5 deep": "b=8,s=256,h=8,d=160",
    "SDXL text": "b=8,s=77,q=4096,h=10,d=64",
    "FLUX": "b=1,s=4608,h=24,d=128",
}


def _grid_sized(head_dim: int, length: int, causal: bool, dtype: str = "bf16") -> Shape:
    heads = GRID_WIDTH // head_dim
    return Shape((length,) * round(GRID_TOKENS / length), heads, heads, head_dim, causal, dtype)


def grid() -> list[Shape]:
    """The standard grid: B·S = 16,384 and H·D = 2,048, then 32:8 grouped heads."""
    return [
        _grid_sized(head_dim, length, causal)
        for head_dim in (64, 128, 256)
        for causal in (False, True)
        for length in GRID_LENGTHS
    ] + [Shape((n,) * (GRID_TOKENS // n), 32, 8, 128, causal=True) for n in GRID_LENGTHS]


def off_grid() -> list[Shape]:
    """Other head dims, fp16, and lengths that end in a partial tile."""
    return [
        *(
            _grid_sized(head_dim, length, causal)
            for head_dim in (32, 96, 192)
            for length, causal in ((4096, False), (1024, True), (4096, True))
        ),
        _grid_sized(64, 4096, False, "fp16"),
        _grid_sized(128, 4096, True, "fp16"),
        _grid_sized(256, 2048, False, "fp16"),
        _grid_sized(64, 1000, True),
        _grid_sized(128, 1000, False),
        _grid_sized(128, 3333, True),
        _grid_sized(256, 3333, False),
    ]


def models() -> list[Shape]:
    return [replace(parse_shape(text, "bf16"), model=name) for name, text in _MODELS.items()]


def packed() -> list[Shape]:
    """24 sequences in no order, with lengths spread geometrically from 64 to 8,192."""
    lengths = spread_lengths(24, 64, 8192)
    return [
        Shape(lengths, GRID_WIDTH // head_dim, GRID_WIDTH // head_dim, head_dim, causal)
        for head_dim in (64, 128)
        for causal in (False, True)
    ]


def _varied(variant: str, length: int, causal: bool = False, head_dim: int = 128) -> Shape:
    return replace(_grid_sized(head_dim, length, causal), variant=variant)


def variants() -> list[Shape]:
    """The variants that a peer has too. FP8 has only the forward pass, against peers in bf16."""
    return [
        _varied("bias", 4096),
        _varied("bias", 8192),
        _varied("learned-bias", 4096),
        _varied("sparse", 16384),
        _varied("dropout", 4096),
        _varied("dropout", 8192, True),
        _grid_sized(64, 4096, False, "fp32"),
        _grid_sized(64, 8192, True, "fp32"),
        _grid_sized(512, 4096, False),
        _grid_sized(512, 8192, True),
        *(
            _varied("fp8", length, causal, head_dim)
            for head_dim in (128, 256)
            for causal in (False, True)
            for length in (4096, 16384)
        ),
    ]


def variant_cost() -> list[Shape]:
    """Variants against Fulmen's own speed without them."""
    return [
        _varied("sparse", 16384),
        *(
            _varied(variant, length, causal)
            for variant in ("softcap", "alibi")
            for causal in (False, True)
            for length in (4096, 16384)
        ),
    ]


def has_pass(shape: Shape, *, backward: bool) -> bool:
    """FP8 inputs have no gradients, and a bias that is learned differs only in having one."""
    return shape.variant != ("fp8" if backward else "learned-bias")


def host(device: str) -> list[Shape]:
    """Calls so small that the host's work is all there is to time."""
    return [Shape((16,), 2, 2, 64, causal, default_dtype(device)) for causal in (False, True)]


def cpu(threads: int) -> list[Shape]:
    """A head for each thread, because torch's backward pass divides its work no further."""
    heads = max(2, threads)
    return [
        Shape((length,), heads, heads, head_dim, causal, "fp32")
        for head_dim in (64, 128)
        for causal in (False, True)
        for length in (1024, 2048, 4096)
    ]


def shapes_of(suite: str, device: str, threads: int, sample: Sample) -> list[Shape]:
    if suite == HOST_SUITE:
        return host(device)
    if suite == "cpu":
        return cpu(threads)
    makers: tuple[Callable[[], list[Shape]], ...] = (
        grid,
        off_grid,
        lambda: sample.draw(random_shapes.draw),
        models,
        packed,
        variants,
        variant_cost,
    )
    return dict(zip(GPU_SUITES, makers, strict=True))[suite]()


def make_case(
    suite: str,
    shape: Shape,
    *,
    backward: bool,
    device: str,
    gpu_peers: Sequence[str] = GPU_PEERS,
    deterministic: bool = True,
) -> Case[Shape]:
    """Chooses the device and the contenders for a shape of a suite."""
    if suite == "cpu":
        device = "cpu"
    if shape.packed:
        others = [DENSE]
    elif suite == "variant-cost":
        others = [PLAIN]
    elif device == "cpu" or suite == HOST_SUITE:
        others = ["sdpa"]
    else:
        others = (
            [*gpu_peers, DETERMINISTIC]
            if backward and deterministic and suite != "variants"
            else [*gpu_peers]
        )
    return Case(suite, shape, backward, device, (FULMEN, *others))
