"""`fulmen bench weights`."""

import json

from checkpoints import random_model, save

from fulmen.cli import main


def test_it_times_an_update_a_sleep_and_waking(tmp_path, capsys):
    folder, result = save(random_model("llama"), tmp_path / "model"), tmp_path / "run.json"
    flags = ["--device=cpu", "--load-format=dummy", "--rounds=2", f"--json={result}"]
    flags += ['--hf-overrides={"intermediate_size": 24}']  # For the trainer's model too.
    assert main(["bench", "weights", str(folder), *flags]) == 0
    seconds = json.loads(result.read_text())["seconds"]
    assert [len(seconds[name]) for name in ("update_weights", "sleep + wake_up")] == [2, 2]
    assert seconds["sleep + wake_up"][1] == seconds["sleep"][1] + seconds["wake_up"][1]
    assert "update_weights" in capsys.readouterr().out
