"""Inputs and formulas for grouped GEMMs and mixtures of experts."""

import itertools
import math

import torch

from fulmen import QuantizedWeight

GROUPS = {
    "one": [5],
    "uneven": [1, 0, 0, 131, 8, 0, 17],
    "empty": [0, 0],
    "many": [i % 3 for i in range(100)],
}
GPT_OSS = {"gate_slope": 1.702, "up_offset": 1.0, "swiglu_limit": 0.7}


def ends_of(target, sizes):
    return target.ints(list(itertools.accumulate(sizes)))


def integers(target, dtype, *shape):
    return torch.randint(-2, 3, shape, device=target.device).to(dtype)


def numbers_of(weight, dtype):
    return weight.dequantize(dtype) if isinstance(weight, QuantizedWeight) else weight.to(dtype)


def grouped(a, b, sizes, bias=None):
    parts = [rows @ b[e] for e, rows in enumerate(a[: sum(sizes)].split(sizes))]
    parts = [part if bias is None else part + bias[e] for e, part in enumerate(parts)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(sizes), b.shape[2])])


def layer(x, logits, up, down, *, top_k, renormalize=True, up_bias=None, down_bias=None, **gate):
    order = logits.sort(stable=True, descending=True).indices[:, :top_k]
    weights = logits.double().softmax(1).gather(1, order)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    inner = torch.einsum("tc,eic->tei", x, up) + (0 if up_bias is None else up_bias)
    g, u = inner.chunk(2, -1)
    limit = gate.get("swiglu_limit", math.inf)
    g, u = g.clamp(max=limit), u.clamp(-limit, limit) + gate.get("up_offset", 0)
    inner = g * (gate.get("gate_slope", 1) * g).sigmoid() * u
    results = torch.einsum("tei,eci->tec", inner, down) + (0 if down_bias is None else down_bias)
    chosen = results.gather(1, order[..., None].expand(-1, -1, x.shape[1]))
    return (chosen * weights[..., None].to(x.dtype)).sum(1)
