"""examples/finetune_codegen.py, at a small size."""

import runpy
from pathlib import Path

import pytest
import torch
from drop_ins import kernel_calls

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_codegen.py"


def test_the_loss_follows_eager_attentions(target, capsys):
    example = runpy.run_path(str(EXAMPLE))
    sizes = ["--heads=4", "--layers=1", "--context=64", "--steps=3"]
    settings = example["parse"]([f"--device={target.device}", *sizes])
    with kernel_calls("attention_backward") as calls:
        runs = {name: example["train"](name, settings) for name in ("eager", "fulmen")}
    assert len(calls) == 3
    eager, ours = runs.values()
    step = torch.finfo(torch.bfloat16).eps if target.on_gpu else 2e-5
    assert ours.losses == pytest.approx(eager.losses, rel=step)
    assert ours.losses[-1] < ours.losses[0]
    assert 0 < ours.activation_bytes < eager.activation_bytes
    example["report"](runs)
    assert f"{ours.losses[-1]:.4f}" in capsys.readouterr().out
