"""Runs one case of a benchmark: to time it, or once for a profiler."""

from typing import Any

import torch

from fulmen.bench import plans, runner
from fulmen.bench.attention import measure as attention
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.bandwidth import read_plan
from fulmen.bench.cases import Case, Method
from fulmen.bench.decode.shapes import DecodeShape
from fulmen.bench.gemm.shapes import ITEM_BYTES, GemmShape
from fulmen.bench.records import FULMEN, READ, Result
from fulmen.profile.roofline import Roofline

METHOD = Method()
# A GEMM of this size runs at the device's best speed.
PEAK_SIDE = {"cuda": 8192, "cpu": 1024}


def launch_in_range(case: Case[Any], nvtx_range: str) -> None:
    """Checks the result first, which also loads the kernels."""
    # An NVTX range belongs to its thread.
    with torch.autograd.set_multithreading_enabled(False):
        if isinstance(case.shape, Shape):
            call = attention.fulmen_call(case)
        else:
            plan = runner.plans_of(case)[FULMEN]
            call = compute = plan.bind(plan.layouts[0])[0]
            plan.verify(compute())
        with torch.cuda.nvtx.range(nvtx_range):
            call()
        torch.cuda.synchronize()


def _timed(case: Case[Any]) -> Result:
    return _sound(runner.results_of(case, METHOD)[FULMEN], str(case.shape))


def _sound(result: Result, what: str) -> Result:
    if result.status != "ok":
        raise RuntimeError(f"{what}: {result.status}: {result.note}")
    return result


def _work(case: Case[Any]) -> tuple[float, int]:
    """The arithmetic, and the bytes if each tensor passed through memory once."""
    shape = case.shape
    item = ITEM_BYTES[shape.dtype]
    if isinstance(shape, GemmShape):
        result_item = {"fp8": 2, "int8": 4}.get(shape.dtype, item)
        columns = shape.n // 2 if shape.swiglu else shape.n
        return shape.flops(), shape.input_bytes() + shape.m * columns * result_item
    if isinstance(shape, DecodeShape):
        q_and_out = shape.batch * shape.queries * shape.heads * (shape.head_dim + shape.value_dim)
        return shape.flops(), shape.cache_bytes() + q_and_out * item
    row = shape.heads * shape.head_dim * item
    inputs = shape.input_bytes() // (item if shape.variant == "fp8" else 1)
    once = inputs + shape.query_count() * row
    return shape.flops(case.backward), 2 * once if case.backward else once


def roofline(case: Case[Any]) -> Roofline:
    """Both limits are measured: by a large GEMM in the call's dtype, and by reading."""
    seconds = _timed(case).seconds
    side = PEAK_SIDE[case.device]
    dtype = "fp8" if getattr(case.shape, "variant", "") == "fp8" else case.shape.dtype
    product = _timed(
        Case("peak", GemmShape(side, side, side, dtype), False, case.device, (FULMEN,))
    )
    reading = plans.measure({READ: read_plan(case.device)}, case.device, METHOD)[READ]
    return Roofline(*_work(case), seconds, product.rate, _sound(reading, "reading").rate)
