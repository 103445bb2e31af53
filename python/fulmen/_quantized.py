"""Quantised weights: their formats, and the numbers that they stand for.

`torch.save` writes this module's name into users' files, so `QuantizedWeight` must stay here.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

SCALE_BLOCK = 128
BYTE_FORMATS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
"""The dtype of each 8-bit format."""
BLOCK_FORMATS = {"mxfp4": (32, torch.uint8), "nvfp4": (16, torch.float8_e4m3fn)}
"""The length of each FP4 format's blocks, and the dtype of their scales."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class QuantizedWeight(NamedTuple):
    """A weight [N, K], or [E, N, K], in 8 or 4 bits. An element is its value times its scales.

    Integers in groups first have their group's zero point subtracted.
    """

    values: Tensor
    """float8_e4m3fn or int8; or uint8 [..., K / 2] of pairs, the even one in the low half. Those
    are e2m1, or 0 to 15 in int4."""
    scales: Tensor
    """float32 [..., N]. Without block scales it may be [..., N, K / 128], rounded up."""
    block_scales: Tensor | None = None
    """For MXFP4, uint8 [..., N, K / 32]: 2^(s - 127). For NVFP4, float8_e4m3fn [..., N, K / 16].
    For integers in groups, int32 [..., N, K / group_size]: the bits of a float32 scale, with the
    zero point, an int8, in the place of the lowest byte."""

    @property
    def format(self) -> str:
        """The name that `quantize` takes."""
        if self.block_scales is not None and self.block_scales.dtype != torch.int32:
            return "mxfp4" if self.block_scales.dtype == torch.uint8 else "nvfp4"
        return {torch.int8: "int8", torch.uint8: "int4"}.get(self.values.dtype, "fp8")

    @property
    def group_size(self) -> int | None:
        """The neighbours along K that share a block scale, if there are such scales."""
        if self.block_scales is None:
            return None
        return self.shape[-1] // max(self.block_scales.shape[-1], 1)

    @property
    def shape(self) -> torch.Size:
        """[N, K] or [E, N, K]."""
        *rows, stored = self.values.shape
        return torch.Size([*rows, 2 * stored if self.values.dtype == torch.uint8 else stored])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that this stands for."""
        scales = self.scales[..., None]
        if self.scales.dim() == self.values.dim():
            scales = self.scales.repeat_interleave(SCALE_BLOCK, -1)[..., : self.shape[-1]]
        if self.block_scales is None:
            return (self.values.float() * scales).to(dtype)
        codes = self.values
        if codes.dtype == torch.uint8:
            codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
        if self.block_scales.dtype == torch.int32:
            words = self.block_scales[..., None]
            groups: Tensor = codes.unflatten(-1, (words.shape[-2], self.group_size)).float()
            groups = (groups - (words << 24 >> 24)) * (words & ~255).view(torch.float32)
            return (groups.flatten(-2) * scales).to(dtype)
        table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=self.values.device)
        blocks = self.block_scales.float()
        if self.format == "mxfp4":
            blocks = torch.where(blocks == 255, torch.nan, torch.exp2(blocks - 127))
        blocks = blocks.repeat_interleave(BLOCK_FORMATS[self.format][0], -1)
        return (table[codes.int()] * blocks * scales).to(dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on another device."""
        blocks = None if self.block_scales is None else self.block_scales.to(device=device)
        return QuantizedWeight(self.values.to(device=device), self.scales.to(device=device), blocks)


# So that `torch.load` opens one with weights_only=True, and an exported program can take one.
torch.serialization.add_safe_globals([QuantizedWeight])
_register_namedtuple(QuantizedWeight, serialized_type_name="fulmen.QuantizedWeight")
