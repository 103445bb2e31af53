"""Passes a BlockMask, Fulmen's or FlexAttention's, to attention's operators as tensors and ints."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fulmen._arguments import refuse, require_tensors
from fulmen._block_mask import BlockMask
from fulmen._mask_mod import Fingerprint, FlexMask, shapes_are_fixed
from fulmen._torch.options import Scalars, Tensors, optional

MASK_PARTS = {
    "mask": optional(axes="bhq."),
    "block_states": optional(axes="bh.."),
    "block_slots": optional(axes="bh.."),
    "block_bits": optional(),
    "block_queries": optional("SymInt"),
    "block_keys": optional("SymInt"),
}


def split_mask(operation: str, mask: Any, tensors: Tensors, scalars: Scalars) -> None:
    """Adds a block mask to a call."""
    if not isinstance(mask, BlockMask) and not hasattr(mask, "kv_indices"):
        refuse(operation, "mask", "a bool tensor, Fulmen's or torch's BlockMask, or None", mask)
    q, k = tensors["q"], tensors["k"]
    lengths = mask.lengths if isinstance(mask, BlockMask) else mask.seq_lengths
    if lengths is not None:
        require_tensors(operation, q=q, k=k)
        if q.dim() < 3 or k.dim() < 3 or (q.shape[-3], k.shape[-3]) != tuple(lengths):
            raise ValueError(
                f"{operation}: mask was made for {lengths[0]} queries and {lengths[1]} keys, but q "
                f"has shape {list(q.shape)} and k has shape {list(k.shape)}"
            )
    if not isinstance(mask, BlockMask):
        mask = _converted(mask, q.shape[0] if q.dim() == 4 else 1, q.shape[-2])
    scalars["block_queries"], scalars["block_keys"] = mask.block_size
    tensors["block_states"] = mask.states
    for key, part in (("mask", mask.dense), ("block_slots", mask.slots), ("block_bits", mask.bits)):
        if part is not None:
            tensors[key] = part


_CONVERTED: WeakKeyDictionary[FlexMask, tuple[Fingerprint, BlockMask]] = WeakKeyDictionary()


def _converted(mask: FlexMask, batch: int, heads: int) -> BlockMask:
    """A model passes one mask to all layers, so the last conversion is kept while it holds."""
    if shapes_are_fixed(mask.kv_indices):
        return BlockMask.from_flex(mask, batch, heads)
    # Out of sight of modes such as selective checkpointing, which must meet the same calls twice.
    with _disable_current_modes(), torch.inference_mode(False):
        fingerprint = Fingerprint(mask)
        fingerprint.marks += (batch, heads)
        if mask not in _CONVERTED or _CONVERTED[mask][0].marks != fingerprint.marks:
            _CONVERTED[mask] = (fingerprint, BlockMask.from_flex(mask, batch, heads))
    return _CONVERTED[mask][1]
