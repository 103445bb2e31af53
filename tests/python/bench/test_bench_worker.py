"""A case that ruins its process costs its own row, and no other."""

import functools
import os
import time

import pytest

from fulmen.bench import runner
from fulmen.bench.cases import Case, Method
from fulmen.bench.gemm.shapes import GemmShape
from fulmen.bench.records import Result
from fulmen.bench.worker import Worker, WorkerLostError


@pytest.fixture
def worker():
    with Worker(isolated=True) as started:
        yield started


def test_an_error_comes_back_and_the_process_stays(worker):
    process = worker.call(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        worker.call(functools.partial(int, "x"))
    assert worker.call(os.getpid) == process != os.getpid()


@pytest.mark.parametrize(
    ("ruin", "seconds", "message"),
    [
        (functools.partial(os._exit, 3), None, "ended with status 3"),
        (functools.partial(time.sleep, 60), 0.05, "no answer in 0.05 s"),
    ],
)
def test_a_process_that_dies_or_hangs_is_replaced(ruin, seconds, message, worker):
    first = worker.call(os.getpid)
    with pytest.raises(WorkerLostError, match=message):
        worker.call(ruin, seconds)
    assert worker.call(os.getpid) != first


class ScriptedWorker:
    """Gives the outcomes in turn: whether the process stayed sound, or None if it was lost."""

    def __init__(self, *outcomes):
        self.outcomes, self.stops = iter(outcomes), 0

    def call(self, job, seconds):
        if (sound := next(self.outcomes)) is None:
            raise WorkerLostError("lost")
        return {"fulmen": Result() if sound else Result("failed", "fault")}, sound

    def stop(self):
        self.stops += 1


def notes(worker, suites):
    supervisor = runner.Supervisor(worker, Method(1))
    cases = (Case(suite, GemmShape(1, 1, 1), False, "cuda", ("fulmen",)) for suite in suites)
    return [supervisor.measure(case).results["fulmen"].note[:9] for case in cases]


def test_a_suite_is_given_up_after_two_faults_and_the_next_still_runs():
    worker = ScriptedWorker(False, True, None, True)
    assert notes(worker, "aaaab") == ["fault", "", "lost", "not tried", ""]
    assert worker.stops == 2


def test_a_run_that_keeps_faulting_ends():
    assert notes(ScriptedWorker(*[None] * 5), "abcdef") == ["lost"] * 5 + ["not tried"]
