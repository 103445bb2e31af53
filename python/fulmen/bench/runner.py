"""The loop that measures, prints and saves rows. Only what a worker calls imports torch."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.bench import tables
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.cases import Case, Method, ShapeT
from fulmen.bench.decode.shapes import DecodeShape
from fulmen.bench.delta.shapes import DeltaShape
from fulmen.bench.records import FULMEN, Report, Result, Row, describe, is_fulmen
from fulmen.bench.worker import Worker, WorkerLostError

if TYPE_CHECKING:
    from fulmen.bench.attention.measure import AttentionBenchmark
    from fulmen.bench.plans import Plan

# A new process takes seconds, so a suite, and then the run, is given up after losing this many.
SUITE_LOSSES = 2
RUN_LOSSES = 5
# A GPU case that takes this long, and a second more for each round, has hung.
DEADLINE_SECONDS = 40
COMPILING_DEADLINE_SECONDS = 300


def gpu_problem() -> str | None:
    from fulmen.bench import machine

    return machine.gpu_problem()


def torch_threads() -> int:
    import torch

    return torch.get_num_threads()


def _environment(devices: set[str]) -> dict[str, str]:
    from fulmen.bench import machine

    return machine.environment(devices)


def begin_report(devices: set[str], settings: dict[str, str], worker: Worker) -> Report:
    """Shows what the devices are, and returns a report without rows."""
    facts = worker.call(functools.partial(_environment, devices))
    report = Report(facts | settings)
    print(tables.environment_line(report), flush=True)
    return report


def add_rows(
    report: Report,
    cases: Sequence[Case[ShapeT]],
    measure: Callable[[Case[ShapeT]], Row],
    json: Path | None,
    seconds: int | None,
) -> None:
    """Adds rows to the report, showing and saving each. A section ends once `seconds` are up."""
    for _, section in itertools.groupby(cases, lambda case: (case.suite, case.backward)):
        start, first = time.perf_counter(), len(report.rows)
        for case in section:
            if seconds and time.perf_counter() > start + seconds:
                print(f"Stopped after {seconds} s.")
                break
            row = measure(case)
            report.rows.append(row)
            if json:
                report.save(json)
            if len(report.rows) == first + 1:
                print(tables.text_heading(row))
            print(tables.text_row(row), flush=True)
        rows = report.rows[first:]
        cost = f"{tables.setup_times(rows)}; {time.perf_counter() - start:.1f} s in all"
        print(*tables.summary(rows), cost, sep="\n", flush=True)


class Supervisor:
    """Gives every case a row, and replaces a worker that a case has ruined.

    A peer that one of the `saved` rows has for the same case is not timed again.
    """

    def __init__(
        self,
        worker: Worker,
        method: Method,
        saved: Sequence[Row] = (),
    ) -> None:
        self._worker = worker
        self._method = method
        self._saved = {(row.device, row.backward, row.shape): row.results for row in saved}
        self._losses: Counter[str] = Counter()

    def measure(self, case: Case[Any]) -> Row:
        saved = self._saved.get((case.device, case.backward, case.shape), {})
        results = {
            name: replace(result, setup_seconds=0.0)
            for name, result in saved.items()
            if not is_fulmen(name) and result.status != "failed"
        }
        rest = replace(case, contenders=tuple(n for n in case.contenders if n not in results))
        if self._losses[case.suite] >= SUITE_LOSSES or self._losses.total() >= RUN_LOSSES:
            results |= _failed(rest, "not tried, after repeated faults in earlier cases")
        else:
            results |= self._attempt(rest)
        in_order = {name: results[name] for name in case.contenders}
        return Row(case.suite, case.device, case.backward, case.shape, in_order)

    def _attempt(self, case: Case[Any]) -> dict[str, Result]:
        compiles = "flex" in case.contenders or "fla" in case.contenders
        patience = COMPILING_DEADLINE_SECONDS if compiles else DEADLINE_SECONDS
        deadline = None if case.device == "cpu" else patience + self._method.rounds
        job = functools.partial(_measure, case, self._method)
        try:
            results, sound = self._worker.call(job, deadline)
        except WorkerLostError as error:
            results, sound = _failed(case, str(error)), False
        if not sound:
            self._worker.stop()
            self._losses[case.suite] += 1
        return results


@functools.cache
def _attention_benchmark(method: Method) -> "AttentionBenchmark":
    """One for a worker's life, since it carries findings from case to case."""
    from fulmen.bench.attention.measure import AttentionBenchmark

    return AttentionBenchmark(method)


def plans_of(case: Case[Any]) -> "dict[str, Plan]":
    """For any case but attention's."""
    from fulmen.bench.decode.contenders import decode_plans
    from fulmen.bench.delta.contenders import delta_plans
    from fulmen.bench.gemm.contenders import gemm_plans

    if isinstance(case.shape, DeltaShape):
        return delta_plans(case)
    return decode_plans(case) if isinstance(case.shape, DecodeShape) else gemm_plans(case)


def results_of(case: Case[Any], method: Method) -> dict[str, Result]:
    from fulmen.bench import plans

    if isinstance(case.shape, Shape):
        return _attention_benchmark(method).measure(case)
    return plans.measure(plans_of(case), case.device, method)


def _measure(case: Case[Any], method: Method) -> tuple[dict[str, Result], bool]:
    """A case's results, and whether this process is fit for another."""
    from fulmen.bench import machine

    try:
        results = results_of(case, method)
    except Exception as error:
        results = _failed(case, f"can't make inputs: {describe(error)}")
    return results, case.device == "cpu" or machine.gpu_is_sound()


def _failed(case: Case[Any], reason: str) -> dict[str, Result]:
    return {name: Result("failed", reason if name == FULMEN else "") for name in case.contenders}
