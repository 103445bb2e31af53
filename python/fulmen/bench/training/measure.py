"""Checks Fulmen's results and gradients against its peer's, and times the two in turns."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fulmen.bench import timing
from fulmen.bench.cases import Method
from fulmen.bench.check import TOLERANCE, WrongResultError, checked_error

HEADING = f"{'':17}{'ms':>9}{'peer':>9}{'ratio':>8}{'saved MB':>12}{'peer':>9}{'share':>8}"

Figures = dict[str, dict[str, float]]


class Pair(NamedTuple):
    """Two forward passes that compute the same from `leaves`."""

    fulmen: Callable[[], Tensor]
    peer: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    dout: Tensor
    tolerance: float = TOLERANCE["bf16"]

    def step(self, forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, self.leaves, self.dout)


def check(pair: Pair) -> None:
    """Of a large tensor it compares evenly spaced slices."""
    both = zip(pair.step(pair.fulmen), pair.step(pair.peer), strict=True)
    for index, (ours, theirs) in enumerate(both):
        name, step = f"gradient {index}" if index else "the result", 1 + ours.numel() // 2**24
        some = [x.flatten()[::step] for x in (ours, theirs)]
        try:
            checked_error(name, some[0], some[1].double(), pair.tolerance)
        except WrongResultError as error:
            raise RuntimeError(f"against the peer, {error}") from None


def _saved_bytes(forward: Callable[[], Tensor]) -> int:
    """What stays allocated for the backward pass, beside the inputs and the result."""
    before = torch.cuda.memory_allocated()
    out = forward()
    return torch.cuda.memory_allocated() - before - out.nbytes


def compare(pair: Pair, rounds: int) -> Figures:
    check(pair)
    forwards = {"fulmen": pair.fulmen, "peer": pair.peer}
    entrants = [timing.Entrant(functools.partial(pair.step, x), 1) for x in forwards.values()]
    timing.take_turns(entrants, timing.cuda_clock, Method(rounds))
    for entrant in entrants:
        if entrant.failure:
            raise entrant.failure
    return {
        name: {"seconds": entrant.seconds, "saved_bytes": _saved_bytes(forward)}
        for (name, forward), entrant in zip(forwards.items(), entrants, strict=True)
    }


def line(name: str, figures: Figures) -> str:
    ms, peers_ms = (1e3 * each["seconds"] for each in figures.values())
    saved, peers_saved = (each["saved_bytes"] / 1e6 for each in figures.values())
    times = f"{ms:9.2f}{peers_ms:9.2f}{peers_ms / ms:7.2f}x"
    return f"{name:17}{times}{saved:12.0f}{peers_saved:9.0f}{saved / peers_saved:8.0%}"
