"""Fulmen's GEMMs, and torch's in each layout that may be its best."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import silu

import fulmen
from fulmen.bench.cases import Case
from fulmen.bench.gemm.problem import Problem
from fulmen.bench.gemm.shapes import GemmShape
from fulmen.bench.graphs import Compute
from fulmen.bench.inputs import clones, copies_for
from fulmen.bench.plans import Plan
from fulmen.bench.records import FULMEN

# From [M, K] and [K, N].
Multiply = Callable[[Tensor, Tensor], Tensor]


def gemm_plans(case: Case[GemmShape]) -> dict[str, Plan]:
    problem = Problem(case.shape, case.device)
    return {name: _plan(name, problem) for name in case.contenders}


def _plan(name: str, problem: Problem) -> Plan:
    shape = problem.shape if name == FULMEN else replace(problem.shape, weights="")
    copies = copies_for(shape.flops(), shape.input_bytes())

    def bind(layout: str) -> list[Compute]:
        if shape.weights:
            weights = (
                fulmen.quantize(problem.weight, shape.weights, shape.group_size)
                for _ in range(copies)
            )
            apply: Callable[..., Tensor] = _fulmen(problem) if shape.groups else fulmen.linear
            return [functools.partial(apply, problem.a.clone(), w) for w in weights]
        multiply = _fulmen(problem) if name == FULMEN else _torch(name, problem, layout)
        b = problem.weight.mT.contiguous() if layout.startswith("kn") else problem.weight.mT
        return [functools.partial(multiply, *pair) for pair in clones((problem.a, b), copies)]

    return Plan(
        [_weight_order(shape)] if name == FULMEN else _torch_layouts(shape, problem.a.device.type),
        bind,
        functools.partial(problem.verify, quantized=bool(shape.weights)),
        shape.flops(),
        shape.weight_bytes() if shape.memory_bound else 0,
    )


def _fulmen(problem: Problem) -> Multiply:
    if problem.shape.groups:
        return functools.partial(fulmen.grouped_gemm, group_ends=problem.ends)
    a_scale, b_scale = problem.scales or (None, None)
    return functools.partial(
        fulmen.gemm,
        activation="swiglu" if problem.shape.swiglu else None,
        a_scale=a_scale,
        b_scale=b_scale,
        out_dtype=problem.out_dtype,
        allow_tf32=problem.shape.dtype == "tf32",
    )


def _weight_order(shape: GemmShape) -> str:
    return "kn" if shape.layout in ("nn", "tn") else "nk"


def _torch_layouts(shape: GemmShape, device: str) -> Sequence[str]:
    """The weights' order in memory, and then any other way to write the GEMM."""
    if shape.layout:
        return ["nk", "nk, fast sums"] if shape.dtype == "fp8" else [_weight_order(shape)]
    if shape.dtype in ("fp8", "int8") and device != "cpu":
        return ["nk"]  # The only order in which tensor cores take 8-bit operands.
    if shape.swiglu:
        return ["nk", "kn", "nk in two", "kn in two"]
    if shape.m == 1 and not shape.groups and shape.dtype in ("bf16", "fp16", "fp32"):
        return ["nk", "kn", "nk by mv"]
    return ["nk", "kn"]


def _torch(name: str, problem: Problem, layout: str) -> Multiply:
    shape = problem.shape
    if shape.groups:
        return functools.partial(torch._grouped_mm, offs=problem.ends)
    if shape.dtype == "fp8":
        return functools.partial(
            torch._scaled_mm,
            scale_a=problem.scales[0],
            scale_b=problem.scales[1],
            out_dtype=problem.out_dtype,
            use_fast_accum=name == "fast-accum" or layout.endswith("fast sums"),
        )
    if shape.dtype == "int8":
        return torch._int_mm
    if shape.dtype == "tf32":
        return _mm_tf32
    if shape.swiglu:
        return _swiglu_in_two if layout.endswith("in two") else _swiglu
    return _mv if layout.endswith("by mv") else torch.mm


def _mm_tf32(a: Tensor, b: Tensor) -> Tensor:
    settings = torch.backends.cuda.matmul
    before, settings.allow_tf32 = settings.allow_tf32, True
    try:
        return torch.mm(a, b)
    finally:
        settings.allow_tf32 = before


def _mv(a: Tensor, b: Tensor) -> Tensor:
    return torch.mv(b.T, a[0])[None]


def _swiglu(a: Tensor, b: Tensor) -> Tensor:
    gate, value = torch.mm(a, b).chunk(2, dim=1)
    return silu(gate).mul_(value)


def _swiglu_in_two(a: Tensor, b: Tensor) -> Tensor:
    """Two GEMMs leave contiguous halves, on which the elementwise kernels are vectorised."""
    gate, value = b.chunk(2, dim=1)
    return silu(torch.mm(a, gate), inplace=True).mul_(torch.mm(a, value))
