"""Its bits are compared with the engine's in transformers/test_transformers_exact.py."""

import math

import pytest
import torch
from accuracy import assert_rounded
from operators import opcheck

from fulmen import token_logprobs


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_values_and_gradients(target, dtype, temperature):
    whole = (4 * target.randn(2, 6, 1031, dtype=dtype)).requires_grad_()
    logits, before = whole[:, :-1], whole.detach().clone()
    ids, dout = torch.randint(1031, (2, 5), device=target.device), target.randn(2, 5).float()
    wide = logits.detach().double().requires_grad_()
    exact = (wide / temperature).log_softmax(-1).gather(2, ids[..., None])[..., 0]
    found = token_logprobs(logits, ids, temperature=temperature)
    assert found.dtype == torch.float32
    assert_rounded("out", found, exact)
    (gradient,) = torch.autograd.grad(found, logits, dout)
    assert_rounded("dlogits", gradient, *torch.autograd.grad(exact, wide, dout.double()))
    assert torch.equal(whole, before)


@pytest.mark.parametrize("temperature", [1, 2])
def test_rows_that_are_not_finite(target, temperature):
    rows = [[0, -math.inf], [0, -math.inf], [0, math.nan], [0, math.inf], [-math.inf] * 2]
    logits, ids = torch.tensor(rows, device=target.device), target.ints([0, 1, 0, 0, 0])
    found = token_logprobs(logits, ids, temperature=temperature)
    assert found[:2].tolist() == [0, -math.inf]
    assert found[2:].isnan().all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_any_leading_axes(target, shape):
    ids = target.full(shape, 1, torch.long)
    found = token_logprobs(target.full((*shape, 4), 2), ids, temperature=0.5)
    assert_rounded("out", found, target.full(shape, -math.log(4), torch.float64))


@pytest.mark.parametrize("token", [-100, -1, 4, 2**32])
def test_a_token_outside_the_vocabulary(target, token):
    arguments = target.randn(2, 4), torch.tensor([0, token], device=target.device)
    if target.on_gpu:
        assert token_logprobs(*arguments).isnan().tolist() == [False, True]
    else:
        with pytest.raises(ValueError, match=f"token_ids has {token}; expected 0 to 3"):
            token_logprobs(*arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(2, 4).double()}, TypeError, "logits is torch.float64"),
        ({"token_ids": torch.zeros(2)}, TypeError, "token_ids is torch.float32"),
        ({"token_ids": [0, 1]}, TypeError, "token_ids.*expected a torch.Tensor"),
        ({"token_ids": torch.zeros(2, 1).long()}, ValueError, r"token_ids has shape \[2, 1\]"),
        ({"temperature": 0}, ValueError, "temperature is 0; expected a positive number"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": None}, TypeError, "temperature.*expected a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"logits": torch.zeros(2, 4), "token_ids": torch.zeros(2).long()}
    with pytest.raises(error, match=message):
        token_logprobs(**arguments | changes)


def test_the_operator_passes_torchs_checks():
    logits = torch.randn(3, 5, requires_grad=True)
    opcheck(token_logprobs, logits, torch.tensor([0, 4, 2]), temperature=0.5)
