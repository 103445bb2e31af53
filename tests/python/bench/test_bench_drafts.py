import json

import pytest
from bench_runs import TINY
from checkpoints import edit_json, random_model, save

from fulmen.bench.engine import model_shapes
from fulmen.cli import main


def test_each_workload_runs_with_drafts_and_without(tmp_path, capsys):
    folder = save(random_model("llama", max_position_embeddings=2048), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    config = json.dumps({"model": str(folder), "num_speculative_tokens": 3, "adaptive": False})
    argv = ["bench", "drafts", str(folder), "--device=cpu", "--reproducible", "--max-tokens=9"]
    argv += ["--workload=edit,b1", "--assume-tokens=4.8", f"--json={tmp_path / 'run.json'}"]
    assert main(argv) == 2
    assert "there is no --speculative-config" in capsys.readouterr().err

    assert main([*argv, "--speculative-config", config]) == 0
    assert "ASSUMING 4.8 tokens a round" in capsys.readouterr().out
    saved = json.loads((tmp_path / "run.json").read_text())
    drafted, plain = saved["drafts"]["b1"], saved["plain"]["b1"]
    assert (plain["tokens"], plain["steps"], plain["draft_tokens"]) == (9, 8, 0)
    assert (drafted["tokens"], drafted["steps"], drafted["accepted_tokens"]) == (9, 2, 6)
    assert saved["drafts"]["edit"]["tokens"] == saved["plain"]["edit"]["tokens"] > 0


@pytest.mark.parametrize(("fate", "least", "most"), [("accepted", 0.95, 1), ("rejected", 0, 0.05)])
def test_ngram_drafts_can_be_forced_on_a_shape(fate, least, most, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(model_shapes.MODEL_SHAPES, "tiny", TINY | {"max_position_embeddings": 512})
    argv = ["bench", "drafts", "tiny", f"--force-drafts={fate}", f"--json={tmp_path / 'run.json'}"]
    assert main([*argv, '--speculative-config={"method": "mtp"}']) == 2
    assert 'expected the method "ngram"' in capsys.readouterr().err

    assert main([*argv, '--speculative-config={"method": "ngram", "adaptive": false}']) == 0
    assert "FORCED" in capsys.readouterr().out
    run = json.loads((tmp_path / "run.json").read_text())["drafts"]["b1"]
    assert run["draft_tokens"] > 3 * run["steps"]
    assert least <= run["accepted_tokens"] / run["draft_tokens"] <= most
