"""S_dmask: the attention probabilities, negative where dropout dropped them. An aid for tests."""

from typing import Any

import torch
from torch import Tensor

from fulmen._torch.attention import attention
from fulmen.compat.flash_attn._conventions import places

_BLOCK = 128


@torch.no_grad()
def signed_probabilities(
    q: Tensor, k: Tensor, q_len: int, k_len: int, options: dict[str, Any]
) -> Tensor:
    """[B, H, q_len, k_len], both lengths rounded up to a multiple of 128.

    With one-hot values, attention returns its probabilities, here for one block of keys at a time.
    """
    q_sequence, q_position = places(q, options.get("cu_seqlens_q"))
    _, k_position = places(k, options.get("cu_seqlens_k"))
    batch = len(q) if q.dim() == 4 else len(options["cu_seqlens_q"]) - 1
    rows, columns = (-(-int(length) // _BLOCK) * _BLOCK for length in (q_len, k_len))
    # One more sequence takes the packed rows that belong to none.
    result = q.new_zeros(batch + 1, rows + 1, q.shape[-2], columns)
    undropped: dict[str, Any] = options | {"dropout": 0.0, "dropout_seed": None}
    # Uniform probabilities, so that none is taken for dropped because it has rounded to 0.
    uniform: dict[str, Any] = options | {"alibi_slopes": None, "out_dtype": torch.float32}
    for first in range(0, columns, _BLOCK):
        block = torch.arange(first, first + _BLOCK, device=q.device)
        one_hot = (k_position[..., None, None] == block).to(q.dtype).expand(*k.shape[:-1], -1)
        probabilities = attention(q, k, one_hot, **undropped)
        kept = attention(torch.zeros_like(q), k, one_hot, **uniform) > 0
        signed = torch.where(kept, probabilities, -probabilities)
        result[q_sequence, q_position.clamp(0, rows), :, first : first + _BLOCK] = signed
    return result[:batch, :rows].transpose(1, 2)
