"""Measures a row of contenders that each give one tensor: from CUDA graphs, if on a GPU."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fulmen.bench import graphs, timing
from fulmen.bench.cases import Method
from fulmen.bench.entries import Entry, fastest, set_up, time_entries
from fulmen.bench.graphs import Compute
from fulmen.bench.records import Result


@dataclass
class Plan:
    """How one contender takes on one problem."""

    # Those that may be its fastest. Measuring leaves only the one that was.
    layouts: Sequence[str]
    # For a layout, a call for each copy of the inputs. All give the same result.
    bind: Callable[[str], Sequence[Compute]]
    # Returns a result's relative error, or raises WrongResultError.
    verify: Callable[[torch.Tensor], float]
    flops: float = 0.0
    bytes_read: int = 0


def measure(plans: Mapping[str, Plan], device: str, method: Method) -> dict[str, Result]:
    """Checks each contender and finds its best layout, then times them all in turns."""
    clock = timing.clock_for(device)
    entries = {}
    # Slower layouts are kept too: dropping a graph can free the cuBLAS workspace that others use.
    tried: dict[str, list[Entry]] = {}
    for name, plan in plans.items():
        start = time.perf_counter()
        tried[name] = [_enter(name, plan, layout, device) for layout in plan.layouts]
        best = fastest(tried[name], clock, method._replace(rounds=1))
        if best.entrant:
            plan.layouts = [best.result.layout]
        best.result.setup_seconds = time.perf_counter() - start
        entries[name] = best
    time_entries(list(entries.values()), clock, method)
    return {name: entry.result for name, entry in entries.items()}


def _enter(name: str, plan: Plan, layout: str, device: str) -> Entry:
    result = Result(flops=plan.flops, bytes_read=plan.bytes_read, layout=layout)

    def prepare() -> tuple[timing.Call, int]:
        calls = list(plan.bind(layout))
        if device != "cpu":
            recorded = calls * graphs.laps(len(calls), plan.flops, plan.bytes_read)
            try:
                replay, out = graphs.capture(recorded)
            except graphs.CaptureError as error:
                warnings.warn(f"timed without a CUDA graph: {error}", stacklevel=1)
            else:
                result.error = plan.verify(out)
                return _Holding(replay, calls), len(recorded)
        result.error = plan.verify(calls[-1]())
        return timing.rotating(calls), 1

    return set_up(name, result, prepare)


@dataclass
class _Holding:
    """A graph holds only addresses, so the calls that own its inputs have to live as long."""

    replay: timing.Call
    calls: Sequence[Compute]

    def __call__(self) -> object:
        return self.replay()
