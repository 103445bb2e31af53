"""The named sets of the gated delta rule's shapes, and what each is compared with."""

import importlib.util
from dataclasses import replace

from fulmen.bench.cases import Catalogue, Suite
from fulmen.bench.delta.shapes import SHAPE_EXAMPLE, DeltaShape, parse_shape
from fulmen.bench.records import READ
from fulmen.bench.shapes import default_dtype

K = 1024
_FLA = ("fla",) if importlib.util.find_spec("fla") else ()


def _qwen(batch: int, length: int, heads: int) -> DeltaShape:
    return DeltaShape((length,) * batch, heads, 16, 128)


_PREFILL = [_qwen(1, 8 * K, 32), _qwen(1, 32 * K, 32), _qwen(8, 4 * K, 32), _qwen(8, K, 48)]


def _parse(text: str, device: str) -> tuple[DeltaShape, str, tuple[str, ...]]:
    shape = parse_shape(text, default_dtype(device))
    return shape, shape.kind, (READ,) if shape.memory_bound else () if device == "cpu" else _FLA


DELTA = Catalogue(
    "time the gated delta rule",
    {
        "forward": Suite(
            "Qwen3.5's layers, against flash-linear-attention if it is installed", _PREFILL, _FLA
        ),
        "backward": Suite(
            "the same, backwards", [replace(x, backward=True) for x in _PREFILL], _FLA
        ),
        "decode": Suite(
            "one token, counting the states read and written, against a read-only kernel",
            [_qwen(batch, 1, 48) for batch in (16, 64, 256)],
            (READ,),
        ),
        "cpu": Suite(
            "both passes on the CPU, with no peer",
            [replace(_qwen(1, 256, 32), dtype="fp32", backward=x) for x in (False, True)],
            (),
            "cpu",
        ),
    },
    SHAPE_EXAMPLE,
    _parse,
)
