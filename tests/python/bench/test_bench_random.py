"""The random suites have the shapes that the manual describes, and a seed fixes them."""

import statistics
from dataclasses import replace
from random import Random

import pytest
from bench_runs import Bench

from fulmen.bench.attention import random_shapes
from fulmen.bench.attention.shapes import parse_shape
from fulmen.bench.cases import Sample
from fulmen.bench.decode import suites as decode
from fulmen.bench.draws import GROUPS, log_uniform
from fulmen.bench.gemm import shapes as gemm_shapes
from fulmen.bench.gemm import suites as gemm
from fulmen.bench.records import Report
from fulmen.cli import main

MANY = Sample(seed=7, size=600)


def share(shapes, has):
    return pytest.approx(statistics.fmean(bool(has(shape)) for shape in shapes), abs=0.06)


def test_sizes_are_log_uniform_and_reach_both_ends():
    rng = Random(0)
    assert {log_uniform(rng, 512, 1024, 128) for _ in range(200)} == {512, 640, 768, 896, 1024}
    assert share([log_uniform(rng, 1, 16383) for _ in range(2000)], lambda n: n < 128) == 0.5


@pytest.mark.parametrize("draw", [random_shapes.draw, decode.draw, gemm.draw])
def test_a_seed_fixes_the_shapes(draw):
    assert Sample(1, 5).draw(draw) == Sample(1, 9).draw(draw)[:5] != Sample(2, 5).draw(draw)


def test_attention_shapes():
    shapes = MANY.draw(random_shapes.draw)
    assert share(shapes, lambda shape: shape.queries) == 1 / 3
    assert share(shapes, lambda shape: shape.option) == 1 / 3
    assert share(shapes, lambda shape: shape.causal) == 1 / 2
    assert {shape.facets()["variant"] for shape in shapes} == {"none", *random_shapes.OPTIONS}
    assert {shape.head_dim for shape in shapes} == set(random_shapes.HEAD_DIMS)
    assert {shape.heads / shape.kv_heads for shape in shapes} == set(GROUPS)
    assert max(shape.heads for shape in shapes) == 64
    queries = [shape.query_length for shape in shapes]
    assert min(queries) == 1
    assert 8192 < max(queries) <= 16384
    assert 32768 < max(shape.length for shape in shapes) <= 65536
    for shape in shapes:
        each = random_shapes.estimated_microseconds(replace(shape, lengths=shape.lengths[:1]))
        assert 20 <= shape.batch * each <= 5000
        assert parse_shape(str(shape), "fp32") == shape


def test_paged_shapes():
    shapes = Sample(7, 200).draw(decode.draw)
    assert min(shape.cache_bytes() for shape in shapes) >= 128e6
    assert {shape.queries for shape in shapes} == set(range(1, 9))
    assert {shape.head_dim for shape in shapes} == {64, 96, 128, 256}
    assert {shape.cache_dtype for shape in shapes} == {"bf16", "fp8"}
    assert all(shape.batch <= 512 and shape.memory_bound for shape in shapes)
    assert all(64 <= length <= 2**17 for shape in shapes for length in shape.lengths)


def test_gemm_shapes():
    shapes = MANY.draw(gemm.draw)
    kinds = {(shape.dtype, shape.layout) for shape in shapes}
    assert kinds == {("bf16", "nt"), ("bf16", "nn"), ("bf16", "tn"), ("fp8", "nt")}
    layers = [(s.k, s.m, s.n) if s.layout == "tn" else (s.m, s.n, s.k) for s in shapes]
    assert all(1 <= tokens <= 16384 for tokens, _, _ in layers)
    assert all(512 <= n <= 32768 and n % 8 == 0 for _, *sides in layers for n in sides)
    assert share(layers, lambda layer: layer[1] % 128 or layer[2] % 128) == 0.1
    assert all(gemm_shapes.parse_shape(str(shape), "fp32") == shape for shape in shapes)


def test_a_saved_run_can_stand_in_for_the_peers(monkeypatch, tmp_path):
    bench = Bench("gemm", monkeypatch, tmp_path)
    (before,) = bench.run("m=4,n=8,k=8")
    again = tmp_path / "again.json"
    shapes = ["--shape", "m=4,n=8,k=8", "--shape", "m=5,n=8,k=8"]
    flags = ["--device", "cpu", "--quick", "--peers-from", str(bench.json), "--json", str(again)]
    assert main(["bench", "gemm", *shapes, *flags]) == 0
    report = Report.load(again)
    same, other = (row.results for row in report.rows)
    assert same["torch"].samples == before.results["torch"].samples
    assert [len(result.samples) for result in (same["fulmen"], *other.values())] == [3, 3, 3]
    assert report.environment["peers' times from"] == "run.json"
