"""The peer of memory-bound calls: the fastest of a few kernels that only read memory."""

import functools

import torch

from fulmen.bench.check import TOLERANCE, checked_error
from fulmen.bench.graphs import Compute
from fulmen.bench.plans import Plan

# Far more than any cache holds, and enough that the start and end of a kernel cost nothing.
READ_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}
# The floats behind each sum that is checked. Every kernel's block divides it.
_SPAN = 2**16
# Floats in a block, warps, and what becomes of a line in the cache.
_KERNELS = {
    "16 KiB blocks": (4096, 4, ""),
    "32 KiB blocks, evicted first": (8192, 8, "evict_first"),
    "128 KiB blocks": (32768, 16, ""),
}
_TORCH = "torch.sum"


@functools.cache
def read_plan(device: str) -> Plan:
    """One for the whole run, so that the kernels are compared only once."""
    generator = torch.Generator(device).manual_seed(0)
    values = torch.randn(READ_BYTES[device] // 4, generator=generator, device=device)
    spans = values.view(-1, _SPAN)
    expected = spans.sum(1).double()

    def bind(layout: str) -> list[Compute]:
        if layout == _TORCH:
            return [functools.partial(spans.sum, 1)]
        from fulmen.bench.read_kernel import sum_blocks

        block, warps, eviction = _KERNELS[layout]
        return [functools.partial(sum_blocks, values, block=block, warps=warps, eviction=eviction)]

    def verify(sums: torch.Tensor) -> float:
        return checked_error("sums", sums.view(len(spans), -1).sum(1), expected, TOLERANCE["fp32"])

    layouts = [_TORCH] if device == "cpu" else [*_KERNELS, _TORCH]
    return Plan(layouts, bind, verify, bytes_read=values.nbytes)
