"""Which keys each query sees, in the terms that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """Query i sees key j if j is in the window around i + offset, real, and of i's sequence."""

    batch: int
    q_len: int
    k_len: int
    device: torch.device
    window: tuple[int | None, int | None] = (None, None)
    """As `attention`'s. A right bound of 0 is causal."""
    offset: int | Tensor = 0
    """A tensor is int32 [B]: a static cache keeps its length on the device."""
    real: Tensor | None = None
    """Boolean [B, Sk]: False for padding."""
    starts: Tensor | None = None
    """Boolean [B, S]: where a packed sequence starts. Only when the queries are the keys."""

    @property
    def causal(self) -> bool:
        return self.window[1] == 0

    @property
    def queries_are_keys(self) -> bool:
        return self.q_len == self.k_len and not isinstance(self.offset, Tensor) and self.offset == 0

    def positions(self) -> Tensor:
        """[B or 1, Sq]: where the queries stand among the keys."""
        offset = self.offset[:, None] if isinstance(self.offset, Tensor) else self.offset
        return torch.arange(self.q_len, device=self.device)[None] + offset

    def in_window(self, first: Tensor, last: Tensor) -> Tensor:
        """[..., Sk]: the keys in the window of any position from first to last, both [...]."""
        keys = torch.arange(self.k_len, device=self.device)
        seen = keys.new_ones((*first.shape, self.k_len), dtype=torch.bool)
        left, right = self.window
        if left is not None:
            seen &= keys >= first[..., None] - left
        if right is not None:
            seen &= keys <= last[..., None] + right
        return seen

    def dense(self) -> Tensor:
        """Boolean [B or 1, 1, Sq, Sk]."""
        positions = self.positions()
        seen = self.in_window(positions, positions)
        if self.real is not None:
            seen = seen & self.real[:, None]
        if self.starts is not None:
            sequence = self.starts.cumsum(1)
            seen = seen & (sequence[:, :, None] == sequence[:, None])
        return seen[:, None]
