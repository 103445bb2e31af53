"""Quantised weights: their formats, and the numbers that they stand for.

`torch.save` writes this module's name into users' files, so `QuantizedWeight` must stay here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SCALE_BLOCK = 128
BYTE_FORMATS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
"""The dtype of each 8-bit format."""
BLOCK_FORMATS = {"mxfp4": (32, torch.uint8), "nvfp4": (16, torch.float8_e4m3fn)}
"""The length of each 4-bit format's blocks, and the dtype of their scales."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class QuantizedWeight(NamedTuple):
    """A weight [N, K], or [E, N, K], in 8 or 4 bits. An element is its value times its scales."""

    values: Tensor
    """float8_e4m3fn or int8; or uint8 [..., K / 2] of e2m1 pairs, the even one in the low half."""
    scales: Tensor
    """float32 [..., N]. In 8 bits it may be [..., N, K / 128], rounded up."""
    block_scales: Tensor | None = None
    """For MXFP4, uint8 [..., N, K / 32]: 2^(s - 127). For NVFP4, float8_e4m3fn [..., N, K / 16]."""

    @property
    def format(self) -> str:
        """The name that `quantize` takes."""
        if self.block_scales is not None:
            return "mxfp4" if self.block_scales.dtype == torch.uint8 else "nvfp4"
        return "int8" if self.values.dtype == torch.int8 else "fp8"

    @property
    def shape(self) -> torch.Size:
        """[N, K] or [E, N, K]."""
        *rows, stored = self.values.shape
        return torch.Size([*rows, stored if self.block_scales is None else 2 * stored])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that this stands for."""
        scales = self.scales[..., None]
        if self.scales.dim() == self.values.dim():
            scales = self.scales.repeat_interleave(SCALE_BLOCK, -1)[..., : self.shape[-1]]
        if self.block_scales is None:
            return (self.values.float() * scales).to(dtype)
        table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=self.values.device)
        codes = torch.stack((self.values & 15, self.values >> 4), -1).flatten(-2)
        blocks = self.block_scales.float()
        if self.format == "mxfp4":
            blocks = torch.where(blocks == 255, torch.nan, torch.exp2(blocks - 127))
        blocks = blocks.repeat_interleave(BLOCK_FORMATS[self.format][0], -1)
        return (table[codes.int()] * blocks * scales).to(dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on another device."""
        blocks = None if self.block_scales is None else self.block_scales.to(device=device)
        return QuantizedWeight(self.values.to(device=device), self.scales.to(device=device), blocks)


# So that `torch.load` opens one with weights_only=True.
torch.serialization.add_safe_globals([QuantizedWeight])
