import json

import pytest
from bench_runs import TINY
from checkpoints import random_model, save

from fulmen.bench.engine import model_shapes
from fulmen.bench.engine.rl import EXACT, PLAIN
from fulmen.cli import main


@pytest.mark.parametrize("is_shape", [False, True])
def test_only_the_exact_model_has_no_gap(llms_on_target, is_shape, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(model_shapes.MODEL_SHAPES, "tiny", TINY)
    model = "tiny" if is_shape else str(save(random_model("qwen3"), tmp_path))
    sizes = ["--tokens=200", "--length=64", "--rounds=1", "--layers=1"]
    file, device = tmp_path / "run.json", llms_on_target.device
    assert main(["bench", "rl", model, *sizes, f"--device={device}", f"--json={file}"]) == 0
    run = json.loads(file.read_text())
    assert (run["layers"], run["tokens"]) == (1, 256)
    assert run["largest_gap"][EXACT] == 0 < run["largest_gap"][PLAIN] < 0.5
    assert f"at {run['seconds'][PLAIN] / run['seconds'][EXACT]:.0%} of" in capsys.readouterr().out
