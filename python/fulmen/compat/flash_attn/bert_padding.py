"""flash_attn's helpers between padded batches, [B, S, ...], and packed rows, [T, ...]."""

import importlib

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def __getattr__(name: str) -> object:
    """Callers take einops' functions from here too, as the original imports them."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """input[indices]."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """input[indices], and the input for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens that either mask, [B, S], marks.

    Returns them, their indices among the B * S, cu_seqlens, the longest length, and each
    sequence's count of tokens in `attention_mask` alone.
    """
    _require_token_mask("unpad_input", "attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask.bool()
    if unused_mask is not None:
        _require_token_mask("unpad_input", "unused_mask", unused_mask, hidden_states)
        kept = used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that each hold several sequences, whose lengths the mask lists before its zeros.

    Returns the first four results of `unpad_input`.
    """
    lengths = attention_mask_in_length
    operation = "unpad_input_for_concatenated_sequences"
    _require_token_mask(operation, "attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(tokens: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(tokens.flatten(0, 1), indices), indices, starts, longest


def _require_token_mask(operation: str, name: str, mask: Tensor, tokens: Tensor) -> None:
    if mask.shape != tokens.shape[:2]:
        raise ValueError(
            f"{operation}: {name} is {list(mask.shape)}; expected {list(tokens.shape[:2])}"
        )
