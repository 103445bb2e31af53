"""Measures one case: sets each contender up, checks its result, then times them in turns."""

import functools
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fulmen.bench import timing
from fulmen.bench.attention.contenders import CONTENDERS, Contender
from fulmen.bench.attention.inputs import Inputs, copies_needed, make_inputs
from fulmen.bench.attention.reference import Reference
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.attention.variation import variation_of
from fulmen.bench.cases import Case, Method
from fulmen.bench.entries import Entry, fastest, set_up, time_entries
from fulmen.bench.records import DENSE, FULMEN, HOST_SUITE, PLAIN, Result, Row

# A peer that compiles is not compiled again for shapes like one where it failed, or was under
# this share of the best peer.
WORTH_COMPILING = 0.85
LAYOUT_ROUNDS = 2


class _Problem(NamedTuple):
    shape: Shape
    inputs: list[Inputs]
    reference: Reference


class AttentionBenchmark:
    """Measures cases one after another.

    Unless it is thorough, it carries two findings from a shape to its family: each peer's better
    layout, and which peers are too slow to be worth compiling.
    """

    def __init__(self, method: Method) -> None:
        self._method = method
        self._layouts: dict[tuple[str, Hashable], str] = {}
        self._outrun: dict[tuple[str, Hashable], str] = {}

    def measure(self, case: Case[Shape]) -> dict[str, Result]:
        if self._method.thorough:
            self._layouts.clear()
            self._outrun.clear()
        # Backward passes run on this thread, which saves a hand-over in every call.
        with torch.autograd.set_multithreading_enabled(False):
            return self._measure(case)

    def _measure(self, case: Case[Shape]) -> dict[str, Result]:
        clock = timing.clock_for(case.device, host_only=case.suite == HOST_SUITE)
        problem = _make_problem(case, case.shape, self._method)
        entries = {}
        for name in case.contenders:
            shape = _shape_for(name, case.shape)
            own = problem if shape is case.shape else _make_problem(case, shape, self._method)
            start = time.perf_counter()
            entries[name] = self._enter(name, case, own, clock)
            entries[name].result.setup_seconds = time.perf_counter() - start

        time_entries(list(entries.values()), clock, self._method)
        results = {name: entry.result for name, entry in entries.items()}
        row = Row(case.suite, case.device, case.backward, case.shape, results)
        for name, result in results.items():
            share = row.share(name, row.best_peer())
            if CONTENDERS[name].compiles and (share or 0.0) < WORTH_COMPILING:
                outcome = result.status if share is None else f"{share:.0%} of the best peer"
                self._outrun.setdefault((name, _family(case)), f"{outcome} at {case.shape}")
        return results

    def _enter(self, name: str, case: Case[Shape], problem: _Problem, clock: timing.Clock) -> Entry:
        """Sets a contender up in its fastest layout."""
        key = (name, _family(case))
        if key in self._outrun:
            return Entry(Result("skipped", self._outrun[key]))
        layouts = [self._layouts[key]] if key in self._layouts else CONTENDERS[name].layouts
        if self._method.quick:
            layouts = layouts[:1]
        entries = [_set_up(name, layout, case, problem, self._method) for layout in layouts]
        best = fastest(entries, clock, Method(LAYOUT_ROUNDS))
        if len(entries) > 1 and best.entrant:
            self._layouts[key] = best.result.layout
        return best


def fulmen_call(case: Case[Shape]) -> timing.Call:
    """The call that would be timed, once its result has been checked."""
    contender, problem = CONTENDERS[FULMEN], _make_problem(case, case.shape, Method())
    return _checked_call(contender, contender.layouts[0], case.device, problem)[0]


def _shape_for(name: str, shape: Shape) -> Shape:
    if name == PLAIN:
        return replace(shape, variant="")
    return shape.dense_equivalent() if name == DENSE else shape


def _family(case: Case[Shape]) -> Hashable:
    """Shapes that differ only in size, and are all tiny, all short or all long."""
    shape = case.shape
    kernel = (
        case.backward,
        shape.dtype,
        shape.head_dim,
        shape.causal,
        shape.grouped,
        shape.variant,
        bool(shape.window),
    )
    return (case.suite, *kernel, shape.length > 2048, shape.query_length < 128)


def _make_problem(case: Case[Shape], shape: Shape, method: Method) -> _Problem:
    copies = 1 if case.suite == HOST_SUITE else copies_needed(shape, case.device)
    copies = min(copies, timing.most_calls(method))
    inputs = make_inputs(shape, case.device, backward=case.backward, copies=copies)
    return _Problem(shape, inputs, Reference(shape, inputs[0]))


def _set_up(name: str, layout: str, case: Case[Shape], problem: _Problem, method: Method) -> Entry:
    result = Result(flops=problem.shape.flops(case.backward), layout=layout)

    def prepare() -> tuple[timing.Call, int]:
        call, result.error = _checked_call(CONTENDERS[name], layout, case.device, problem)
        if case.device != "cpu" and not method.quick:
            result.peak_bytes = timing.peak_gpu_bytes(call)
        return call, 1

    return set_up(name, result, prepare)


def _checked_call(
    contender: Contender, layout: str, device: str, problem: _Problem
) -> tuple[timing.Call, float]:
    """Returns the call to time, which rotates through the inputs, and its measured error."""
    attend = contender.bind(problem.shape, device)
    reference = problem.reference
    bias = variation_of(problem.shape, device).bias
    calls: list[timing.Call] = []
    results: list[torch.Tensor] = []
    for inputs in problem.inputs:
        q, k, v = (contender.arrange(x, layout).detach() for x in inputs[:3])
        if contender.takes_fp8 and problem.shape.variant == "fp8":
            q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
        if inputs.dout is None or reference.dout is None:
            calls.append(functools.partial(attend, q, k, v))
            results = results or [attend(q, k, v)]
            continue
        leaves = [q.requires_grad_(), k.requires_grad_(), v.requires_grad_()]
        out = attend(*leaves)
        if bias is not None and bias.requires_grad:
            leaves.append(bias)
        dout = _laid_out_like(out, contender.swap_axes(inputs.dout))
        calls.append(functools.partial(_backward, out, leaves, dout))
        if not results:
            sampled_dout = _laid_out_like(out, contender.swap_axes(reference.dout))
            results = [out, *_backward(out, leaves, sampled_dout)[:3]]
    error = reference.verify([contender.swap_axes(x) for x in results])
    return timing.rotating(calls), error


def _laid_out_like(out: torch.Tensor, dout: torch.Tensor) -> torch.Tensor:
    """Some backward passes would copy a dout whose strides aren't their output's."""
    return dout if dout.stride() == out.stride() else torch.empty_like(out).copy_(dout)


def _backward(
    out: torch.Tensor, leaves: Sequence[torch.Tensor], dout: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Every kernel of the backward pass and nothing else: no forward pass, no adding to .grad."""
    return torch.autograd.grad(out, leaves, dout, retain_graph=True)
