"""`fulmen profile`, with a script in the place of Nsight Compute."""

import json
import sys

import pytest
from processes import status_of

from fulmen.bench import bandwidth
from fulmen.bench.cases import Method
from fulmen.profile import measure, ncu, summary
from fulmen.profile.roofline import Roofline

STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
COLUMNS = {
    "Kernel Name": ("", "void fulmen::sm90::a<fulmen::B, 2>(fulmen::C)", "norm(int)", "norm(int)"),
    ncu.DURATION: ("ns", "6,000", "1,500", "2,500"),
    "launch__registers_per_thread": ("register/thread", "168", "32", "n/a"),
    STALL.format("selected"): ("inst", "1", "", ""),
    STALL.format("wait"): ("inst", "1", "", ""),
    STALL.format("barrier"): ("inst", "2", "", ""),
    STALL.format("sleeping"): ("inst", "0", "", ""),
}
ROWS = zip(*((name, *cells) for name, cells in COLUMNS.items()), strict=True)
TABLE = "==PROF== Noise\n" + "".join('"' + '","'.join(row) + '"\n' for row in ROWS)


@pytest.fixture
def fake_ncu(tmp_path):
    def make(on_export="open(words[words.index('--export') + 1], 'w').write(json.dumps(words))"):
        path = tmp_path / "ncu"
        path.write_text(
            f"#!{sys.executable}\nimport json, sys\nwords = sys.argv[1:]\n"
            f"if '--import' in words: print({TABLE!r})\nelse: {on_export}\n"
        )
        path.chmod(0o755)
        return str(path)

    return make


def test_counters_leave_out_what_the_report_lacks():
    first, _, last = ncu.read_table(TABLE)
    assert summary.counters(first).splitlines() == [
        "a<B, 2>",
        "  time            6.0 µs",
        "  registers       168 for each thread at launch",
        "  top stalls      barrier 50%, wait 25%",
    ]
    assert summary.counters(last).splitlines() == ["norm", "  time            2.5 µs"]


def test_a_breakdown_adds_up_each_kernel_s_launches():
    lines = summary.breakdown(ncu.read_table(TABLE)).splitlines()[1:]
    assert [line.split(maxsplit=3) for line in lines] == [
        ["60.0%", "6.0", "1", "a<B, 2>"],
        ["40.0%", "4.0", "2", "norm"],
        ["100.0%", "10.0", "3", "in all"],
    ]


def test_options_come_before_the_program_and_the_report_is_kept(fake_ncu, tmp_path):
    report = tmp_path / "run.ncu-rep"
    assert len(ncu.profile(fake_ncu(), ["program", "-x"], "call", ["--set", "full"], report)) == 3
    words = json.loads(report.read_text())
    assert words[:3] == ["--nvtx", "--nvtx-include", "call/"]
    assert words[-4:] == ["--set", "full", "program", "-x"]


@pytest.mark.parametrize(
    ("on_export", "message"), [("pass", "saw no kernel"), ("sys.exit('no access')", "no access")]
)
def test_a_failed_run_leaves_the_older_report(fake_ncu, tmp_path, on_export, message):
    report = tmp_path / "run.ncu-rep"
    report.write_text("older")
    with pytest.raises(ncu.ProfilerError, match=message):
        ncu.profile(fake_ncu(on_export), ["program"], "call", [], report)
    assert report.read_text() == "older"


@pytest.mark.parametrize(
    ("least_bytes", "verdict"),
    [(1e6, "10% of the limit that arithmetic"), (1e9, "100% of the limit that memory")],
)
def test_the_roofline_names_the_limit(least_bytes, verdict):
    roofline = Roofline(1e10, least_bytes, 1e-3, peak_flops=1e14, peak_bytes=1e12)
    assert verdict in roofline.verdict()
    assert [row.split()[0] for row in roofline.chart().splitlines() if "*" in row] == ["10"]


@pytest.mark.parametrize(
    "argv",
    [
        ["attention", "--shape", "s=24,h=2,d=8", "--backward"],
        ["decode", "--shape", "b=2,s=65536,h=4,d=64"],
        ["gemm", "--shape", "m=256,n=256,k=256"],
    ],
)
def test_the_cpu_gets_a_time_and_a_roofline(argv, capsys, monkeypatch):
    monkeypatch.setattr(measure, "METHOD", Method(1, quick=True))
    monkeypatch.setitem(measure.PEAK_SIDE, "cpu", 256)
    monkeypatch.setitem(bandwidth.READ_BYTES, "cpu", 2**20)
    assert status_of(["profile", *argv, "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "of the limit that" in out
    assert out.count("*") == 1


def test_options_for_ncu_are_not_dropped_without_it(capsys):
    assert status_of(["profile", "gemm", "--device", "cpu", "--", "--set", "basic"]) == 2
    assert "need a GPU and Nsight Compute" in capsys.readouterr().err
