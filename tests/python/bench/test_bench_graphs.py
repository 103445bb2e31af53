"""Timing from CUDA graphs, with a graph that only pretends to record."""

import contextlib

import pytest
import torch

from fulmen.bench import graphs, plans, timing
from fulmen.bench.cases import Method
from fulmen.bench.check import checked_error

CALL_SECONDS = 5e-6


class FakeGpu:
    """Runs kernels at once, or keeps them for replay while a graph is being captured."""

    def __init__(self):
        self.recording, self.kernels_run = None, 0

    def launch(self, kernel):
        if self.recording is None:
            self.kernels_run += 1
            kernel()
        else:
            self.recording.append(kernel)

    def ones(self):
        out = torch.empty(4)
        self.launch(lambda: out.fill_(1))
        return out

    def clock(self, call, calls, rest, host_seconds):
        before = self.kernels_run
        call()
        return timing.Pace((self.kernels_run - before) * CALL_SECONDS, 0.0)


class FakeGraph:
    def __init__(self, gpu):
        self.gpu, self.kernels = gpu, []

    def capture_begin(self, capture_error_mode):
        self.gpu.recording = self.kernels

    def capture_end(self):
        self.gpu.recording = None

    def replay(self):
        for kernel in self.kernels:
            self.gpu.launch(kernel)


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: FakeGraph(fake))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(graphs, "_capture_stream", lambda: None)
    monkeypatch.setattr(timing, "cuda_clock", fake.clock)
    return fake


def plan_of(**layouts):
    def verify(out):
        return checked_error("out", out, torch.ones(4), 0.0)

    return plans.Plan(list(layouts), lambda name: [layouts[name]] * 3, verify, bytes_read=2**25)


def measure(plan):
    return plans.measure({"peer": plan}, "cuda", Method(2))["peer"]


def test_a_graph_lasts_about_a_millisecond_and_holds_every_copy():
    assert graphs.laps(9, 0.0, 32 * 2**20) == 10
    assert graphs.laps(1, 2 * 8192**3, 0) == 1
    assert graphs.laps(1, 1.0, 1) == timing.MAX_CALLS


def test_a_replay_s_time_is_divided_among_its_calls(gpu):
    result = measure(plan_of(only=gpu.ones))
    assert (result.status, result.note) == ("ok", "")
    assert result.samples == pytest.approx([CALL_SECONDS] * 2)
    assert gpu.kernels_run > 200


@pytest.mark.usefixtures("gpu")
def test_a_kernel_that_escapes_the_graph_is_wrong():
    assert measure(plan_of(only=lambda: torch.ones(4))).status == "wrong"


def test_a_call_that_cannot_be_captured_is_timed_directly_and_says_so(gpu):
    def waits():
        if gpu.recording is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        return gpu.ones()

    result = measure(plan_of(only=waits))
    assert result.note.startswith("timed without a CUDA graph: operation not permitted")
    assert result.samples == pytest.approx([CALL_SECONDS] * 2)


def test_the_fastest_layout_is_kept_and_a_broken_one_is_named(gpu):
    plan = plan_of(slow=lambda: gpu.ones() is None or gpu.ones(), fast=gpu.ones, bad=lambda: 1 / 0)
    result = measure(plan)
    assert (result.layout, plan.layouts) == ("fast", ["fast"])
    assert "bad, failed: ZeroDivisionError" in result.note
