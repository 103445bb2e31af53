"""flash_attn's forward and backward passes, with which ring attention makes its own gradients."""

from typing import Any

import torch
from torch import Tensor

from fulmen._torch.attention import attention, attention_backward, dropout_seed_on
from fulmen._torch.paged import paged_attention
from fulmen.compat.flash_attn._conventions import flash_lse, fulmen_lse, packing, score_options
from fulmen.compat.flash_attn._dropped import signed_probabilities

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    """Returns (out, lse, S_dmask, rng_state)."""
    scores = (softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = score_options("_flash_attn_forward", k.shape[1], *scores)
    return forward(q, k, v, (q.shape[1], k.shape[1]), options, dropout_p, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Results:
    """Each sequence uses its keys from leftpad_k up to seqused_k. Every row is always written."""
    operation = "_flash_attn_varlen_forward"
    scores = (softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = score_options(operation, max_seqlen_k, *scores)
    if dropout_p != 0 and (leftpad_k is not None or seqused_k is not None):
        raise ValueError(f"{operation}: dropout_p came with leftpad_k or seqused_k; expected 0")
    if block_table is None:
        options = packing(options, cu_seqlens_q, cu_seqlens_k, None, seqused_k, leftpad_k)
        return forward(q, k, v, (max_seqlen_q, max_seqlen_k), options, dropout_p, return_softmax)
    if leftpad_k is not None:
        raise ValueError(f"{operation}: leftpad_k came with a block_table; expected only one")
    cache = (k, v, block_table, cu_seqlens_k.diff() if seqused_k is None else seqused_k)
    out, lse = paged_forward(operation, q, cache, cu_seqlens_q, options, dropout_p)
    return out, lse, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. Returns each row's dout . out, in the layout of the LSE."""
    operation = "_flash_attn_backward"
    scores = (softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = score_options(operation, k.shape[1], *scores)
    tensors = (dout, q, k, v, out, softmax_lse)
    return _backward(operation, tensors, (dq, dk, dv), options, dropout_p, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences."""
    operation = "_flash_attn_varlen_backward"
    scores = (softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = packing(score_options(operation, max_seqlen_k, *scores), cu_seqlens_q, cu_seqlens_k)
    tensors = (dout, q, k, v, out, softmax_lse)
    return _backward(operation, tensors, (dq, dk, dv), options, dropout_p, deterministic, rng_state)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    longest: tuple[int, int],
    options: dict[str, Any],
    dropout_p: float,
    return_softmax: bool,
) -> Results:
    drops = dropout_p != 0
    seed = dropout_seed_on(q.device) if drops else q.new_zeros(4, dtype=torch.int32)
    if drops:
        options = options | {"dropout": dropout_p, "dropout_seed": seed}
    out, lse = attention(q, k, v, return_lse=True, **options)
    shown = drops and return_softmax
    probabilities = signed_probabilities(q, k, *longest, options) if shown else q.new_empty(0)
    return out, flash_lse(lse), probabilities, seed.view(torch.int64)


def paged_forward(
    operation: str,
    q: Tensor,
    cache: tuple[Tensor, Tensor, Tensor, Tensor],
    cu_seqlens_q: Tensor,
    options: dict[str, Any],
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    if dropout_p != 0:
        raise ValueError(f"{operation}: dropout_p is {dropout_p}; expected 0 with a block_table")
    out, lse = paged_attention(q, *cache, cu_seqlens_q=cu_seqlens_q, return_lse=True, **options)
    return out, flash_lse(lse)


@torch.no_grad()
def _backward(
    operation: str,
    tensors: tuple[Tensor, ...],
    targets: tuple[Tensor | None, ...],
    options: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    rng_state: Tensor | None,
) -> Tensor:
    dout, q, k, v, out, lse = tensors
    for name, target, like in zip(("dq", "dk", "dv"), targets, (q, k, v), strict=True):
        if target is not None and target.shape != like.shape:
            came, expected = list(target.shape), list(like.shape)
            raise ValueError(f"{operation}: {name} is {came}; expected {expected}")
    options["deterministic"] = bool(deterministic)
    if dropout_p != 0:
        if rng_state is None:  # flash_attn would draw a mask unlike its forward pass's.
            raise ValueError(f"{operation}: dropout_p came without the forward pass's rng_state")
        options |= {"dropout": dropout_p, "dropout_seed": rng_state.view(torch.int32)}
    gradients = attention_backward(dout, q, k, v, out, fulmen_lse(lse), **options)
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None:
            target.copy_(gradient)
    return (dout.float() * out).sum(-1).mT
