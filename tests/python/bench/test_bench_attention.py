"""Measuring a case: right results are timed, and everything else is named and left out."""

import warnings
from dataclasses import replace

import pytest
import torch
from bench_runs import needs_gpu, statuses

from fulmen.bench import timing
from fulmen.bench.attention import measure as attention
from fulmen.bench.attention.contenders import CONTENDERS, Contender
from fulmen.bench.attention.measure import AttentionBenchmark
from fulmen.bench.attention.shapes import Shape, parse_shape
from fulmen.bench.attention.suites import make_case
from fulmen.bench.cases import Case, Method
from fulmen.bench.records import Row

SHAPE = Shape((50, 50), heads=4, kv_heads=2, head_dim=16, causal=True, dtype="fp32")
both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


@pytest.fixture(autouse=True)
def _short_bursts(monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0.0)
    monkeypatch.setattr(timing, "MAX_CALLS", 2)


def measure(*contenders, shape=SHAPE, backward=False, benchmark=None):
    case = Case("test", shape, backward, "cpu", contenders)
    results = (benchmark or AttentionBenchmark(Method(2))).measure(case)
    return Row("test", "cpu", backward, shape, results)


def add_peer(monkeypatch, name, wrap, **traits):
    """Adds a contender that calls wrap(sdpa, q, k, v), where sdpa is right for the shape."""

    def bind(shape, device):
        sdpa = CONTENDERS["sdpa"].bind(shape, device)
        return lambda q, k, v: wrap(sdpa, q, k, v)

    monkeypatch.setitem(CONTENDERS, name, Contender(bind, **traits))


@both_passes
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("lengths", [(50, 50), (1,)])
def test_right_results_are_timed(lengths, dtype, backward):
    shape = replace(SHAPE, lengths=lengths, dtype=dtype)
    row = measure("fulmen", "deterministic", "sdpa", shape=shape, backward=backward)
    assert set(statuses(row).values()) == {"ok"}, row.results
    assert {len(result.samples) for result in row.results.values()} == {2}


@both_passes
def test_a_packed_batch_and_its_dense_peer_each_count_their_own_work(backward):
    shape = replace(SHAPE, lengths=(3, 70, 20))
    row = measure("fulmen", "dense", shape=shape, backward=backward)
    assert row.best_peer() == "dense"
    assert row.results["fulmen"].flops == shape.flops(backward)
    assert row.results["dense"].flops == shape.dense_equivalent().flops(backward)


@both_passes
@pytest.mark.parametrize("variant", ["bias", "sparse", "dropout", "softcap", "alibi"])
def test_a_variant_is_checked_against_its_own_reference(variant, backward):
    shape = Shape((384,), heads=2, kv_heads=2, head_dim=64, dtype="bf16", variant=variant)
    row = measure("fulmen", "plain", shape=shape, backward=backward)
    assert set(statuses(row).values()) == {"ok"}, row.results


@pytest.mark.parametrize("variant", ["bias", "padding", "sparse", "alibi", "dropout"])
def test_a_peer_that_ignores_the_variant_is_wrong(monkeypatch, variant):
    shape = Shape((384,), heads=2, kv_heads=2, head_dim=64, dtype="bf16", variant=variant)
    plain = CONTENDERS["sdpa"].bind(replace(shape, variant=""), "cpu")
    monkeypatch.setitem(CONTENDERS, "deaf", Contender(lambda *_: plain))
    assert statuses(measure("fulmen", "deaf", shape=shape)) == {"fulmen": "ok", "deaf": "wrong"}


ODD_SHAPES = [
    "b=3,s=70,q=1,h=4:2,d=16,causal",
    "b=3,s=70,q=9,h=4:2,d=16,causal,bias",
    "b=3,s=70,q=9,h=4:2,d=16,causal,padding",
    "b=3,s=70,q=9,h=4:2,d=16,causal,dropout",
    "b=3,s=9,q=70,h=4:2,d=16,causal",
    "b=3,s=70,q=9,h=4:2,d=16,window=5",
    "b=3,s=70,h=4:2,d=16,causal,window=5",
    "b=3,s=70,h=4:2,d=16,padding",
    "b=3,s=70,h=4:2,d=16,causal,padding",
    "b=9,s=2,h=1,d=16,causal",
    "b=9,s=1,h=1,d=16,dropout",
]


@both_passes
@pytest.mark.parametrize("text", ODD_SHAPES)
def test_fulmen_torch_and_the_reference_agree_on_what_a_shape_means(text, backward):
    row = measure("fulmen", "sdpa", shape=parse_shape(text, "bf16"), backward=backward)
    assert set(statuses(row).values()) == {"ok"}, row.results


@pytest.mark.parametrize("ignored", [{"window": 0}, {"causal": False}])
def test_a_peer_that_ignores_part_of_the_mask_is_wrong(monkeypatch, ignored):
    shape = parse_shape("s=70,q=9,h=2,d=16,causal,window=20", "bf16")
    other = CONTENDERS["sdpa"].bind(replace(shape, **ignored), "cpu")
    monkeypatch.setitem(CONTENDERS, "deaf", Contender(lambda *_: other))
    assert statuses(measure("deaf", shape=shape)) == {"deaf": "wrong"}


@needs_gpu
@both_passes
@pytest.mark.parametrize("text", ODD_SHAPES)
def test_gpu_peers_are_right_or_refuse(text, backward):
    case = Case("test", parse_shape(text, "bf16"), backward, "cuda", ("flash", "efficient"))
    results = AttentionBenchmark(Method(1, quick=True)).measure(case)
    assert results["efficient"].status == "ok", results
    assert results["flash"].status in ("ok", "refused"), results


