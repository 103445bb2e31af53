"""Runs `fulmen bench` in miniature, and returns what it saved."""

import pytest
import torch

from fulmen.bench import bandwidth, machine, timing
from fulmen.bench.engine import model_shapes
from fulmen.bench.records import Report
from fulmen.cli import main

TINY = model_shapes.MODEL_SHAPES["llama-3-8b"] | {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 4096,
    "max_position_embeddings": 128,
}

needs_gpu = pytest.mark.skipif(
    machine.gpu_problem() is not None, reason="needs a GPU that Fulmen can use"
)


def skip_without_cpu_peers():
    if torch.__version__ < "2.11":
        pytest.skip("this torch may lack the peer's kernel for the CPU")


class Bench:
    """Shrinks the rests, bursts and buffers for as long as `monkeypatch` lasts."""

    def __init__(self, name, monkeypatch, folder):
        self.name, self.json = name, folder / "run.json"
        monkeypatch.setattr(timing, "REST_SECONDS", 0.0)
        monkeypatch.setattr(timing, "MAX_CALLS", 3)
        monkeypatch.setitem(bandwidth.READ_BYTES, "cpu", 2**20)

    def run(self, *shapes, device="cpu", status=0):
        flags = [flag for shape in shapes for flag in ("--shape", shape)]
        common = ["--device", device, "--rounds", "2", "--json", str(self.json)]
        assert main(["bench", self.name, *common, *flags]) == status
        return Report.load(self.json).rows


def statuses(row):
    return {name: result.status for name, result in row.results.items()}
