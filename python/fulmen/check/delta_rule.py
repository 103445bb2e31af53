"""Trials of the gated delta rule. Plain PyTorch runs its recurrence, token by token."""

import torch
from torch import Tensor

import fulmen
from fulmen.check.rule import Trial, results_of

HEADS, DIM = 4, 64


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    state = v.new_zeros(len(v), HEADS, DIM, DIM)
    outs = []
    for t in range(v.shape[1]):
        key = k[:, t, :, :, None]
        state = state * g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2))
        state = state + key * update[:, :, None]
        outs.append((state * q[:, t, :, :, None]).sum(-2) * DIM**-0.5)
    return torch.stack(outs, 1)


def with_gradients(dtype: torch.dtype, *, tokens: int) -> Trial:
    q, k, v, dout = torch.randn(4, 2, tokens, HEADS, DIM)
    decay, beta = torch.rand(2, 2, tokens, HEADS)
    inputs = [
        x.to(dtype) for x in (q, torch.nn.functional.normalize(k, dim=-1), v, -decay / 20, beta)
    ]
    dout = dout.to(dtype)
    return Trial(
        results_of(fulmen.gated_delta_rule, inputs, dout),
        lambda wide: results_of(_recurrence, [x.to(wide) for x in inputs], dout),
        dtype,
    )
