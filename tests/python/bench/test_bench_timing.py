"""Turn-taking and burst sizes, under clocks that only pretend to time."""

import random
from types import SimpleNamespace

import pytest
import torch

from fulmen.bench import timing
from fulmen.bench.cases import Method


class FakeClock:
    """Takes each call to last as long as it says, and keeps a list of the rested bursts."""

    def __init__(self):
        self.bursts = []

    def __call__(self, call, calls, rest, host_seconds):
        seconds = call()
        if rest:
            self.bursts.append(SimpleNamespace(seconds=seconds, calls=calls, rest=rest))
        return timing.Pace(seconds, 0.0)


def entrant(seconds, *, peer=False):
    return timing.Entrant(lambda: seconds, work=1.0, peer=peer)


def test_everyone_runs_once_a_round_in_changing_order():
    clock, times = FakeClock(), [1e-3, 2e-3, 3e-3]
    timing.take_turns([entrant(t) for t in times], clock, Method(8), rng=random.Random(0))
    order = [burst.seconds for burst in clock.bursts]
    rounds = [tuple(order[i : i + 3]) for i in range(0, 24, 3)]
    assert all(sorted(turns) == times for turns in rounds)
    assert len(set(rounds)) > 2


@pytest.mark.parametrize(("seconds", "calls"), [(1e-3, 15), (1.0, 1), (1e-6, timing.MAX_CALLS)])
def test_a_burst_is_about_fifteen_milliseconds_after_a_rest(seconds, calls):
    clock = FakeClock()
    timing.take_turns([entrant(seconds)], clock, Method(2))
    assert [(burst.calls, burst.rest) for burst in clock.bursts] == [(calls, 0.05)] * 2


@pytest.mark.parametrize(
    ("seconds", "bursts"),
    [(1e-4, [(20, 0.003)] * 2), (1e-6, [(32, 48e-6)] * 2), (0.1, [(1, 0.05)])],
)
def test_a_quick_burst_is_about_two_milliseconds_after_a_longer_rest(seconds, bursts):
    clock, timed = FakeClock(), entrant(seconds)
    timing.take_turns([timed], clock, Method(2, quick=True))
    assert [(burst.calls, round(burst.rest, 9)) for burst in clock.bursts] == bursts
    assert timed.samples == [seconds] * 2


def test_the_result_is_the_median_without_the_sizing_call():
    times = iter([9.0, 1.0, 100.0, 2.0])
    noisy = timing.Entrant(lambda: next(times), work=6.0)
    timing.take_turns([noisy], FakeClock(), Method(3))
    assert (noisy.seconds, noisy.rate) == (2.0, 3.0)


def test_only_peers_far_behind_the_best_peer_are_dropped():
    peers = [entrant(seconds, peer=True) for seconds in (1.0, 1.4, 1.5)]
    ours = [entrant(0.1), entrant(10.0)]
    timing.take_turns(peers + ours, FakeClock(), Method(5))
    assert [len(each.samples) for each in peers + ours] == [5, 5, 1, 5, 5]


def test_one_failure_leaves_the_others_running():
    broken, sound = timing.Entrant(lambda: 1 / 0, work=1.0, peer=True), entrant(1.0)
    timing.take_turns([broken, sound], FakeClock(), Method(3))
    assert isinstance(broken.failure, ZeroDivisionError)
    assert len(sound.samples) == 3


def test_a_gpu_burst_is_queued_behind_a_spin_that_outlasts_the_host(monkeypatch):
    log, waits = [], {}
    event = SimpleNamespace(
        record=lambda: log.append("event"),
        synchronize=lambda: log.append("wait"),
        elapsed_time=lambda end: 6.0,
    )

    def spin(cycles):
        log.append("spin")
        waits["spin"] = cycles / 2e9

    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", spin)
    monkeypatch.setattr(timing.time, "sleep", lambda seconds: waits.update(sleep=seconds))
    pace = timing.cuda_clock(lambda: log.append("call"), 2, 0.05, 0.004)
    assert log == ["spin", "event", "call", "call", "event", "wait"]
    assert pace.seconds == pytest.approx(0.003)
    assert waits["spin"] > 2 * 0.004
    assert waits["spin"] + waits["sleep"] == pytest.approx(0.05)
