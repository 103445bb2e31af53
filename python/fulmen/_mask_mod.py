"""Turns FlexAttention's masks into the parts of a BlockMask.

A mask_mod is a function of four scalar tensors (batch, head, query, key). torch's `create_mask`
evaluates it, a bounded number of scores at a time.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Pair = tuple[int, int]

PARTIAL, FULL = 1, 2
_SCORES_AT_ONCE = 2**25


class FlexMask(Protocol):
    """torch.nn.attention.flex_attention.BlockMask, which is slow to import."""

    seq_lengths: Pair
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None
    BLOCK_SIZE: Pair
    mask_mod: MaskMod


def pack_bits(kept: Tensor) -> Tensor:
    """Bools [..., keys] as int32 [..., ceil(keys / 32)], low bits first."""
    kept = torch.nn.functional.pad(kept.byte(), (0, -kept.shape[-1] % 32))
    places = torch.arange(8, dtype=torch.uint8, device=kept.device)
    spread: Tensor = kept.unflatten(-1, (-1, 8)) << places
    return spread.sum(-1, dtype=torch.uint8).view(torch.int32)


class _Lookups(TorchFunctionMode):
    """Runs `table[i]` as `aten.index`. Otherwise it would wait for the value of i, or, inside
    `create_mask`, become an operation that an exported program can't be saved with."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = tree_leaves(args[1]) if function is Tensor.__getitem__ else []
        if indices and all(isinstance(x, Tensor) for x in indices):
            return torch.ops.aten.index(args[0], indices)
        return function(*args, **kwargs or {})


def _evaluate(mask_mod: MaskMod, shape: tuple[int, int, int, int], device: Any) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask

    def one_score(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
            with _Lookups():
                return mask_mod(b, h, i, j)
        return mask_mod(b, h, i, j)

    kept: Tensor = create_mask(one_score, *shape, device)
    if kept.dtype != torch.bool or kept.shape != shape:
        came = f"{str(kept.dtype).removeprefix('torch.')} of shape {list(kept.shape[4:])}"
        raise TypeError(f"BlockMask: mask_mod returned {came}; expected one bool")
    return kept


def varying(mask_mod: MaskMod, batch: int, heads: int, device: Any) -> Pair:
    """(batch, heads), with 1 for an index that the function doesn't use: vmap then only expands."""
    strides = _evaluate(mask_mod, (batch, heads, 1, 1), device).stride()
    return batch if strides[0] else 1, heads if strides[1] else 1


def states_of(mask_mod: MaskMod, planes: Pair, lengths: Pair, size: Pair, device: Any) -> Tensor:
    """Looks at every score. Past the lengths the last query and key repeat, to fill their block."""
    rows, columns = (-(-length // step) for length, step in zip(lengths, size, strict=True))
    queries, keys = min(size[0], lengths[0]), min(size[1], lengths[1])
    states = torch.empty((*planes, rows, columns), dtype=torch.int8, device=device)
    step = max(_SCORES_AT_ONCE // (planes[0] * planes[1] * queries * columns * keys), 1)
    for first in range(0, rows, step):
        count = min(step, rows - first)

        def strip(b: Tensor, h: Tensor, i: Tensor, j: Tensor, start: int = first * queries) -> Any:
            return mask_mod(
                b, h, (start + i).clamp(max=lengths[0] - 1), j.clamp(max=lengths[1] - 1)
            )

        kept = _evaluate(strip, (*planes, count * queries, columns * keys), device)
        kept = kept.view(torch.int8).reshape(*planes, count, queries, columns, keys)
        states[:, :, first : first + count] = kept.amax(3).amax(-1) + kept.amin(3).amin(-1)
    return states


def listed_states(mask: FlexMask) -> Tensor:
    """[B, H, rows, columns], from its lists of blocks."""
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    states = mask.kv_indices.new_zeros((*mask.kv_num_blocks.shape, columns + 1), dtype=torch.int8)
    for state, counts, indices in (
        (PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            places = torch.where(listed, indices.long().clamp(max=columns), columns)
            states = states.scatter(-1, places, state)
    return states[(None,) * (4 - states.dim())][..., :columns]


def shapes_are_fixed(tensor: Tensor) -> bool:
    """Whether a graph is being made, in which no size may depend on a value."""
    return (
        torch.compiler.is_compiling()
        or is_fake(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def bits_of(mask_mod: MaskMod, states: Tensor, lengths: Pair, size: Pair) -> tuple[Tensor, Tensor]:
    """(slots, bits) for the partial blocks; or for all, while their number can't be known."""
    device = states.device
    if shapes_are_fixed(states):
        numbers = torch.arange(states.numel(), device=device)
        slots = numbers.int().view(states.shape)
    else:
        partial = (states == PARTIAL).flatten()
        numbers = partial.nonzero()[:, 0]
        slots = (partial.cumsum(0, dtype=torch.int32) - 1).view(states.shape)
    _, heads, rows, columns = states.shape

    def bits_of_some(some: Tensor) -> Tensor:
        def block(place: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
            number = some[place]
            plane = number // (rows * columns)
            row, column = number // columns % rows, number % columns
            query = (row * size[0] + i).clamp(max=lengths[0] - 1)
            key = (column * size[1] + j).clamp(max=lengths[1] - 1)
            return mask_mod(plane // heads, plane % heads, query, key)

        if some.shape[0] == 0:
            return slots.new_empty((0, size[0], -(-size[1] // 32)))
        return pack_bits(_evaluate(block, (some.shape[0], 1, *size), device)[:, 0])

    if torch.compiler.is_compiling():  # The compiler fuses it, and stores no bools.
        return slots, bits_of_some(numbers)
    pieces = numbers.split(max(_SCORES_AT_ONCE // (size[0] * size[1]), 1))
    return slots, torch.cat([bits_of_some(some) for some in pieces])


class Fingerprint(_Lookups):
    """All that a FlexAttention mask depends on: its lists, and each operation, number and tensor
    that its mask_mod uses. FlexAttention calls that anew each time, and programs rely on it."""

    def __init__(self, mask: FlexMask) -> None:
        super().__init__()
        self.marks: list[object] = [mask.seq_lengths, mask.BLOCK_SIZE]
        self._seen: list[Tensor] = []  # Kept alive, so that no other tensor gets their ids.
        self._made: list[Tensor] = []
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        self.marks += map(self._mark, lists)
        self._made += mask.kv_indices.new_zeros(4, dtype=torch.int64).unbind()
        with self:  # Not through `_evaluate`, whose vmap takes milliseconds for each lookup.
            result = mask.mask_mod(*self._made)
        self.marks.append(self._mark(result))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.marks += (function, *map(self._mark, tree_leaves((args, kwargs))))
        results = super().__torch_function__(function, (), args, kwargs)
        self._made += (x for x in tree_leaves(results) if isinstance(x, Tensor))
        return results

    def _mark(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return repr(value)
        for place, made in enumerate(self._made):
            if made is value:
                return place
        self._seen.append(value)
        # An inference tensor doesn't count its changes, so it never looks the same.
        return object() if value.is_inference() else (id(value), value._version)
