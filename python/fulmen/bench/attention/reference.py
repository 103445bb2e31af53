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
from fulmen.bench.attention.variation import in_sight, variation_of
from fulmen.bench.check import (
    TOLERANCE,
    WrongResultError,
    checked_error,
    require_finite,
    spaced_rows,
)

FP8_TOLERANCE = 4e-2
# Over fewer keys a gradient can cancel to almost nothing, so errors are measured against at least
# the size that it usually has.
FEW_KEYS = 16
USUAL_SIZE = 0.25
# Each contender drops other probabilities, so only the size of the difference can be checked, and
# only if at least this many of them carry the result.
LEAST_CARRIERS = 30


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
        self._carriers = math.inf
        # The dout under which the gradients given to `verify` must have been taken.
        self.dout = None if inputs.dout is None else torch.zeros_like(inputs.dout)
        samples = {((shape.batch - 1) * i // 2, (shape.kv_heads - 1) * i // 2) for i in range(3)}
        for sequence, kv_head in samples:
            self._add_sample(sequence, kv_head)

    def _add_sample(self, sequence: int, kv_head: int) -> None:
        shape, inputs = self._shape, self._inputs
        start, length = offsets(shape)[sequence], shape.lengths[sequence]
        first_query = sequence * shape.queries if shape.queries else start
        group = shape.heads // shape.kv_heads
        rows = torch.tensor(spaced_rows(shape.queries or length), device=inputs.q.device)
        queries = (first_query + rows, slice(kv_head * group, (kv_head + 1) * group))
        keys = (slice(start, start + length), slice(kv_head, kv_head + 1))

        q = _flat(inputs.q)[queries].double().requires_grad_()  # [rows, group, D]
        k = _flat(inputs.k)[keys].double().requires_grad_()  # [length, 1, D]
        v = _flat(inputs.v)[keys].double().requires_grad_()
        scores = q @ k[:, 0].T / math.sqrt(shape.head_dim)  # [rows, group, length]
        scores = self._variation.change(scores, sequence, rows, queries[1], shape.q_offset)
        seen = in_sight(shape)(rows[:, None, None], torch.arange(length, device=q.device))
        probabilities = scores.masked_fill(~seen, -math.inf).softmax(-1)
        out = probabilities @ v[:, 0]
        if self._variation.dropout:
            squares = probabilities.detach().square()
            self._carriers = min(self._carriers, float(squares.sum() ** 2 / squares.square().sum()))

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
        shape, noise = self._shape, self._variation.noise
        tolerance = FP8_TOLERANCE if shape.variant == "fp8" else TOLERANCE[shape.dtype]
        steady = self._carriers >= LEAST_CARRIERS
        # Dropout's squared error has a standard deviation of about 0.5 / sqrt(carriers).
        tolerance += math.sqrt(noise**2 + 3 / math.sqrt(self._carriers)) if steady else math.inf
        few = min(*set(shape.lengths), shape.window or FEW_KEYS) < FEW_KEYS
        worst = 0.0
        for (name, samples), result in zip(self._expected.items(), results, strict=True):
            flat = _flat(result.detach())
            require_finite(name, flat)
            for where, values in samples:
                error = checked_error(name, flat[where], values, tolerance, floor=few * USUAL_SIZE)
                worst = max(worst, error)
        if steady and worst < noise / 3:
            raise WrongResultError("dropout changed too little")
        return worst
