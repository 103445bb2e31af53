"""A padded or packed batch as the engine would see it: sequences that each start at position 0."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulmen import _core
from fulmen.transformers._exact import refuse
from fulmen.transformers._packing import sequences_by_offset

PAGE_SIZE = 16


class Rope:
    """The engine's own tables, whose last bits differ from those of torch's cosines."""

    def __init__(self, config: Any, head_dim: int) -> None:
        self._settings = (config.to_json_string(use_diff=False), head_dim)
        self._tables = self._make(1)

    def _make(self, positions: int) -> Tensor:
        both = bytearray().join(_core.rope_tables(*self._settings, positions))
        return torch.frombuffer(both, dtype=torch.float32).view(2, positions, -1)

    def tables(self, positions: int, device: torch.device) -> Tensor:
        """The cosines and the sines, [2, at least that many positions, pairs]."""
        if positions > self._tables.shape[1]:
            self._tables = self._make(1 << (positions - 1).bit_length())
        self._tables = self._tables.to(device)
        return self._tables


@dataclass(frozen=True)
class Batch:
    """T real tokens in some sequences, each of which has a run of pages."""

    real: Tensor | None
    """[T]: their places in the flattened batch, if that has padding."""
    cu_seqlens: Tensor
    lengths: Tensor
    positions: Tensor
    pages: int
    page_table: Tensor
    slots: Tensor
    """[T]: their places in a flattened pool."""
    cos: Tensor
    sin: Tensor

    def unpad(self, states: Tensor) -> Tensor:
        """[B, S, C] to [T, C]."""
        rows = states.flatten(0, 1)
        return rows if self.real is None else rows.index_select(0, self.real)

    def pad_like(self, rows: Tensor, states: Tensor) -> Tensor:
        """The reverse, with zeros for padding."""
        if self.real is not None:
            rows = rows.new_zeros(states.flatten(0, 1).shape).index_copy_(0, self.real, rows)
        return rows.view(states.shape)


def read_batch(states: Tensor, inputs: dict[str, Any], rope: Rope) -> Batch:
    """From the embeddings, [B, S, C], and the model's keywords. Waits for the GPU."""
    real = _real_tokens(states, inputs.get("attention_mask"))
    is_first = _first_tokens(states, real, inputs)
    cu_seqlens = F.pad(is_first, (0, 1), value=True).nonzero()[:, 0]
    lengths, sequence = cu_seqlens.diff(), is_first.cumsum(0) - 1
    positions = torch.arange(len(real), device=real.device) - cu_seqlens[sequence]
    first_pages = F.pad(((lengths + PAGE_SIZE - 1) // PAGE_SIZE).cumsum(0), (1, 0))
    pages, longest = int(first_pages[-1]), int(lengths.max())
    steps = torch.arange((longest + PAGE_SIZE - 1) // PAGE_SIZE, device=real.device)
    cos, sin = rope.tables(longest, states.device)
    return Batch(
        real=real if len(real) < states.shape[0] * states.shape[1] else None,
        cu_seqlens=cu_seqlens.int(),
        lengths=lengths.int(),
        positions=positions.int(),
        pages=pages,
        page_table=(first_pages[:-1, None] + steps).clamp(max=pages - 1).int(),
        slots=first_pages[sequence] * PAGE_SIZE + positions,
        cos=cos,
        sin=sin,
    )


def _real_tokens(states: Tensor, mask: object) -> Tensor:
    shape = states.shape[:2]
    if mask is None:
        mask = states.new_ones(shape)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        came = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        refuse(f"attention_mask is {came}", f"{list(shape)}, with 0 for padding")
    real = mask.to(states.device).flatten().nonzero()[:, 0]
    if not len(real):
        refuse("the batch has no token but padding", "at least one")
    return real


def _first_tokens(states: Tensor, real: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Which real tokens start a sequence: a row's first, and those that packing marks."""
    rows, length = states.shape[:2]
    offsets, given = inputs.get("cu_seq_lens_q"), inputs.get("position_ids")
    starts = (real // length).diff() != 0
    if offsets is not None:
        starts |= sequences_by_offset(offsets.to(real.device), rows, length).take(real).diff() != 0
    if given is not None:
        if given.shape not in ((1, length), (rows, length)):
            refuse(f"position_ids is {list(given.shape)}", f"{[rows, length]}")
        positions = given.to(real.device).expand(rows, length).take(real)
        starts |= positions[1:] == 0
        # They may count the padding too, as transformers' own do.
        if not (starts | (positions.diff() == 1) | (positions.diff() == real.diff())).all():
            refuse(
                "position_ids skip or repeat a position",
                "them to count up by 1, and to start again at 0 with each packed sequence",
            )
    return F.pad(starts, (1, 0), value=True)
