"""Dtypes by name, and the copies of its inputs that a call rotates through."""

from collections.abc import Sequence

import torch

from fulmen.bench import timing

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# An H100 needs about 300 FLOPs for each byte moved to stay busy. This counts input bytes alone and
# leaves a margin, because a needless rotation costs only memory.
MEMORY_BOUND_FLOPS_PER_BYTE = 500


def copies_for(flops: float, input_bytes: int) -> int:
    """How many copies of its inputs a call rotates through."""
    memory_bound = flops < MEMORY_BOUND_FLOPS_PER_BYTE * input_bytes
    return timing.rotation_count(input_bytes) if memory_bound else 1


def clones(tensors: Sequence[torch.Tensor], copies: int) -> list[Sequence[torch.Tensor]]:
    """The same values and strides at that many places in memory."""
    return [tensors, *([x.clone() for x in tensors] for _ in range(copies - 1))]
