"""A mask summarised block by block, so that attention can skip what it hides without reading it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fulmen._torch.options import Scalars, Tensors, optional, refuse, require_tensors

_FULL = 2


class BlockMask(NamedTuple):
    """For `attention`'s `mask`. Built once for all layers, by `from_dense` or `from_blocks`."""

    states: Tensor
    """int8 [..., blocks of queries, blocks of keys]: 0 hidden, 1 partly kept, 2 wholly kept."""
    block_size: tuple[int, int]
    """The queries and the keys in a block."""
    dense: Tensor | None = None
    """The boolean mask, which is read only in the blocks that are partly kept."""

    @staticmethod
    def from_dense(mask: Tensor, block_size: int | Sequence[int] = 128) -> "BlockMask":
        """Summarises a boolean mask, [..., Sq, Sk], and keeps a copy of it that is not expanded.

        `block_size` is one size, or (queries, keys). It changes only the speed.
        """
        operation = "BlockMask.from_dense"
        _check_mask(operation, "mask", mask)
        size = _block_size(operation, block_size)
        stored = mask[tuple(slice(1) if step == 0 else slice(None) for step in mask.stride())]
        stored = stored.clone(memory_format=torch.contiguous_format)
        states = _any_in_blocks(stored, size).char() + (~_any_in_blocks(~stored, size)).char()
        return BlockMask(states, size, stored.expand(mask.shape))

    @staticmethod
    def from_blocks(blocks: Tensor, block_size: int | Sequence[int] = 128) -> "BlockMask":
        """Keeps whole blocks, with no tensor of Sq x Sk.

        `blocks` is boolean, [..., ceil(Sq / queries), ceil(Sk / keys)], and True attends.
        `block_size` is one size, or (queries, keys).
        """
        operation = "BlockMask.from_blocks"
        _check_mask(operation, "blocks", blocks)
        return BlockMask(blocks.char() * _FULL, _block_size(operation, block_size))

    def to(self, device: torch.device | str) -> "BlockMask":
        """The same mask on another device."""
        dense = None if self.dense is None else self.dense.to(device=device)
        return BlockMask(self.states.to(device=device), self.block_size, dense)


def _any_in_blocks(mask: Tensor, size: tuple[int, int]) -> Tensor:
    for axis in (-2, -1):
        length, step = mask.shape[axis], size[axis]
        whole = length // step
        parts = [mask.narrow(axis, 0, whole * step).unflatten(axis, (whole, step)).any(axis)]
        if length % step:
            parts.append(mask.narrow(axis, whole * step, length % step).any(axis, keepdim=True))
        mask = torch.cat(parts, axis)
    return mask


def _check_mask(operation: str, name: str, mask: Tensor) -> None:
    require_tensors(operation, **{name: mask})
    if mask.dtype != torch.bool:
        dtype = str(mask.dtype).removeprefix("torch.")
        raise TypeError(f"{operation}: {name} has dtype {dtype}; expected bool")
    if not 2 <= mask.dim() <= 4:
        raise ValueError(
            f"{operation}: {name} has shape {list(mask.shape)}; expected 2 to 4 dimensions, "
            "the last two for queries and keys"
        )


def _block_size(operation: str, size: object) -> tuple[int, int]:
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2 or not isinstance(pair[0], int) or not isinstance(pair[1], int):
        refuse(operation, "block_size", "an int, or a pair (queries, keys)", size)
    if not (0 < pair[0] <= 2**29 and 0 < pair[1] <= 2**29):
        raise ValueError(f"{operation}: block_size is {size}; expected sizes from 1 to {2**29}")
    return pair[0], pair[1]


MASK_PARTS = {
    "mask": optional(axes="bhq."),
    "block_states": optional(axes="bh.."),
    "block_queries": optional("SymInt"),
    "block_keys": optional("SymInt"),
}


def split_mask(operation: str, mask: object, tensors: Tensors, scalars: Scalars) -> None:
    """Adds a block mask to a call."""
    if not isinstance(mask, BlockMask):
        refuse(operation, "mask", "a bool tensor, a fulmen.BlockMask or None", mask)
    tensors["block_states"] = mask.states
    scalars["block_queries"], scalars["block_keys"] = mask.block_size
    if mask.dense is not None:
        tensors["mask"] = mask.dense
