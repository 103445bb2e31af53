"""Trials of dense and paged attention. Their sizes end in partial tiles."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.check.rule import FP8_ATTENTION_ERROR, QUANTIZED_ERROR, Trial, results_of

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


def batched(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """This and the next three are ways to the same result, through different kernels."""
    out: Tensor = fulmen.attention(q, k, v, **options)
    return out


def packed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    at_q, at_k = (torch.arange(BATCH + 1, dtype=torch.int32) * x.shape[1] for x in (q, k))
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return batched(*rows, cu_seqlens_q=at_q, cu_seqlens_k=at_k, **options).view(q.shape)


def by_blocks(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor) -> Tensor:
    sizes = (BATCH, None, q.shape[1], k.shape[1])
    blocks = fulmen.BlockMask.from_mask_mod(lambda b, _, i, j: mask[:, 0][b, i, j], *sizes)
    return batched(q, k, v, mask=blocks)


def merged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    first, second = (
        fulmen.attention(q, keys, values, return_lse=True, out_dtype=torch.float32)
        for keys, values in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    )
    return fulmen.merge_attention(*first, *second)[0].to(q.dtype)


def dense(
    dtype: torch.dtype,
    *names: str,
    backward: bool,
    way: Callable[..., Tensor] = batched,
    queries: int = 203,
    keys: int = 333,
    dim: int = 128,
) -> Trial:
    """`names` are options of `attention`, which get typical values."""
    q, k, v = inputs = _inputs(dtype, queries, keys, dim)
    options, kept = _options(names, dtype, queries, keys), None
    dout = torch.randn_like(q)
    if "dropout" in options:  # With a column for each key, the output shows which were dropped.
        columns = torch.eye(keys, dim, dtype=dtype)[:, None].expand_as(v).contiguous()
        kept = fulmen.attention(q * 0, k, columns, **options)[..., :keys].transpose(1, 2) > 0
    run = partial(results_of, dout=dout if backward else None)
    formula = partial(_formula, options=options, kept=kept)
    return Trial(
        run(partial(way, **options), inputs),
        lambda wide: run(formula, [x.to(wide) for x in inputs]),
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
