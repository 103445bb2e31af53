"""Trials of GEMM and of experts. Plain PyTorch sums in float32, and rounds once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

import fulmen
from fulmen.check.rule import QUANTIZED_ERROR, Trial, results_of

N, K = 776, 1024
EXPERTS = 4


def _weight(dtype: torch.dtype, *size: int) -> Tensor:
    return torch.randn(size).mul_(size[-1] ** -0.5).to(dtype)


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return silu(gate) * value


def _trial(
    out: Tensor, formula: Callable[..., Tensor], *inputs: Tensor, norm_share: float | None = None
) -> Trial:
    def rounded_once(dtype: torch.dtype) -> list[Tensor]:
        sums = torch.promote_types(dtype, torch.float32)
        return [formula(*(x.to(sums) for x in inputs)).to(dtype)]

    return Trial(
        [out], rounded_once, out.dtype if out.is_floating_point() else torch.float32, norm_share
    )


def plain(dtype: torch.dtype, *, rows: int, layout: str = "nt") -> Trial:
    a, b = torch.randn(rows, K).to(dtype), _weight(dtype, N, K).T
    a = a.T.contiguous().T if layout[0] == "t" else a
    b = b.contiguous() if layout[1] == "n" else b
    return _trial(fulmen.gemm(a, b), torch.mm, a, b)


def fused(dtype: torch.dtype) -> Trial:
    x, weight, bias = torch.randn(300, K).to(dtype), _weight(dtype, N, K), torch.randn(N).to(dtype)
    out = fulmen.linear(x, weight, bias, activation="swiglu")
    return _trial(out, lambda x, weight, bias: _swiglu(x @ weight.T + bias), x, weight, bias)


def eight_bits(dtype: torch.dtype) -> Trial:
    """int8 products are exact, and these are too small for float32's step to hide an error of 1."""
    a, b = (torch.randint(-9, 10, (rows, K)).float().to(dtype) for rows in (300, N))
    share = None if dtype == torch.int8 else QUANTIZED_ERROR
    return _trial(fulmen.gemm(a, b.T), torch.mm, a, b.T, norm_share=share)


def quantized(dtype: torch.dtype, *, rows: int, format: str, group: int | None = None) -> Trial:
    x, weight = torch.randn(rows, K).to(dtype), fulmen.quantize(_weight(dtype, N, K), format, group)
    out = fulmen.linear(x, weight)
    return _trial(out, torch.mm, x, weight.dequantize().T, norm_share=QUANTIZED_ERROR)


def grouped(dtype: torch.dtype, *, format: str | None = None) -> Trial:
    counts = [150, 0, 3, 70]
    a, weight = torch.randn(sum(counts), K).to(dtype), _weight(dtype, EXPERTS, N, K)
    b = weight.mT if format is None else fulmen.quantize(weight, format)
    return _trial(
        fulmen.grouped_gemm(a, b, torch.tensor(counts).cumsum(0).int()),
        lambda a, b: torch.cat([*map(torch.mm, a.split(counts), b)]),
        a,
        b if isinstance(b, Tensor) else b.dequantize().mT,
        norm_share=None if format is None else QUANTIZED_ERROR,
    )


def _experts(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Here plain PyTorch rounds after each step."""
    values, chosen = logits.topk(2)
    shares = values.new_zeros(logits.shape).scatter(1, chosen, values.softmax(-1))
    each = _swiglu(x @ up.mT) @ down.mT
    return (each * shares.T[..., None].to(x.dtype)).sum(0)


def experts(dtype: torch.dtype, *, backward: bool) -> Trial:
    x, logits = torch.randn(50, 256).to(dtype), torch.randn(50, EXPERTS)
    up, down = _weight(dtype, EXPERTS, 256, 256), _weight(dtype, EXPERTS, 256, 128)
    dout = torch.randn_like(x) if backward else None

    def formula(wide: torch.dtype) -> list[Tensor]:
        router = logits.to(torch.promote_types(wide, torch.float32))
        return results_of(_experts, [x.to(wide), router, up.to(wide), down.to(wide)], dout)

    layer = partial(fulmen.mixture_of_experts, top_k=2)
    return Trial(results_of(layer, [x, logits, up, down], dout), formula, dtype)
