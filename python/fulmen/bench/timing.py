"""Times any set of calls against each other: short bursts, with rests, in shuffled turns.

A GPU at its power limit slows down within a second of unbroken work, and each contender inherits
the heat of the one before. Short bursts with a rest before each keep both out of the result.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fulmen.bench.cases import Method

BURST_SECONDS = 0.015
REST_SECONDS = 0.050
# A whole burst has to fit in CUDA's queue of about 1,000 launches.
MAX_CALLS = 200
# The quick method. Its rests last longer than its bursts too, which keeps the power as low.
QUICK_BURST_SECONDS = 0.002
QUICK_CALLS = 32
QUICK_REST_SHARE = 1.5
# A peer under this share of the best one in the first round is not timed again.
CONTENTION = 0.7
# Memory-bound calls rotate through more input than this, so that L2 doesn't serve them.
ROTATION_BYTES = 256 * 2**20

_SPIN_CYCLES_PER_SECOND = 2e9

Call = Callable[[], object]


class Pace(NamedTuple):
    """What one call takes, and how much of the host's time goes into issuing it."""

    seconds: float
    host_seconds: float


# (call, number of calls, seconds of rest before them, host seconds expected for each)
Clock = Callable[[Call, int, float, float], Pace]


def cpu_clock(call: Call, calls: int, rest: float, _host_seconds: float) -> Pace:
    """Wall time. The rest lets the last contender's threads stop spinning."""
    time.sleep(rest)
    seconds = _issue(call, calls) / calls
    return Pace(seconds, seconds)


def cuda_clock(call: Call, calls: int, rest: float, host_seconds: float) -> Pace:
    """Time between CUDA events.

    One GPU thread spins through the end of the rest while the host queues the burst behind it, so
    the cost of Python, autograd and launching never leaves the GPU waiting.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    lead = min(1.25 * calls * host_seconds + 0.001, 2 * REST_SECONDS)
    torch.cuda.synchronize()
    time.sleep(max(0.0, rest - lead))
    torch.cuda._sleep(int(lead * _SPIN_CYCLES_PER_SECOND))  # type: ignore[no-untyped-call]
    start.record()
    issuing = _issue(call, calls)
    end.record()
    end.synchronize()
    return Pace(start.elapsed_time(end) / 1e3 / calls, issuing / calls)


def launch_clock(call: Call, calls: int, _rest: float, _host_seconds: float) -> Pace:
    """The host's time alone, for calls that queue GPU work. It is kept warm instead of rested."""
    _issue(call, 20)
    torch.cuda.synchronize()
    seconds = _issue(call, calls) / calls
    torch.cuda.synchronize()
    return Pace(seconds, seconds)


def clock_for(device: str, *, host_only: bool = False) -> Clock:
    if device == "cpu":
        return cpu_clock
    return launch_clock if host_only else cuda_clock


def _issue(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return time.perf_counter() - start


@dataclass
class Entrant:
    """A call that has been warmed up, and what timing it has found."""

    call: Call
    # In any unit, the same for all entrants: FLOPs, bytes, tokens.
    work: float
    peer: bool = False
    samples: list[float] = field(default_factory=list)
    failure: Exception | None = None
    pace: Pace | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def rate(self) -> float:
        return self.work / self.seconds

    def run_burst(self, clock: Clock, method: Method) -> None:
        """Adds a sample. Each burst is sized by the last, and the first by a single call."""
        try:
            pace = self.pace or clock(self.call, 1, 0.0, 0.001)
            burst = QUICK_BURST_SECONDS if method.quick else BURST_SECONDS
            calls = max(1, min(most_calls(method), round(burst / pace.seconds)))
            rest = REST_SECONDS
            if method.quick:
                rest = min(rest, QUICK_REST_SHARE * calls * pace.seconds)
            # A call as long as a whole burst has been timed well enough for a first round.
            if self.pace or not method.quick or pace.seconds < BURST_SECONDS:
                pace = clock(self.call, calls, rest, pace.host_seconds)
            self.pace = pace
            self.samples.append(pace.seconds)
        except Exception as error:  # The other entrants carry on.
            self.failure = error


def take_turns(
    entrants: Sequence[Entrant], clock: Clock, method: Method, rng: random.Random | None = None
) -> None:
    """Gives each entrant one burst a round, in a new order each time."""
    rng = rng or random.Random()
    running = list(entrants)
    for round_index in range(method.rounds):
        rng.shuffle(running)
        for entrant in running:
            entrant.run_burst(clock, method)
        running = [entrant for entrant in running if entrant.failure is None]
        if round_index == 0:
            best = max((entrant.rate for entrant in running if entrant.peer), default=0.0)
            running = [e for e in running if not e.peer or e.rate >= CONTENTION * best]


def most_calls(method: Method) -> int:
    return min(MAX_CALLS, QUICK_CALLS) if method.quick else MAX_CALLS


def rotation_count(input_bytes: int) -> int:
    """How many copies of its inputs a memory-bound call needs; a burst reaches MAX_CALLS."""
    return min(MAX_CALLS, ROTATION_BYTES // input_bytes + 1)


def rotating(calls: Sequence[Call]) -> Call:
    """A call that makes the next of these each time."""
    if len(calls) == 1:
        return calls[0]
    rotation = itertools.cycle(calls)
    return lambda: next(rotation)()


def peak_gpu_bytes(call: Call) -> int:
    """The most memory that one call holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
