"""A mask summarised block by block, so that attention can skip what it hides without reading it.

`torch.save` writes this module's name into users' files, so `BlockMask` must stay here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from fulmen import _mask_mod as flex
from fulmen._arguments import is_integer, refuse, require_tensors
from fulmen._mask_mod import FULL, FlexMask, MaskMod


class BlockMask(NamedTuple):
    """For `attention`'s `mask`. One of the `from_` functions builds it, once for all layers.

    Example:
        >>> document = torch.arange(1024) // 300
        >>> same = lambda b, h, i, j: document[i] == document[j]
        >>> mask = fulmen.BlockMask.from_mask_mod(same, None, None, 1024, 1024)
        >>> mask.states[0, 0, 2].tolist()
        [1, 1, 1, 1, 1, 0, 0, 0]
    """

    states: Tensor
    """int8 [..., blocks of queries, blocks of keys]: 0 hidden, 1 partly kept, 2 wholly kept."""
    block_size: tuple[int, int]
    """The queries and the keys in a block."""
    dense: Tensor | None = None
    """The boolean mask, which is read only in the blocks that are partly kept."""
    slots: Tensor | None = None
    """int32, of the shape of `states`: each partly kept block's index in `bits`."""
    bits: Tensor | None = None
    """In the place of `dense`: int32 [blocks, queries, ceil(keys / 32)], low bits first."""
    lengths: tuple[int, int] | None = None
    """The only (Sq, Sk) that it fits."""

    @staticmethod
    def from_mask_mod(
        mask_mod: MaskMod,
        B: int | None,
        H: int | None,
        Sq: int,
        Sk: int,
        device: torch.device | str | None = None,
        block_size: int | Sequence[int] = 128,
    ) -> "BlockMask":
        """Evaluates a FlexAttention mask function. Only partly kept blocks are stored, as bits.

        `mask_mod(b, h, query, key)` takes scalar tensors, and True attends. B or H may be None for
        a mask that is the same along that axis. `device` is torch's default unless given.
        `block_size` is one size, or (queries, keys).
        """
        operation = "BlockMask.from_mask_mod"
        if not callable(mask_mod):
            refuse(operation, "mask_mod", "a function of (b, h, query, key)", mask_mod)
        batch, heads = (1 if n is None else n for n in (B, H))
        for name, n in {"B": batch, "H": heads, "Sq": Sq, "Sk": Sk}.items():
            if not is_integer(n):
                refuse(operation, name, "an int", n)
            if n < 1:
                raise ValueError(f"{operation}: {name} is {n}; expected at least 1")
        size, lengths = _block_size(operation, block_size), (Sq, Sk)
        device = torch.empty(0).device if device is None else device
        planes = flex.varying(mask_mod, batch, heads, device)
        states = flex.states_of(mask_mod, planes, lengths, size, device)
        return BlockMask(
            states, size, None, *flex.bits_of(mask_mod, states, lengths, size), lengths
        )

    @staticmethod
    def from_flex(mask: FlexMask, B: int | None = None, H: int | None = None) -> "BlockMask":
        """Converts FlexAttention's BlockMask, as its mask_mod is now.

        Give B or H if the mask_mod tells apart sequences or heads that share their lists of blocks.
        """
        if not hasattr(mask, "kv_indices"):
            refuse("BlockMask.from_flex", "mask", "FlexAttention's BlockMask", mask)
        states, size = flex.listed_states(mask), (mask.BLOCK_SIZE[0], mask.BLOCK_SIZE[1])
        lengths = (mask.seq_lengths[0], mask.seq_lengths[1])
        # Only an axis that the lists broadcast can need more planes. C++ checks the others' sizes.
        batch = B if B and states.shape[0] == 1 else 1
        heads = H if H and states.shape[1] == 1 else 1
        batch, heads = flex.varying(mask.mask_mod, batch, heads, states.device)
        states = states.repeat(batch, heads, 1, 1)
        parts = flex.bits_of(mask.mask_mod, states, lengths, size)
        return BlockMask(states, size, None, *parts, lengths)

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
        return BlockMask(blocks.char() * FULL, _block_size(operation, block_size))

    def to(self, device: torch.device | str) -> "BlockMask":
        """The same mask on another device."""
        parts: Any = [x.to(device=device) if isinstance(x, Tensor) else x for x in self]
        return BlockMask(*parts)


# So that `torch.load` opens one with weights_only=True, and an exported program can take one.
torch.serialization.add_safe_globals([BlockMask])
_register_namedtuple(BlockMask, serialized_type_name="fulmen.BlockMask")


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
