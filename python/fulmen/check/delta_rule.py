"""Trials of the gated delta rule. Plain PyTorch runs its recurrence, token by token."""

import torch
from torch import Tensor

import fulmen
from fulmen.check.rule import Trial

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

    def run(to: torch.dtype, *, plain: bool = True) -> list[Tensor]:
        q, k, v, g, beta = leaves = [x.detach().to(to).requires_grad_() for x in inputs]
        out = _recurrence(q, k, v, g, beta) if plain else fulmen.gated_delta_rule(q, k, v, g, beta)
        return [out, *torch.autograd.grad(out, leaves, dout.to(to))]

    return Trial(run(dtype, plain=False), run, dtype)
