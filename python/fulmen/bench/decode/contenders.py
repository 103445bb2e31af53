"""Fulmen on a paged cache, and what it is compared with."""

import functools
from collections.abc import Callable, Sequence

import torch

import fulmen
from fulmen.bench.attention.contenders import CONTENDERS
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.bandwidth import read_plan
from fulmen.bench.cases import Case
from fulmen.bench.decode.problem import Problem
from fulmen.bench.decode.shapes import DecodeShape
from fulmen.bench.graphs import Compute
from fulmen.bench.inputs import clones, copies_for
from fulmen.bench.plans import Plan
from fulmen.bench.records import DEFAULT, DENSE, FULMEN, READ

# With one query, the heads of a group can pose as the rows of a single head, which then reads
# its keys once. FlashAttention-2 does this by itself; the memory-efficient kernel has no other way.
_FOLDED = ("bhsd folded", "bshd folded")
_LAYOUTS = {
    DENSE: ("bshd",),
    "cudnn": ("bhsd", "bshd"),
    "flash": ("bhsd", "bshd"),
    "efficient": _FOLDED,
    "sdpa": ("bhsd", "bshd", *_FOLDED),
}


def decode_plans(case: Case[DecodeShape]) -> dict[str, Plan]:
    shape = case.shape
    problem = Problem(shape, case.device)
    copies = copies_for(shape.flops(), shape.cache_bytes())
    pools = clones(problem.pools, copies)

    def plan(layouts: Sequence[str], bind: Callable[[str], Sequence[Compute]]) -> Plan:
        if shape.memory_bound:
            return Plan(layouts, bind, problem.verify, bytes_read=shape.cache_bytes())
        return Plan(layouts, bind, problem.verify, flops=shape.flops())

    def plan_of(name: str) -> Plan:
        if name == READ:
            return read_plan(case.device)
        if name in (FULMEN, DEFAULT):
            invariant = shape.batch_invariant and name == FULMEN
            return plan(["paged"], lambda _: [_paged(problem, pair, invariant) for pair in pools])
        return plan(_LAYOUTS[name], functools.partial(_unpaged, name, problem, copies))

    return {name: plan_of(name) for name in case.contenders}


def _paged(problem: Problem, pools: Sequence[torch.Tensor], batch_invariant: bool) -> Compute:
    return functools.partial(
        fulmen.paged_attention,
        problem.q,
        *problem.keys_and_values(pools),
        problem.page_table,
        problem.lengths,
        k_scale=problem.scales[0],
        v_scale=problem.scales[1],
        batch_invariant=batch_invariant,
    )


def _unpaged(name: str, problem: Problem, copies: int, layout: str) -> list[Compute]:
    """torch's kernels align a causal mask to the first key, so they serve only single queries."""
    shape, contender = problem.shape, CONTENDERS[name]
    order, _, folded = layout.partition(" ")
    if folded:
        q = problem.q.view(shape.batch, shape.kv_heads, -1, shape.head_dim)
    else:
        q = contender.arrange(problem.q, order)
    heads = shape.kv_heads if folded else shape.heads
    dense = Shape(shape.lengths, heads, shape.kv_heads, shape.head_dim, name == DENSE, shape.dtype)
    attend = contender.bind(dense, q.device.type)
    cache = [contender.arrange(x, order) for x in problem.unpaged()]
    return [functools.partial(attend, q, k, v) for k, v in clones(cache, copies)]
