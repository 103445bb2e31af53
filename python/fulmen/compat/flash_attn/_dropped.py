"""S_dmask: the attention weights, negative where dropout dropped them. An aid for tests."""

from typing import Any

import torch
from torch import Tensor

from fulmen._torch.attention import attention

_BLOCK = 128


@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, q_len: int, k_len: int, options: dict[str, Any]) -> Tensor:
    """[B, H, q_len, k_len], both lengths rounded up to a multiple of 128.

    Attention returns its weights when the values are one-hot, here for a block of keys at a time.
    """
    q_sequence, q_position = _places(q, options.get("cu_seqlens_q"))
    _, k_position = _places(k, options.get("cu_seqlens_k"))
    batch = len(q) if q.dim() == 4 else len(options["cu_seqlens_q"]) - 1
    rows, columns = (-(-int(length) // _BLOCK) * _BLOCK for length in (q_len, k_len))
    # One more sequence takes the packed rows that belong to none.
    result = q.new_zeros(batch + 1, rows + 1, q.shape[-2], columns)
    undropped: dict[str, Any] = options | {"dropout": 0.0, "dropout_seed": None}
    # Even weights, so that none is taken for dropped because it has rounded to 0.
    even: dict[str, Any] = options | {"alibi_slopes": None, "out_dtype": torch.float32}
    for first in range(0, columns, _BLOCK):
        block = torch.arange(first, first + _BLOCK, device=q.device)
        one_hot = (k_position[..., None, None] == block).to(q.dtype).expand(*k.shape[:-1], -1)
        weights = attention(q, k, one_hot, **undropped)
        kept = attention(torch.zeros_like(q), k, one_hot, **even) > 0
        signed = torch.where(kept, weights, -weights)
        result[q_sequence, q_position.clamp(0, rows), :, first : first + _BLOCK] = signed
    return result[:batch, :rows].transpose(1, 2)


def _places(x: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its position there."""
    entries = torch.arange(len(x), device=x.device)
    if starts is None:
        return entries[:, None], torch.arange(x.shape[1], device=x.device)[None]
    sequence = torch.bucketize(entries, starts, right=True) - 1
    return sequence, entries - starts[sequence]
