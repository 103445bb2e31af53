"""experts_implementation="fulmen", against transformers' loop over the experts."""

import copy
from unittest import mock

import pytest
import torch
from architectures import build
from hf_models import with_gradients

from fulmen.transformers import _experts


@pytest.mark.parametrize(
    ("name", "changes", "function"),
    [
        ("qwen3_moe", {}, "routed_experts"),
        ("mixtral", {"hidden_act": "gelu"}, "grouped_gemm"),
        ("gpt_oss", {}, "grouped_gemm"),  # Transposed weights, biases and a gate of its own.
    ],
)
def test_training_gives_eager_gradients(target, name, changes, function):
    eager = build(name, "eager", **changes).to(target.device)
    eager.set_experts_implementation("eager")
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("fulmen")
    ids = torch.randint(2, 50, (2, 12), device=target.device)
    with mock.patch.object(_experts, function, wraps=getattr(_experts, function)) as spy:
        results = [
            with_gradients(model, model(ids).logits.flatten(0, 1)) for model in (ours, eager)
        ]
    assert spy.called
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_another_ranks_experts_are_skipped(target, activation):
    model = build("mixtral", "eager", hidden_act=activation).to(target.device)
    experts = model.model.layers[0].mlp.experts
    x, weights = (target.randn(3, size, dtype=torch.float32) for size in (64, 2))
    ids = target.ints([[0, 4], [4, 4], [3, 0]]).long()
    model.set_experts_implementation("eager")
    expected = experts(x, ids % 4, weights * (ids < 4))
    model.set_experts_implementation("fulmen")
    torch.testing.assert_close(experts(x, ids, weights), expected)
