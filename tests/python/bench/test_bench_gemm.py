"""`fulmen bench gemm`: its shapes, its peers, its check and its tables."""

import pytest
import torch
from bench_runs import Bench, needs_gpu, skip_without_cpu_peers, statuses

import fulmen
from fulmen.bench.cases import Case, Sample
from fulmen.bench.gemm.contenders import gemm_plans
from fulmen.bench.gemm.shapes import GemmShape, parse_shape
from fulmen.bench.gemm.suites import GEMM
from fulmen.bench.inputs import copies_for
from fulmen.cli import main

TINY = "m=32,n=48,k=64"
KINDS = ["bf16", "fp16", "tf32", "fp8", "int8", "swiglu", "fp8-weights", "bf16,int8-weights"]
KINDS += ["nvfp4-weights", "int4-weights", "bf16,e=3,uneven", "bf16,e=2,mxfp4-weights", "nn", "tn"]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    return Bench("gemm", monkeypatch, tmp_path)


def test_few_rows_rotate_through_more_weights_than_any_cache_holds():
    for shape in [*GEMM.suites["few-rows"].source, *GEMM.suites["quantized"].source]:
        assert copies_for(shape.flops(), shape.input_bytes()) * shape.input_bytes() > 256 * 2**20


@pytest.mark.parametrize("suite", GEMM.suites.values(), ids=GEMM.suites)
def test_a_suite_has_one_unit_and_one_set_of_columns(suite):
    assert len({(shape.memory_bound, *shape.columns()) for shape in suite.shapes(Sample())}) == 1


def test_a_shape_can_be_pasted_from_a_summary():
    for suite in GEMM.suites.values():
        for shape in suite.shapes(Sample()):
            assert str(parse_shape(str(shape), "bf16")) == str(shape)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m=1,n=2", "lacks k"),
        ("m=1,n=3,k=4,swiglu", "even n"),
        ("m=1,n=2,k=4,e=2,int8", "groups need bf16"),
        ("m=1,n=2,k=4,uneven", "uneven needs groups"),
        ("m=1,n=2,k=4,int8,swiglu", "only with bf16"),
        ("m=1,n=2,k=4,swiglu,fp8-weights", "may have one of"),
    ],
)
def test_bad_shapes_are_explained(text, message):
    with pytest.raises(ValueError, match=message):
        parse_shape(text, "bf16")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_product_is_checked_and_timed(kind, bench):
    if kind == "fp8" or ",e=" in kind:
        skip_without_cpu_peers()
    (row,) = bench.run(f"{TINY},{kind}")
    assert statuses(row) == {"fulmen": "ok", "torch": "ok"}, row.results
    assert row.ratio() == pytest.approx(
        row.results["torch"].seconds / row.results["fulmen"].seconds
    )
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.usefixtures("bench")
@pytest.mark.parametrize(
    ("shape", "layouts"),
    [(GemmShape(1, 48, 64, "fp32"), 3), (GemmShape(5, 48, 64, "fp32", swiglu=True), 4)],
)
def test_torch_is_right_in_each_of_its_layouts(shape, layouts):
    plan = gemm_plans(Case("test", shape, False, "cpu", ("torch",)))["torch"]
    calls = [plan.bind(layout)[-1] for layout in plan.layouts]
    assert [plan.verify(call()) < 1e-5 for call in calls] == [True] * layouts
    assert {call.args[1].stride() for call in calls} == {(1, 64), (48, 1)}


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("nt", [(64, 1), (1, 64)]), ("nn", [(64, 1), (48, 1)]), ("tn", [(1, 300), (48, 1)])],
)
def test_a_layout_binds_every_contender(layout, strides):
    case = Case("test", GemmShape(300, 48, 64, layout=layout), False, "cpu", ("fulmen", "torch"))
    for plan in gemm_plans(case).values():
        (only,) = plan.layouts
        call = plan.bind(only)[-1]
        assert [factor.stride() for factor in call.args] == strides
        assert plan.verify(call()) < 1e-2


def test_quantised_weights_count_their_own_bytes(bench):
    (row,) = bench.run(f"{TINY},bf16,int8-weights")
    assert [result.bytes_read for result in row.results.values()] == [48 * 64, 2 * 48 * 64]


def add_one(out):
    out[7, 11] += 1
    return out


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("bf16", add_one),
        ("int8", add_one),
        ("bf16", lambda out: out.float()),
        ("fp32", lambda out: out[:1]),
        ("fp32", lambda out: out * torch.nan),
    ],
)
def test_a_wrong_result_is_never_timed(kind, mistake, bench, monkeypatch):
    gemm = fulmen.gemm
    monkeypatch.setattr(
        fulmen, "gemm", lambda *factors, **options: mistake(gemm(*factors, **options))
    )
    (row,) = bench.run(f"{TINY},{kind}", status=1)
    assert statuses(row) == {"fulmen": "wrong", "torch": "ok"}


def test_a_saved_run_is_reported_in_each_section_s_unit(bench, capsys):
    rows = bench.run(TINY, f"{TINY},bf16", "m=200,n=8,k=8")
    capsys.readouterr()
    assert main(["bench", "report", str(bench.json), "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("GB/s of weights") < printed.index("By type") < printed.index("GFLOP/s")
    assert all(f"| {row.ratio():.2f} |" in printed for row in rows)


@needs_gpu
def test_every_kind_of_product_is_timed_beside_cublas_from_a_graph(bench):
    rows = bench.run(*(f"m=64,n=256,k=256,{kind}" for kind in KINDS), device="cuda")
    results = [result for row in rows for result in row.results.values()]
    assert {result.status for result in results} == {"ok"}, results
    assert not any("CUDA graph" in result.note for result in results)
