"""Statistics, tables, JSON and the chart, from rows with made-up times."""

import dataclasses
import json
from pathlib import Path

import pytest

from fulmen.bench import tables
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.records import Report, Result, Row, summarize


def row(head_dim=64, *, suite="grid", **rates):
    """Each rate is in TFLOP/s, or is the status of a contender that has none."""
    results = {
        name: Result(rate, "no kernel")
        if isinstance(rate, str)
        else Result(flops=1e12, samples=[9.0, 1 / rate, 1e-9], peak_bytes=3 * 2**20)
        for name, rate in rates.items()
    }
    return Row(suite, "cuda", False, Shape((512, 512), 4, 2, head_dim), results)


@pytest.fixture
def report():
    rows = [
        row(64, fulmen=800, cudnn=200, flash=100, deterministic=720),
        row(128, fulmen=250, cudnn="refused", flash=500, deterministic=100),
        row(128, fulmen="wrong", cudnn=600, flash="failed", deterministic=100),
        row(64, suite="host", fulmen=1e5, sdpa=5e4),
    ]
    return Report({"GPU": "Some card", "cuDNN": "9.1.0"}, rows)


def test_the_ratio_is_to_the_fastest_peer_that_was_timed(report):
    assert [each.best_peer() for each in report.rows] == ["cudnn", "flash", "cudnn", "sdpa"]
    assert [each.ratio() for each in report.rows] == pytest.approx([4.0, 0.5, None, 2.0])


def test_the_mean_is_geometric(report):
    summary = summarize((each.shape, each.ratio()) for each in report.rows[:3])
    assert (summary.mean, summary.worst, summary.count) == pytest.approx((2**0.5, 0.5, 2))
    assert summary.worst_shape.head_dim == 128
    assert summarize([]) is None


def test_the_summary_owns_up_to_missing_shapes_and_peers(report):
    assert tables.summary(report.rows[:3]) == [
        "Geometric mean 1.41x over 2 of 3 shapes; worst 0.50x at B=2 S=512 H=4:2 D=128 bf16",
        "Fulmen has no time for 1 of 3, the first being B=2 S=512 H=4:2 D=128 bf16",
        "By head dim: D=64 4.00x, D=128 0.50x",
        "Deterministic: mean 60% of the default's speed; worst 40% at B=2 S=512 H=4:2 D=128 bf16",
        "cuDNN refused on 1 of 3: no kernel",
    ]


def test_markdown_has_a_table_for_each_section_in_its_own_unit(report):
    lines = tables.markdown(report).splitlines()
    assert lines[0] == "GPU: Some card; cuDNN: 9.1.0"
    assert "| 128 | no | 512 | 2 | 4:2 | bf16 | 250 | refused | 500 | 0.50 | 40% | 3 | 3 |" in lines
    assert "| 64 | no | 512 | 2 | 4:2 | bf16 | 10 | 20 | 2.00 |" in lines


def test_json_round_trip(report, tmp_path):
    path = tmp_path / "run.json"
    report.save(path)
    assert Report.load(path) == report
    assert list(tmp_path.iterdir()) == [path]


def test_a_hundred_shapes_get_a_fifth_percentile_and_a_list_of_the_worst():
    lines = tables.summary([row(rate, fulmen=rate, cudnn=100) for rate in range(100, 0, -1)])
    assert lines[0].endswith("over 100 of 100 shapes; fifth percentile 0.05x; worst 0.01x")
    assert lines[1:6] == [f"0.0{n}x at B=2 S=512 H=4:2 D={n} bf16" for n in range(1, 6)]


def test_a_run_saved_by_the_first_release_opens_whole(tmp_path):
    path = Path(__file__).with_name("run_0.1.0.json")
    report, stored = Report.load(path), json.loads(path.read_text())
    assert report.environment == stored["environment"]
    assert {each.benchmark for each in report.rows} == {"attention", "decode", "gemm"}
    for loaded, fields in zip(report.rows, stored["rows"], strict=True):
        assert loaded.ratio() == fields.pop("ratio")
        assert loaded.benchmark == fields.pop("benchmark")
        now = json.loads(json.dumps(dataclasses.asdict(loaded)))
        assert now.pop("shape").items() >= fields.pop("shape").items()
        assert now == fields
    assert all(section in tables.text(report) for section in report.sections())
    report.save(tmp_path / "again.json")
    assert Report.load(tmp_path / "again.json") == report


def test_the_chart_copes_with_missing_results(report, tmp_path):
    pytest.importorskip("matplotlib")
    from fulmen.bench.chart import save_chart

    save_chart(report, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_chart_has_a_colour_for_every_contender():
    pytest.importorskip("matplotlib")
    from fulmen.bench.chart import COLOURS

    assert COLOURS.keys() == tables.LABELS.keys()
