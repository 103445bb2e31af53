"""A cheap test that a contender computes attention: sampled rows and heads against float64.

The backward pass is given a dout that is zero outside the sampled rows. The gradients of all the
keys and values of a sampled head then depend on those rows alone, so they are as cheap to check.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fulmen.bench.attention.inputs import Inputs, offsets
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.attention.variation import variation_of
from fulmen.bench.check import (
    TOLERANCE,
    WrongResultError,
    checked_error,
    require_finite,
    spaced_rows,
)

FP8_TOLERANCE = 4e-2


class _Expected(NamedTuple):
    # Into the result seen as [T, H, D].
    where: tuple[torch.Tensor | slice, slice]
    values: torch.Tensor


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -3)


class Reference:
    """What the first, middle and last sequence should give, each at one key/value head."""

    def __init__(self, shape: Shape, inputs: Inputs) -> None:
        self._shape = shape
        self._inputs = inputs
        self._variation = variation_of(shape, inputs.q.device.type)
        self._expected: dict[str, list[_Expected]] = {}
        # The dout under which the gradients given to `verify` must have been taken.
        self.dout = None if inputs.dout is None else torch.zeros_like(inputs.dout)
        samples = {((shape.batch - 1) * i // 2, (shape.kv_heads - 1) * i // 2) for i in range(3)}
        for sequence, kv_head in samples:
            self._add_sample(sequence, kv_head)

    def _add_sample(self, sequence: int, kv_head: int) -> None:
        shape, inputs = self._shape, self._inputs
        start, length = offsets(shape)[sequence], shape.lengths[sequence]
        group = shape.heads // shape.kv_heads
        positions = torch.tensor(spaced_rows(length), device=inputs.q.device)
        queries = (start + positions, slice(kv_head * group, (kv_head + 1) * group))
        keys = (slice(start, start + length), slice(kv_head, kv_head + 1))

        q = _flat(inputs.q)[queries].double().requires_grad_()  # [rows, group, D]
        k = _flat(inputs.k)[keys].double().requires_grad_()  # [length, 1, D]
        v = _flat(inputs.v)[keys].double().requires_grad_()
        scores = q @ k[:, 0].T / math.sqrt(shape.head_dim)  # [rows, group, length]
        scores = self._variation.change(scores, positions, queries[1])
        if shape.causal:
            hidden = torch.arange(length, device=q.device) > positions[:, None, None]
            scores = scores.masked_fill(hidden, -math.inf)
        out = scores.softmax(-1) @ v[:, 0]

        expected = {"out": _Expected(queries, out.detach())}
        if inputs.dout is not None and self.dout is not None:
            dout = _flat(inputs.dout)[queries]
            _flat(self.dout)[queries] = dout
            dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout.double())
            expected.update(dq=_Expected(queries, dq), dk=_Expected(keys, dk))
            expected.update(dv=_Expected(keys, dv))
        for name, sample in expected.items():
            self._expected.setdefault(name, []).append(sample)

    def verify(self, results: Sequence[torch.Tensor]) -> float:
        """Returns the largest relative error of (out,) or (out, dq, dk, dv), or raises."""
        tolerance = FP8_TOLERANCE if self._shape.variant == "fp8" else TOLERANCE[self._shape.dtype]
        # Each contender drops other weights, so only the size of the difference can be checked.
        noise = self._variation.noise
        tolerance += 1.5 * noise
        worst = 0.0
        for (name, samples), result in zip(self._expected.items(), results, strict=True):
            flat = _flat(result.detach())
            require_finite(name, flat)
            for where, values in samples:
                worst = max(worst, checked_error(name, flat[where], values, tolerance))
        if worst < noise / 2:
            raise WrongResultError("dropout changed too little")
        return worst
