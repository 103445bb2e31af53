"""Finds packed sequences and padding. `sequences` is [B, S]: each token's sequence number."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fulmen._block_mask import BlockMask
from fulmen._mask_mod import pack_bits

_BLOCK = 128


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
    zeros = follows & (positions == 0) & (before >= 0)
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


class Order(NamedTuple):
    """Indices into the flattened batch, with which the real tokens of each row are adjacent."""

    keys: Tensor
    cu_seqlens_k: Tensor
    queries: Tensor
    cu_seqlens_q: Tensor
    results: Tensor
    """Where each query's result lies."""


def real_tokens_first(visible: Tensor) -> Order:
    """For padding, [B, 1, 1, S].

    Padding after a row's last real token stays in the row, and sees all of it. Other padded queries
    would then see their future, so they go outside all sequences, where attention gives 0.
    """
    real = visible[:, 0, 0]
    answered = real | (real.cumsum(1) == real.sum(1, keepdim=True))
    keys, queries = (x.flatten().argsort(descending=True, stable=True) for x in (real, answered))
    at_k, at_q = (F.pad(x.sum(1).cumsum(0), (1, 0)).int() for x in (real, answered))
    return Order(keys, at_k, queries, at_q, queries.argsort())


def block_mask(sequences: Tensor, real: Tensor | None) -> BlockMask:
    """The real keys of each query's sequence, in linear memory and tensors of a fixed shape.

    The numbers must never fall. Then a block of tokens is pure, if it has one number, or mixed. A
    pure one meets at most two mixed ones, and a mixed one at most one later mixed one. So with the
    diagonal, five blocks of bits to a row are enough on average. Two pure blocks differ from the
    diagonal in nothing, whatever the padding, and use its bits.
    """
    batch, length = sequences.shape
    count = (length + _BLOCK - 1) // _BLOCK
    tokens = torch.arange(count * _BLOCK, device=sequences.device).clamp(max=length - 1)
    numbers = sequences[:, tokens].view(batch, count, _BLOCK)
    keys = torch.ones_like(numbers, dtype=torch.bool) if real is None else real[:, tokens]
    keys = keys.view_as(numbers)
    first, last = numbers[..., 0], numbers[..., -1]
    meet = (first[:, :, None] <= last[:, None]) & (last[:, :, None] >= first[:, None])
    pure = (first == last)[:, :, None] & (first == last)[:, None]
    states = (meet & keys.any(-1)[:, None]).char() + (meet & pure & keys.all(-1)[:, None]).char()

    diagonal = torch.eye(count, dtype=torch.bool, device=sequences.device)
    stored = (meet & ~pure) | diagonal
    so_far = stored.flatten().cumsum(0)
    own = so_far.view_as(stored) - 1
    slots = torch.where(stored, own, own.diagonal(dim1=1, dim2=2)[:, None])
    wanted = torch.arange(1, 5 * batch * count + 1, device=sequences.device)
    places = torch.searchsorted(so_far, wanted).clamp(max=batch * count * count - 1)
    rows, columns = places // count, places // (count * count) * count + places % count
    numbers, keys = numbers.flatten(0, 1), keys.flatten(0, 1)
    kept = (numbers[rows][:, :, None] == numbers[columns][:, None]) & keys[columns][:, None]
    size = (_BLOCK, _BLOCK)
    return BlockMask(states[:, None], size, slots=slots.int()[:, None], bits=pack_bits(kept))
