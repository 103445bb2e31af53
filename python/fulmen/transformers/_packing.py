"""Packed sequences. Each token, [B, S], has the number of its sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sequences_by_position(positions: Tensor, real: Tensor | None) -> Tensor:
    """Starts a sequence where the positions of the real tokens fall to 0.

    A repeated 0 is a sequence of one token only in a row that is plainly packed: models also give
    one position to several tokens.
    """
    tokens = torch.arange(positions.shape[1], device=positions.device).expand_as(positions)
    last_real = tokens if real is None else tokens.masked_fill(~real, -1).cummax(1).values
    previous = last_real.roll(1, 1).masked_fill(tokens == 0, -1)
    follows = previous >= 0 if real is None else (previous >= 0) & real
    before = positions.gather(1, previous.clamp(min=0))
    zeros = follows & (positions == 0)
    falls = zeros & (before > 0)
    counts_up = (~follows | zeros | (positions == before + 1)).all(1, keepdim=True)
    packed = counts_up & (positions > 0 if real is None else falls).any(1, keepdim=True)
    return torch.where(packed, zeros, falls).cumsum(1)


def sequences_by_offset(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    rows = torch.arange(batch * length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.bucketize(rows, cu_seqlens, right=True).view(batch, length)


def read_offsets(sequences: Tensor) -> Tensor | None:
    """cu_seqlens over the flattened batch, if the numbers never fall. Waits for the GPU."""
    steps = sequences.diff()
    if (steps < 0).any():
        return None
    starts = F.pad(steps != 0, (1, 0), value=True).flatten()
    return F.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()


def same_sequence(sequences: Tensor) -> Tensor:
    """Boolean [B, 1, S, S]."""
    return sequences[:, None, :, None] == sequences[:, None, None, :]
