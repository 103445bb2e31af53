"""examples/grpo.py with the real TRL, on a tiny model that knows little but digits."""

import runpy
import statistics
from pathlib import Path

import pytest
import torch
from checkpoints import EOS, edit_json, random_model, save

EXAMPLE = Path(__file__).parents[3] / "examples" / "grpo.py"
TEMPLATE = "{{ messages[-1].content }}"


def test_the_reward_rises_and_the_gap_is_zero(llms_on_target, tmp_path, capsys):
    pytest.importorskip("datasets")
    example = runpy.run_path(str(EXAMPLE))
    model = random_model("llama", num_hidden_layers=1)
    with torch.no_grad():  # One dim is large at every token, and speaks for the digits and the end.
        model.model.embed_tokens.weight[:, 0] = 4
        model.lm_head.weight.zero_()
        model.lm_head.weight[[*b"01234 ", EOS], 0] = 2
    edit_json(save(model, tmp_path) / "tokenizer_config.json", chat_template=TEMPLATE)
    sizes = ["--steps=16", "--prompts=2", "--samples=16", "--tokens=2", "--largest=1"]
    flags = [f"--model={tmp_path}", f"--device={llms_on_target.device}", "--learning-rate=2e-2"]
    steps = example["train"](example["parse"](flags + sizes))
    assert [step["gap"] for step in steps] == [0] * 16
    first, last = (statistics.fmean(x["reward"] for x in part) for part in (steps[:2], steps[-2:]))
    assert first < 0.3
    assert last > 0.7
    assert f"reward {steps[-1]['reward']:.3f}  gap 0\n" in capsys.readouterr().out
