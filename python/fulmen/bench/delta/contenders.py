"""Random inputs, what the end of one sequence should give, and the calls to time."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

import fulmen
from fulmen.bench.bandwidth import read_plan
from fulmen.bench.cases import Case
from fulmen.bench.check import TOLERANCE, checked_error, require_finite
from fulmen.bench.delta.shapes import DeltaShape
from fulmen.bench.graphs import Compute
from fulmen.bench.inputs import DTYPES, clones, copies_for
from fulmen.bench.plans import Plan
from fulmen.bench.records import FULMEN, READ

# g averages -1/16, so the checked tokens keep exp(-16) of what came before the replayed ones.
CHECKED_TOKENS, REPLAYED_TOKENS = 128, 384


class Problem:
    """A call gives the output, or backwards dk, which depends on all the other work."""

    def __init__(self, shape: DeltaShape, device: str) -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=generator, device=device)
        tokens, dim, dtype = (shape.batch, shape.length), shape.head_dim, DTYPES[shape.dtype]
        q, k = (normal(*tokens, shape.kv_heads, dim, dtype=dtype) for _ in range(2))
        v, self.dout = (normal(*tokens, shape.heads, dim, dtype=dtype) for _ in range(2))
        g, beta = (normal(*tokens, shape.heads).sigmoid() for _ in range(2))
        self.inputs = [q, k, v, -g / 8, beta.to(dtype)]
        self.state = normal(shape.batch, shape.heads, dim, dim) if shape.memory_bound else None
        self._expected = self._last_tokens()[-CHECKED_TOKENS:]

    def verify(self, result: Tensor) -> float:
        require_finite("the result", result)
        last = result[-1, -CHECKED_TOKENS:]
        return checked_error("the result", last, self._expected, TOLERANCE[self.shape.dtype])

    def _last_tokens(self) -> Tensor:
        shape = self.shape
        q, keys, v, g, beta = (x[-1, -REPLAYED_TOKENS:].double() for x in self.inputs)
        keys.requires_grad_(shape.backward)
        q, k = (
            normalize(x, dim=-1).repeat_interleave(shape.heads // shape.kv_heads, 1)
            for x in (q, keys)
        )
        state = v.new_zeros(shape.heads, shape.head_dim, shape.head_dim)
        if self.state is not None:
            state += self.state[-1]
        outs = []
        for i in range(len(v)):
            state = state * g[i, :, None, None].exp()
            update = beta[i, :, None, None] * (v[i, :, None] - k[i, :, None] @ state)
            state = state + k[i, :, :, None] * update
            outs.append((q[i, :, None] @ state)[:, 0] * shape.head_dim**-0.5)
        if not shape.backward:
            return torch.stack(outs)
        return torch.autograd.grad(torch.stack(outs), keys, self.dout[-1, -len(v) :].double())[0]


def _fulmen(*inputs: Tensor) -> Tensor:
    return fulmen.gated_delta_rule(*inputs, normalize_qk=True)


def _fla(*inputs: Tensor) -> Any:
    module = importlib.import_module("fla.ops.gated_delta_rule")
    return module.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]


def _decode(inputs: Sequence[Tensor], state: Tensor) -> Tensor:
    q, k, v, g, beta = inputs
    return fulmen.gated_delta_rule(
        q, k, v, g, beta, normalize_qk=True, initial_state=state, return_state=True
    )[0]


def _backward(function: Callable[..., Tensor], problem: Problem) -> Compute:
    """Calls the node itself: autograd would move to the forward pass's stream, out of a graph."""
    node: Any = function(*[x.detach().requires_grad_() for x in problem.inputs]).grad_fn
    incoming = [problem.dout] if function is _fulmen else [problem.dout, None]

    @torch.no_grad()
    def compute() -> Tensor:
        gradients: list[Tensor] = [x for x in node.apply(*incoming) if x is not None]
        return gradients[1]

    return compute


def delta_plans(case: Case[DeltaShape]) -> dict[str, Plan]:
    shape = case.shape
    problem = Problem(shape, case.device)

    def bind(name: str, _layout: str) -> list[Compute]:
        if problem.state is not None:
            states = clones([problem.state], copies_for(shape.flops(), shape.state_bytes()))
            return [functools.partial(_decode, problem.inputs, state) for (state,) in states]
        function = _fulmen if name == FULMEN else _fla
        if shape.backward:
            return [_backward(function, problem)]
        return [functools.partial(function, *problem.inputs)]

    def plan_of(name: str) -> Plan:
        if name == READ:
            return read_plan(case.device)
        flops, moved = (0, 2 * shape.state_bytes()) if shape.memory_bound else (shape.flops(), 0)
        return Plan(["bshd"], functools.partial(bind, name), problem.verify, flops, moved)

    return {name: plan_of(name) for name in case.contenders}
