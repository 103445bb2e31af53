"""`patch` on models with gated delta net layers."""

import pickle
import sys

import pytest
import torch
from hf_models import delta_net_pair
from operators import Recorder

import fulmen.transformers


def delta_calls(function):
    with Recorder() as recorder:
        function()
    return sum("gated_delta_rule" in str(operator) for operator, _ in recorder.calls)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next"])
def test_trains_and_generates_as_eager_does(target, model_type):
    models = eager, patched = delta_net_pair(model_type, target.device)
    tokens = torch.randint(50, (2, 70), device=target.device)
    assert delta_calls(lambda: fulmen.transformers.patch(patched)(tokens)) == 1
    assert delta_calls(lambda: eager(tokens)) == 0
    for model in models:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    for ours, theirs in zip(patched.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)
    texts = [model.generate(tokens[:, :9], max_new_tokens=5, do_sample=False) for model in models]
    assert torch.equal(*texts)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next"])
def test_packed_sequences_equal_separate_runs(cpu, model_type, marked_by, use_cache):
    eager, patched = delta_net_pair(model_type, "cpu")
    lengths, tokens = [12, 2, 60], torch.randint(50, (1, 74))
    marks = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if marked_by == "cu_seq_lens":
        marks |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 12, 14, 74]))
    packed = patched(tokens, use_cache=use_cache, **marks).logits
    apart = torch.cat([eager(x, use_cache=False).logits for x in tokens.split(lengths, 1)], 1)
    torch.testing.assert_close(packed, apart, rtol=1e-3, atol=1e-4)
    if not use_cache:
        for logits in (packed, apart):
            logits.square().mean().backward()
        for ours, theirs in zip(patched.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)


def test_positions_may_come_without_their_keyword():
    body = delta_net_pair("qwen3_5_text", "cpu")[1].model
    tokens, positions = torch.randint(50, (1, 12)), torch.arange(12)[None] % 7
    assert torch.equal(body(tokens, None, positions)[0], body(tokens, position_ids=positions)[0])


def test_a_model_that_another_process_unpickles_is_still_patched(monkeypatch):
    model = delta_net_pair("qwen3_5_text", "cpu")[1]
    tokens, positions = torch.randint(50, (1, 12)), torch.arange(12)[None] % 7
    expected, saved = model(tokens, position_ids=positions).logits, pickle.dumps(model)
    source = sys.modules[type(model).__module__]
    for name, value in vars(source).items():  # As in a process that has never called `patch`.
        place = (value, "forward") if isinstance(value, torch.nn.Module) else (source, name)
        if hasattr(function := getattr(*place), "use_fulmen"):
            monkeypatch.setattr(*place, function.__wrapped__)
    assert not torch.equal(model(tokens, position_ids=positions).logits, expected)
    assert torch.equal(pickle.loads(saved)(tokens, position_ids=positions).logits, expected)
