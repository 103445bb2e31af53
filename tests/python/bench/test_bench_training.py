import json

import pytest
import torch

from fulmen.bench.training import measure, rows
from fulmen.bench.training.command import ROWS
from fulmen.cli import main


def test_the_layers_of_experts_agree_and_a_wrong_one_is_refused(target):
    pair = rows.experts((4, 2, 64, 32), target.device, 48)
    measure.check(pair)
    with pytest.raises(RuntimeError, match="the result has a relative error"):
        measure.check(pair._replace(fulmen=lambda: pair.peer().roll(1, 0)))


def test_each_row_has_a_maker():
    assert [*ROWS] == [*rows.MAKERS]


@pytest.mark.gpu
def test_experts_save_less_than_their_peer(target, tmp_path, capsys):
    flags = ["--rows=qwen3-experts", "--tokens=512", "--rounds=1", f"--json={tmp_path / 'run'}"]
    assert main(["bench", "training", *flags]) == 0
    ours, theirs = json.loads((tmp_path / "run").read_text())["rows"]["qwen3-experts"].values()
    assert 0 < ours["saved_bytes"] < 0.7 * theirs["saved_bytes"]
    assert f"{theirs['seconds'] / ours['seconds']:.2f}x" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_it_says_that_it_needs_a_gpu(capsys):
    assert main(["bench", "training"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
