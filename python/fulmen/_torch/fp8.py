"""Prepares the inputs of FP8 attention."""

import torch
from torch import Tensor

from fulmen._arguments import require_tensors

_FP8 = torch.float8_e4m3fn


def quantize_heads(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds q, k or v to torch.float8_e4m3fn, with a scale for each head. There is no gradient.

    Args:
        x: [B, S, heads, D], or [T, heads, D] when packed. float16, bfloat16 or float32.

    Returns:
        The values, and the float32 scales that multiply them: [B, heads], or [heads] when packed.
        Each head's largest finite magnitude becomes 448.
    """
    require_tensors("quantize_heads", x=x)
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        dtype = str(x.dtype).removeprefix("torch.")
        raise TypeError(
            f"quantize_heads: x has dtype {dtype}; expected float16, bfloat16 or float32"
        )
    if x.dim() not in (3, 4):
        raise ValueError(
            f"quantize_heads: x has shape {list(x.shape)}; expected [B, S, heads, D] or "
            "[T, heads, D]"
        )
    x = x.detach()
    if x.numel() == 0:
        return x.to(_FP8), x.new_ones((*x.shape[:-3], x.shape[-2]), dtype=torch.float32)
    limit = torch.finfo(_FP8).max
    largest = x.abs().nan_to_num_(0, 0).amax((-3, -1)).float()
    scales = (largest / limit).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scales[..., None, :, None]).clamp_(-limit, limit).to(_FP8), scales
