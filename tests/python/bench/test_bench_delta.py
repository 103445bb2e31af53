"""`fulmen bench delta`."""

import pytest
import torch

from fulmen import cli
from fulmen.bench.check import WrongResultError
from fulmen.bench.delta.contenders import Problem
from fulmen.bench.delta.shapes import parse_shape
from fulmen.bench.records import Report


def test_times_each_kind_of_call_and_saves_it(tmp_path, capsys):
    shapes = ["b=2,s=400,h=2,hk=1,d=8", "s=20,h=2,d=8,backward", "b=3,s=1,h=16,d=128"]
    flags = ["--device", "cpu", "--quick", "--json", str(tmp_path / "run.json")]
    assert cli.main(["bench", "delta", *flags, *(f"--shape={x}" for x in shapes)]) == 0
    rows = Report.load(tmp_path / "run.json").rows
    assert {row.shape for row in rows} == {parse_shape(x, "fp32") for x in shapes}
    assert all(row.results["fulmen"].error < 1e-5 for row in rows)
    assert "GB/s of states" in capsys.readouterr().out


def test_a_wrong_result_is_not_timed():
    with pytest.raises(WrongResultError):
        Problem(parse_shape("s=9,h=2,d=8", "fp32"), "cpu").verify(torch.ones(1, 9, 2, 8))
