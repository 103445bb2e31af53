"""The GPU kernel that only reads, in Triton.

A program asks for its whole block at once, in 16-byte loads, and writes one sum. There are many
more programs than the GPU holds, so that loads stay in flight while others add up.
"""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[misc, untyped-decorator]
def _sum_block(
    values: tl.tensor, sums: tl.tensor, block: tl.constexpr, eviction: tl.constexpr
) -> None:
    program = tl.program_id(0)
    start = values + program.to(tl.int64) * block
    tl.store(sums + program, tl.sum(tl.load(start + tl.arange(0, block), eviction_policy=eviction)))


def sum_blocks(values: torch.Tensor, *, block: int, warps: int, eviction: str) -> torch.Tensor:
    """The sum of each `block` floats. `block` is a power of two that divides their number."""
    sums = values.new_empty(values.numel() // block)
    _sum_block[(sums.numel(),)](values, sums, block=block, eviction=eviction, num_warps=warps)
    return sums
