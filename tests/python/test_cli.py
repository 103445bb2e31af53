"""The `fulmen` command: what it prints, what it saves, and how it turns down bad flags."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from processes import status_of

import fulmen
from fulmen import demo
from fulmen.bench import command
from fulmen.bench.attention.shapes import parse_shape
from fulmen.bench.records import Report
from fulmen.bench.worker import Worker
from fulmen.cli import main

TINY = ["bench", "attention", "--device", "cpu", "--rounds", "1", "--shape", "s=24,h=2,d=8"]


def run_without_torch(*argv, stdout=subprocess.PIPE):
    script = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_module('fulmen', run_name='__main__')"
    )
    setup = f"import sys; sys.path[:] = {sys.path!r}; "
    command = [sys.executable, "-c", setup + script, *map(str, argv)]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


def test_info_works_without_torch():
    result = run_without_torch("info")
    assert result.returncode == 0, result.stderr
    assert f"fulmen {fulmen.__version__}" in result.stdout
    assert "backend cpu" in result.stdout


def test_a_reader_that_has_gone_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    result = run_without_torch("info", stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, "")


def test_info_says_why_a_device_has_no_backend(monkeypatch, capsys):
    old = SimpleNamespace(device="cuda:1", description="Old GPU", backend=None, problem="too old")
    monkeypatch.setattr(fulmen, "devices", lambda: [old])
    assert main(["info"]) == 0
    assert "cuda:1: Old GPU\n  no backend: too old" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["attention", "decode", "gemm"])
def test_bench_without_torch_says_what_to_install(name):
    result = run_without_torch("bench", name)
    assert result.returncode == 2
    assert "pip install torch" in result.stderr


def test_a_saved_run_is_reported_again_without_torch(tmp_path, capsys):
    saved = tmp_path / "run.json"
    assert status_of([*TINY, "--forward", "--backward", "--json", saved]) == 0
    assert capsys.readouterr().out.count("Geometric mean") == 2
    report = Report.load(saved)
    assert [row.backward for row in report.rows] == [False, True]
    assert report.environment["torch"] == torch.__version__

    result = run_without_torch("bench", "report", saved, "--markdown")
    assert result.returncode == 0, result.stderr
    assert f"| {report.rows[0].ratio():.2f} |" in result.stdout


def test_an_interrupted_run_keeps_its_rows(tmp_path, monkeypatch):
    attention = fulmen.attention

    def interrupt_on_second_shape(q, k, v, **options):
        if q.shape[-1] == 16:
            raise KeyboardInterrupt
        return attention(q, k, v, **options)

    monkeypatch.setattr(fulmen, "attention", interrupt_on_second_shape)
    saved = tmp_path / "run.json"
    assert status_of([*TINY, "--shape", "s=24,h=2,d=16", "--json", saved]) == 130
    assert [row.shape.head_dim for row in Report.load(saved).rows] == [8]


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(fulmen, "attention", lambda q, k, v, **options: v)
    assert main(TINY) == 1
    printed = capsys.readouterr().out
    assert "fulmen wrong: out has a relative error" in printed
    assert "Geometric mean" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rounds", "0"], "expected a positive integer, got '0'"),
        (["--head-dim", "64,big"], "expected a positive integer, got 'big'"),
        (["--peers", "cudnn,fa3"], "'fa3' is not one of cudnn, flash"),
        (["--suite", "gird"], "'gird' is not one of grid, off-grid"),
        (["--suite", "grid"], "the grid suite needs a GPU"),
        (["--shape", "s=8,h=2"], "lacks d"),
        (["--length", "7"], "no shape matches"),
        (["--chart", "chart.txt"], "--chart: expected .png, .svg, .pdf at the end"),
        (["--json", "no/such/folder/run.json"], "--json: expected a file in a folder that exists"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    assert status_of([*TINY, *flags]) == 2
    assert message in capsys.readouterr().err


def test_asking_for_an_absent_gpu_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(command, "Worker", lambda isolated: Worker(isolated=False))
    assert main(["bench", "attention", "--device", "cuda"]) == 2
    assert "torch finds no CUDA device" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, "", "[]", '{"format": 1}', '{"format": 99}'])
def test_a_file_that_is_no_report_is_named(content, tmp_path, capsys):
    path = tmp_path / "other.json"
    if content is not None:
        path.write_text(content)
    assert status_of(["bench", "report", path]) == 2
    assert "other.json" in capsys.readouterr().err


def test_the_demo_prints_small_errors_for_both(monkeypatch, capsys):
    monkeypatch.setattr(demo, "CPU_SHAPE", parse_shape("s=40,h=2,d=16,causal", "fp32"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    demo.main()
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    errors = [float(words[1]) for words in lines if words[0] in ("fulmen", "torch")]
    assert len(errors) == 2
    assert max(errors) < 1e-5
