"""What a benchmark measured, the statistics drawn from it, and its JSON form."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fulmen.bench.attention.shapes import Shape
from fulmen.bench.decode.shapes import DecodeShape
from fulmen.bench.delta.shapes import DeltaShape
from fulmen.bench.gemm.shapes import GemmShape
from fulmen.bench.shapes import Batch

# Format 2 added fields, all with defaults, and "repeats".
FORMAT = 2

FULMEN = "fulmen"
DETERMINISTIC = "deterministic"
# Fulmen on a dense batch: the peer of Fulmen on a packed or a paged one.
DENSE = "dense"
# Fulmen with no variant: the peer of Fulmen with one.
PLAIN = "plain"
# Fulmen without batch_invariant: the peer of Fulmen with it.
DEFAULT = "default"
# A kernel that only reads memory.
READ = "read"
# This suite's results are read as times, not as rates.
HOST_SUITE = "host"
# These suites' rows differ in their variants. The second has PLAIN for its peer.
VARIANT_SUITES = ("variants", "variant-cost")
# These suites' rows differ in everything.
MIXED_SUITES = ("random", "models")

Status = Literal["ok", "refused", "skipped", "wrong", "failed"]
AnyShape = Shape | DecodeShape | DeltaShape | GemmShape

_SHAPES: dict[str, type[AnyShape]] = {
    "attention": Shape,
    "decode": DecodeShape,
    "delta": DeltaShape,
    "gemm": GemmShape,
}


def is_peer(name: str) -> bool:
    return name not in (FULMEN, DETERMINISTIC)


def is_fulmen(name: str) -> bool:
    return name in (FULMEN, DETERMINISTIC, DENSE, DEFAULT, PLAIN)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def describe(error: Exception) -> str:
    """An error as a result's note."""
    return f"{type(error).__name__}: {first_line(str(error))}"


@dataclass
class Result:
    """One contender on one shape."""

    status: Status = "ok"
    # Why the status isn't "ok"; or, if it is, the first warning that the contender gave.
    note: str = ""
    flops: float = 0.0
    # The time of one call, in each round.
    samples: list[float] = field(default_factory=list)
    # GPU memory that one call allocates, its results included.
    peak_bytes: int | None = None
    # ‖error‖ / ‖reference‖ on the sampled rows.
    error: float | None = None
    layout: str = ""
    setup_seconds: float = 0.0
    # The keys and values, or the weights, of a call that is bound by memory.
    bytes_read: int = 0

    @property
    def work(self) -> float:
        """What contenders are compared by: arithmetic if it is counted, and otherwise bytes."""
        return self.flops or self.bytes_read

    @property
    def rate(self) -> float:
        return self.work / self.seconds

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def tflops(self) -> float:
        return self.flops / self.seconds / 1e12


@dataclass
class Row:
    """Every contender on one shape."""

    suite: str
    device: str
    backward: bool
    shape: AnyShape
    results: dict[str, Result]

    @property
    def benchmark(self) -> str:
        return next(name for name, kind in _SHAPES.items() if isinstance(self.shape, kind))

    @property
    def section(self) -> str:
        if not isinstance(self.shape, Shape):
            return f"{self.benchmark}, {self.suite}"
        return f"{self.suite}, {'backward' if self.backward else 'forward'}"

    def timed(self) -> dict[str, Result]:
        return {name: result for name, result in self.results.items() if result.status == "ok"}

    def best_peer(self) -> str | None:
        rates = {name: result.rate for name, result in self.timed().items() if is_peer(name)}
        return max(rates, key=rates.__getitem__, default=None)

    def share(self, name: str, of: str | None) -> float | None:
        """One contender's rate over another's, if both were timed."""
        timed = self.timed()
        if of is None or name not in timed or of not in timed:
            return None
        return timed[name].rate / timed[of].rate

    def ratio(self) -> float | None:
        """Fulmen's rate over the best peer's."""
        return self.share(FULMEN, self.best_peer())

    def deterministic_share(self) -> float | None:
        return self.share(DETERMINISTIC, FULMEN)

    def fulmen_ran(self) -> bool:
        """Whether every contender that is Fulmen gave a right result and was timed."""
        return all(name in self.timed() for name in self.results if is_fulmen(name))


@dataclass(frozen=True)
class Summary:
    """Some shapes and their ratios, the lowest first."""

    ranked: list[tuple[AnyShape, float]]

    @property
    def count(self) -> int:
        return len(self.ranked)

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(ratio for _, ratio in self.ranked)

    @property
    def fifth_percentile(self) -> float:
        """By nearest rank: the fifth lowest of a hundred."""
        return self.ranked[math.ceil(self.count / 20) - 1][1]

    @property
    def worst(self) -> float:
        return self.ranked[0][1]

    @property
    def worst_shape(self) -> AnyShape:
        return self.ranked[0][0]


def summarize(ratios: Iterable[tuple[AnyShape, float | None]]) -> Summary | None:
    """Leaves out the shapes that have no ratio; None if that is all of them."""
    known = [(shape, ratio) for shape, ratio in ratios if ratio is not None]
    return Summary(sorted(known, key=lambda pair: pair[1])) if known else None


@dataclass
class Report:
    """A whole run."""

    environment: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def sections(self) -> dict[str, list[Row]]:
        """The rows of each suite and pass, in the order measured."""
        sections: dict[str, list[Row]] = {}
        for row in self.rows:
            sections.setdefault(row.section, []).append(row)
        return sections

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a killed run leaves a whole one."""
        # One line for each row keeps the file short and its diffs readable.
        body = ",\n".join(json.dumps(_written_row(row), allow_nan=False) for row in self.rows)
        head = f'"format": {FORMAT},\n"environment": {json.dumps(self.environment)}'
        partial = path.with_name(path.name + ".partial")
        partial.write_text(f'{{{head},\n"rows": [\n{body}\n]}}\n', encoding="utf-8")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> Report:
        try:
            data = json.loads(path.read_text(encoding="utf-8"))
            if data["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"its format is {data['format']}, and the newest is {FORMAT}")
            return Report(dict(data["environment"]), [_read_row(row) for row in data["rows"]])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            expected = "a run of `fulmen bench attention`, `decode`, `delta` or `gemm`"
            raise ValueError(f"{path} is not {expected}: {reason}") from error


def _written_row(row: Row) -> dict[str, Any]:
    shape = dict(vars(row.shape))
    if isinstance(row.shape, Batch) and not row.shape.packed:
        shape.update(lengths=row.shape.lengths[:1], repeats=row.shape.batch)
    results = {name: vars(result) for name, result in row.results.items()}
    parts = {"shape": shape, "results": results, "ratio": row.ratio()}
    return {"benchmark": row.benchmark, **vars(row), **parts}


def _read_row(data: dict[str, Any]) -> Row:
    fields = dict(data["shape"])
    if "lengths" in fields:
        fields["lengths"] = tuple(fields["lengths"]) * fields.pop("repeats", 1)
    shape = _SHAPES[data.get("benchmark", "attention")](**fields)
    results = {name: Result(**result) for name, result in data["results"].items()}
    return Row(data["suite"], data["device"], data["backward"], shape, results)
