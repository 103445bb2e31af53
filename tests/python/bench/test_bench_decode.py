"""`fulmen bench decode`: its shapes, its inputs, its check and its tables."""

import pytest
import torch
from bench_runs import Bench, needs_gpu, skip_without_cpu_peers, statuses

import fulmen
from fulmen.bench import plans
from fulmen.bench.cases import Case, Method, Sample
from fulmen.bench.decode.contenders import decode_plans
from fulmen.bench.decode.problem import Problem
from fulmen.bench.decode.shapes import SHAPE_EXAMPLE, DecodeShape, parse_shape
from fulmen.bench.decode.suites import DECODE
from fulmen.cli import main

TINY = "b=2,s=40,h=4,hk=2,d=16"
MIXED = DecodeShape((100, 1, 33, 16), 4, 2, 16)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    return Bench("decode", monkeypatch, tmp_path)


def measure(shape, *contenders, device="cpu"):
    return plans.measure(
        decode_plans(Case("test", shape, False, device, contenders)), device, Method(1)
    )


def test_work_counts_the_cache_s_own_bytes_and_half_of_the_square():
    assert parse_shape("s=8192,h=32,hk=8,d=128", "bf16").cache_bytes() == 32 * 2**20
    assert parse_shape("s=8192,h=32,hk=8,d=128,fp8", "bf16").cache_bytes() == 16 * 2**20
    assert parse_shape("s=100,q=20,h=2,d=8", "bf16").flops() == 4 * 2 * 8 * (20 * 80 + 20 * 20 / 2)
    whole = DecodeShape((4096,) * 16, 32, 8, 128, 1, "bf16", fp8_cache=True, batch_invariant=True)
    assert parse_shape(SHAPE_EXAMPLE, "fp32") == whole


@pytest.mark.parametrize("name", ["bf16", "mixed", "fp8"])
def test_shares_of_memory_speed_are_taken_on_large_caches_of_every_head_dim(name):
    shapes = DECODE.suites[name].shapes(Sample())
    assert min(shape.cache_bytes() for shape in shapes) >= 256 * 2**20
    assert {shape.head_dim for shape in shapes} == {64, 128, 256}


def test_the_default_is_every_suite_for_the_device():
    def suites(names, device):
        return {case.suite for case in DECODE.select(names, [], device, Sample())}

    assert suites(None, "cpu") == suites(["all"], "cpu") == {"cpu", "cpu-unpaged"}
    assert suites(None, "cuda") == suites(["all"], "cuda") - suites(None, "cpu")


def test_each_page_is_used_once_and_out_of_order():
    problem = Problem(MIXED, "cpu")
    used = torch.cat([row[:n] for row, n in zip(problem.page_table, (7, 1, 3, 1), strict=True)])
    assert problem.pools[0].shape == (12, 16, 2, 16)
    assert used.tolist() != sorted(used.tolist()) == list(range(12))


def test_each_kind_of_shape_meets_its_own_yardstick(bench, capsys):
    rows = bench.run(TINY, f"{TINY},bf16,fp8", f"{TINY},q=20", f"{TINY},q=3,invariant")
    assert [row.best_peer() for row in rows] == ["read", "read", "default", "dense"]
    ours, read = rows[0].results.values()
    assert rows[0].ratio() == pytest.approx((20480 / ours.seconds) / (2**20 / read.seconds))

    capsys.readouterr()
    chart = bench.json.with_suffix(".svg")
    assert main(["bench", "report", str(bench.json), "--markdown", "--chart", str(chart)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("GB/s of keys and values") == 2
    assert printed.count("GFLOP/s") == 1
    assert all(f"| {row.ratio():.2f} |" in printed for row in rows)
    assert chart.stat().st_size > 0


@pytest.mark.usefixtures("bench")
@pytest.mark.parametrize("shape", [MIXED, parse_shape("b=2,s=40,h=4:1,d=24,latent=16", "bf16")])
def test_mixed_lengths_and_latent_values_pass_the_check(shape):
    assert 0 < measure(shape, "fulmen")["fulmen"].error < 1e-2


@pytest.mark.usefixtures("bench")
@pytest.mark.parametrize("peer", ["sdpa", "flash"])
def test_a_peer_is_right_in_each_of_its_layouts(peer):
    if peer == "flash":
        skip_without_cpu_peers()
    case = Case("test", parse_shape(TINY, "fp32"), False, "cpu", (peer,))
    plan = decode_plans(case)[peer]
    assert max(plan.verify(plan.bind(layout)[-1]()) for layout in plan.layouts) < 1e-5


def test_calls_rotate_through_copies_and_only_fulmen_is_invariant(bench, monkeypatch):
    attend, seen = fulmen.paged_attention, set()

    def watched(q, k_pages, *rest, **options):
        seen.add((k_pages.data_ptr(), options["batch_invariant"]))
        return attend(q, k_pages, *rest, **options)

    monkeypatch.setattr(fulmen, "paged_attention", watched)
    bench.run(f"{TINY},invariant")
    assert sorted(invariant for _, invariant in seen) == [False] * 3 + [True] * 3


MISTAKES = {
    "a key short": lambda f, q, k, v, table, lengths, **o: f(q, k, v, table, lengths - 1, **o),
    "another's pages": lambda f, q, k, v, table, n, **o: f(q, k, v, table.flip(0), n, **o),
    "no mask": lambda f, *inputs, **options: f(*inputs, **options, causal=False),
    "no scales": lambda f, *inputs, **options: f(*inputs),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_result_is_never_timed(mistake, bench, monkeypatch):
    attend = fulmen.paged_attention
    monkeypatch.setattr(
        fulmen, "paged_attention", lambda *x, **o: MISTAKES[mistake](attend, *x, **o)
    )
    (row,) = bench.run(f"{TINY},q=4,fp8", status=1)
    assert statuses(row) == {"fulmen": "wrong", "read": "ok"}
    assert row.results["fulmen"].samples == []


def test_a_case_that_fails_leaves_the_others(bench, capsys):
    rows = bench.run("s=16,h=1,d=1000", "s=16,h=1,d=1000000000000000", TINY, status=1)
    assert [statuses(row)["fulmen"] for row in rows] == ["failed", "failed", "ok"]
    printed = capsys.readouterr().out
    assert "can't make inputs" in printed
    assert "over 1 of 3 shapes" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--suite", "fp8"], "the fp8 suite needs a GPU"), (["--shape", f"{TINY},q=41"], "q=41")],
)
def test_bad_flags_are_explained(flags, message, capsys):
    assert main(["bench", "decode", "--device", "cpu", *flags]) == 2
    assert message in capsys.readouterr().err


@needs_gpu
@pytest.mark.usefixtures("bench")
def test_every_gpu_contender_is_timed_from_a_graph():
    names = ("fulmen", "read", "cudnn", "flash", "efficient")
    results = measure(DecodeShape((1024,), 8, 2, 64), *names, device="cuda")
    assert {result.status for result in results.values()} <= {"ok", "refused"}, results
    assert not any("CUDA graph" in result.note for result in results.values())
    assert results["fulmen"].samples
