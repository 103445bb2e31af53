"""What is checked, by family and dtype."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fulmen.bench import machine
from fulmen.bench.records import describe, first_line
from fulmen.check import attention, delta_rule, engine, gemm
from fulmen.check.rule import Trial, share_of_allowance
from fulmen.check.verdict import Verdict

Make = Callable[[torch.dtype], Trial]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": attention.FP8,
    "int8": torch.int8,
}
HALVES = ("bf16", "fp16")
# How a GPU says that it lacks something, by docs/gpus.md.
_REFUSAL = "is beyond the sm80 backend here"


class Family(NamedTuple):
    dtypes: Sequence[str]
    trials: Sequence[Make]


def _dense(*names: str, backward: bool, **settings: Any) -> Make:
    return lambda dtype: attention.dense(dtype, *names, backward=backward, **settings)


def _attention_pass(name: str, backward: bool) -> dict[str, Family]:
    dense = partial(_dense, backward=backward)
    dims = (32, 64, 96, 128, 192, 256)
    odd_sizes = [
        dense("causal", queries=1, keys=3000),
        dense(queries=20, keys=3000, dim=64),
        dense(queries=17, keys=17, dim=40),
        dense("bias", queries=49, keys=49, dim=32),
    ]
    modified = [
        dense("causal", "window", "deterministic"),
        dense("bias", "mask"),
        dense("softcap", "alibi_slopes", dim=64),
        dense("dropout", "dropout_seed", keys=120),
    ]
    other_ways = [
        dense("causal", way=attention.packed),
        dense("mask", way=attention.by_blocks),
        dense(way=attention.merged),
    ]
    return {
        f"{name}, head dims to 256": Family(HALVES, [dense("causal", dim=dim) for dim in dims]),
        f"{name}, few queries or keys": Family(HALVES, odd_sizes),
        f"{name}, masks and modifiers": Family(HALVES, modified),
        f"{name}, packed and in parts": Family(HALVES, other_ways),
        f"{name}, head dim 512": Family(HALVES, [dense("causal", dim=512)]),
        f"{name}, fp32": Family(["fp32"], [dense("causal", dim=64)]),
    }


def _paged(**options: Any) -> list[Make]:
    """A decode step, one with drafts, and a chunk of a prompt."""
    return [partial(attention.paged, queries=queries, **options) for queries in (1, 6, 150)]


_ROWS = (1, 40, 300, 1100)
FAMILIES = {
    **_attention_pass("forward", backward=False),
    "forward, FP8": Family(["fp8"], [attention.fp8]),
    **_attention_pass("backward", backward=True),
    "paged": Family(HALVES, [*_paged(dim=64), *_paged(dim=128), *_paged(dim=256)]),
    "paged, FP8 cache": Family(HALVES, _paged(fp8_cache=True)),
    "paged, latent": Family(HALVES, _paged(dim=576, latent=512)),
    "GEMM": Family(
        [*HALVES, "fp32"],
        [
            *(partial(gemm.plain, rows=rows) for rows in _ROWS),
            *(partial(gemm.plain, rows=264, layout=layout) for layout in ("nn", "tn")),
            gemm.fused,
        ],
    ),
    "GEMM, 8 bits": Family(["fp8", "int8"], [gemm.eight_bits]),
    **{
        f"{name} weights": Family(
            HALVES, [partial(gemm.quantized, rows=rows, format=name) for rows in _ROWS[:3]]
        )
        for name in ("fp8", "int8", "mxfp4", "nvfp4")
    },
    "int4 and int8 groups": Family(
        HALVES,
        [
            partial(gemm.quantized, rows=rows, format=name, group=group)
            for name, group in (("int4", 128), ("int8", 32))
            for rows in _ROWS
        ],
    ),
    "experts": Family(HALVES, [gemm.grouped, partial(gemm.experts, backward=False)]),
    "experts, backward": Family(HALVES, [partial(gemm.experts, backward=True)]),
    "experts, quantised": Family(
        HALVES, [partial(gemm.grouped, format=name) for name in ("fp8", "mxfp4", "int4")]
    ),
    "gated delta rule": Family(
        HALVES, [partial(delta_rule.with_gradients, tokens=tokens) for tokens in (5, 150)]
    ),
    "engine": Family(HALVES, [engine.generation]),
}


def listed() -> list[tuple[str, str]]:
    return [(name, dtype) for name, family in FAMILIES.items() for dtype in family.dtypes]


def judge(name: str, dtype: str, device: str) -> Verdict:
    torch.manual_seed(0)
    try:
        with torch.device(device):
            shares = [share_of_allowance(make(DTYPES[dtype])) for make in FAMILIES[name].trials]
    except Exception as error:
        if _REFUSAL in str(error):
            return Verdict(refusal=first_line(str(error)))
        return Verdict(failure=describe(error), sound=device == "cpu" or machine.gpu_is_sound())
    return Verdict(max(shares))
