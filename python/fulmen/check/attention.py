"""Trials of dense and paged attention. Their sizes end in partial tiles."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.check.rule import FP8_ATTENTION_ERROR, QUANTIZED_ERROR, Trial

FP8 = torch.float8_e4m3fn
BATCH, HEADS, KV_HEADS = 2, 4, 2
PAGE_SIZE = 16
DROPOUT = 0.25


def _formula(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], kept: Tensor | None = None
) -> Tensor:
    """`kept` is what dropout leaves."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    queries, keys = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
    distance = queries[:, None] + (len(keys) - len(queries)) - keys
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if "bias" in options:
        scores = scores + options["bias"].to(q.dtype)
    if "alibi_slopes" in options:
        scores = scores - (options["alibi_slopes"][:, None, None] * distance.abs()).to(q.dtype)
    seen = (distance >= 0) | (not options.get("causal"))
    if "window" in options:
        seen = seen & (distance <= options["window"][0])
    probabilities = scores.masked_fill(~(seen & options.get("mask", True)), -math.inf).softmax(-1)
    if kept is not None:
        probabilities = probabilities * kept / (1 - DROPOUT)
    return (probabilities @ v).transpose(1, 2)


def _inputs(dtype: torch.dtype, queries: int, keys: int, dim: int) -> list[Tensor]:
    sizes = ((queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS))
    return [torch.randn(BATCH, *size, dim).to(dtype) for size in sizes]


def _options(names: Sequence[str], dtype: torch.dtype, queries: int, keys: int) -> dict[str, Any]:
    mask = torch.rand(BATCH, 1, queries, keys) < 0.7
    mask[..., 0] = True
    every = {
        "causal": True,
        "deterministic": True,
        "window": (70, None),
        "softcap": 5.0,
        "alibi_slopes": torch.linspace(0.01, 0.1, HEADS),
        "bias": torch.randn(1, HEADS, queries, keys).to(dtype),
        "mask": mask,
        "dropout": DROPOUT,
        "dropout_seed": torch.arange(4, dtype=torch.int32),
    }
    return {name: every[name] for name in names}


def dense(
    dtype: torch.dtype,
    *names: str,
    backward: bool,
    queries: int = 203,
    keys: int = 333,
    dim: int = 128,
) -> Trial:
    """`names` are options of `attention`, which get typical values."""
    q, k, v = inputs = _inputs(dtype, queries, keys, dim)
    options, dout, kept = _options(names, dtype, queries, keys), torch.randn_like(q), None
    if "dropout" in options:  # With a column for each key, the output shows which were dropped.
        columns = torch.eye(keys, dim, dtype=dtype)[:, None].expand_as(v).contiguous()
        kept = fulmen.attention(q * 0, k, columns, **options)[..., :keys].transpose(1, 2) > 0

    def outputs(attend: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(backward) for x in tensors]
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))] if backward else [out]

    return Trial(
        outputs(partial(fulmen.attention, **options), inputs),
        lambda wide: outputs(
            partial(_formula, options=options, kept=kept), [x.to(wide) for x in inputs]
        ),
        dtype,
    )


def fp8(dtype: torch.dtype) -> Trial:
    q, k, v = _inputs(FP8, 203, 333, 128)
    return Trial(
        [fulmen.attention(q, k, v, causal=True)],
        lambda wide: [_formula(q.to(wide), k.to(wide), v.to(wide), {"causal": True})],
        dtype,
        FP8_ATTENTION_ERROR,
    )


def paged(
    dtype: torch.dtype, *, queries: int, dim: int = 128, fp8_cache: bool = False, latent: int = 0
) -> Trial:
    """The cache is filled by `append_kv`, and holds NaN elsewhere."""
    keys, stored = 1111, FP8 if fp8_cache else dtype
    q, k, v = _inputs(dtype, queries, keys, dim)
    k, v = (x.to(stored).to(dtype) for x in (k, v))
    pages = BATCH * math.ceil(keys / PAGE_SIZE)
    table = torch.randperm(pages, dtype=torch.int32).view(BATCH, -1)
    lengths = torch.full((BATCH,), keys, dtype=torch.int32)
    k_pages, v_pages = torch.full((2, pages, PAGE_SIZE, KV_HEADS, dim), math.nan).to(stored)
    if latent:
        v, v_pages = k[..., :latent], v_pages[..., :latent]
    fulmen.append_kv(k, v, k_pages, v_pages, table, lengths)
    return Trial(
        [fulmen.paged_attention(q, k_pages, v_pages, table, lengths)],
        lambda wide: [_formula(q.to(wide), k.to(wide), v.to(wide), {"causal": True})],
        dtype,
        QUANTIZED_ERROR if fp8_cache else None,
    )