@needs_gpu
@both_passes
def test_a_gpu_case_is_timed_beside_torch(backward):
    shape = Shape((256, 256), heads=4, kv_heads=2, head_dim=64, causal=True)
    peers = ("cudnn", "flash", "efficient")
    case = make_case("test", shape, backward=backward, device="cuda", gpu_peers=peers)
    row = Row("test", "cuda", backward, shape, AttentionBenchmark(Method(2)).measure(case))
    assert set(statuses(row).values()) <= {"ok", "refused"}, row.results
    assert row.ratio() is not None
    assert row.results["fulmen"].peak_bytes > 0


def overwrite(out, where, value):
    out[where] = value
    return out


MISTAKES = {
    "no mask": lambda sdpa, q, k, v: torch.nn.functional.scaled_dot_product_attention(
        q, k, v, enable_gqa=True
    ),
    "scale": lambda sdpa, q, k, v: sdpa(q * 1.2, k, v),
    "wrong key head": lambda sdpa, q, k, v: sdpa(q, k.flip(1), v.flip(1)),
    "last row unwritten": lambda sdpa, q, k, v: overwrite(sdpa(q, k, v), (-1, -1, -1), 0.0),
    "NaN off the samples": lambda sdpa, q, k, v: overwrite(sdpa(q, k, v), (1, 0, 3, 0), torch.nan),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_result_is_never_timed(mistake, monkeypatch):
    add_peer(monkeypatch, "faulty", MISTAKES[mistake])
    row = measure("sdpa", "faulty", shape=replace(SHAPE, dtype="bf16"))
    assert statuses(row) == {"sdpa": "ok", "faulty": "wrong"}
    assert row.results["faulty"].samples == []
    assert row.best_peer() == "sdpa"


@pytest.mark.parametrize(("index", "gradient"), list(enumerate(["dq", "dk", "dv"])))
def test_each_wrong_gradient_is_named(index, gradient, monkeypatch):
    def halve_one_gradient(sdpa, *inputs):
        return sdpa(*((x + x.detach()) / 2 if i == index else x for i, x in enumerate(inputs)))

    add_peer(monkeypatch, "faulty", halve_one_gradient)
    result = measure("faulty", backward=True).results["faulty"]
    assert result.status == "wrong"
    assert result.note.startswith(gradient)


def test_refusals_and_failures_are_told_apart(monkeypatch):
    def refuse(*_):
        warnings.warn("Flash attention has been runtime disabled.", stacklevel=1)
        warnings.warn("head_dim is too large (Triggered internally at x.cpp)", stacklevel=1)
        raise RuntimeError("No available kernel. Aborting execution.")

    add_peer(monkeypatch, "picky", refuse)
    add_peer(monkeypatch, "broken", lambda *_: 1 / 0)
    row = measure("picky", "broken", "sdpa")
    assert statuses(row) == {"picky": "refused", "broken": "failed", "sdpa": "ok"}
    assert row.results["picky"].note == "head_dim is too large"


def test_the_backward_pass_is_timed_without_the_forward(monkeypatch):
    forwards = []
    add_peer(monkeypatch, "counted", lambda sdpa, *inputs: forwards.append(1) or sdpa(*inputs))
    assert statuses(measure("counted", backward=True)) == {"counted": "ok"}
    assert len(forwards) == 1


def test_calls_rotate_through_every_copy_of_the_inputs(monkeypatch):
    seen = set()
    monkeypatch.setattr(attention, "copies_needed", lambda shape, device: 2)
    add_peer(monkeypatch, "watched", lambda sdpa, q, k, v: seen.add(q.data_ptr()) or sdpa(q, k, v))
    measure("watched")
    assert len(seen) == 2


def time_by_layout(monkeypatch):
    """Makes a call seem to last 1 s if its output is [B, H, S, D] in memory, and otherwise 2 s."""

    def clock(call, calls, rest, host_seconds):
        return timing.Pace(1.0 if call().is_contiguous() else 2.0, 0.0)

    def keep_layout(sdpa, q, k, v):
        return torch.empty_like(q).copy_(sdpa(q, k, v))

    monkeypatch.setattr(timing, "cpu_clock", clock)
    return keep_layout


def test_a_peer_gets_its_faster_layout(monkeypatch):
    add_peer(monkeypatch, "either", time_by_layout(monkeypatch), layouts=("bshd", "bhsd"))
    result = measure("either").results["either"]
    assert (result.layout, result.samples) == ("bhsd", [1.0, 1.0])


@pytest.mark.parametrize(("thorough", "neighbour"), [(False, "skipped"), (True, "ok")])
def test_a_slow_peer_is_not_compiled_for_neighbouring_lengths(thorough, neighbour, monkeypatch):
    keep_layout = time_by_layout(monkeypatch)
    add_peer(monkeypatch, "fast", keep_layout, layouts=("bhsd",), compiles=True)
    add_peer(monkeypatch, "slow", keep_layout, compiles=True)
    benchmark = AttentionBenchmark(Method(1, thorough=thorough))
    shapes = [SHAPE, replace(SHAPE, lengths=(60,)), replace(SHAPE, head_dim=8)]
    rows = [measure("fast", "slow", shape=shape, benchmark=benchmark) for shape in shapes]
    assert [statuses(row)["slow"] for row in rows] == ["ok", neighbour, "ok"]
    assert {statuses(row)["fast"] for row in rows} == {"ok"}
