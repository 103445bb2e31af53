"""torch's scaled_dot_product_attention, computed by Fulmen."""

import math
import sys

import torch
from torch import Tensor

from fulmen._arguments import broadcasts, refuse, to_number
from fulmen._torch.attention import attention
from fulmen._torch.context_parallel import current_sharding, is_dtensor, sharded_attention

_OPERATION = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch.nn.functional.scaled_dot_product_attention.

    Args:
        query: [..., H, Sq, D]. The axes before the last two are optional, and broadcast.
        key: [..., Hk, Sk, D].
        value: [..., Hk, Sk, Dv].
        attn_mask: Broadcasts to [..., H, Sq, Sk]. Bools, where True attends, or floats to add to
            the scores; or a torch.nn.attention.bias.CausalBias.
        dropout_p: The chance that each softmax probability is dropped.
        is_causal: Query i sees the keys j <= i, whatever Sk is. Not with attn_mask.
        scale: Multiplies query @ key.T; 1 / sqrt(D) by default.
        enable_gqa: Lets Hk be any divisor of H.

    Returns:
        [..., H, Sq, Dv]. A row that sees no key is 0.
    """
    _check_arguments(query, key, value, attn_mask, is_causal, enable_gqa)
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):
        scale, dropout_p = to_number(scale), to_number(dropout_p)
    if (sharding := current_sharding(query)) is not None:
        if attn_mask is not None:
            raise ValueError(f"{_OPERATION}: attn_mask came in context_parallel; expected None")
        tensors = (query, key, value)
        return sharded_attention(_OPERATION, sharding, tensors, is_causal, scale, dropout_p)
    q_offset = 0 if is_causal else None
    if attn_mask is not None and _is_causal_bias(attn_mask):
        q_offset = _offset_of_causal_bias(attn_mask, query.shape[-2], key.shape[-2])
        attn_mask, is_causal = None, True

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = query, key, value
    if not (q.dim() == 4 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]):
        q, k, v = _broadcast(q, k, v, max(rank, 4), enable_gqa)
    leading = q.shape[:-2]

    mask = bias = None
    if attn_mask is not None:
        scores = (*leading, q.shape[-2], k.shape[-2])
        attn_mask = _with_one_batch_axis(attn_mask, scores, rank)
        if leading[-1]:  # `attention` refuses 0 heads, so those must join the batch, unmasked.
            mask, bias = (attn_mask, None) if attn_mask.dtype == torch.bool else (None, attn_mask)
    if mask is None and bias is None and _heads_can_join_the_batch(q, k, v):
        # Each head as a sequence of its own makes the result contiguous, as the inputs are.
        q, k, v = (x.flatten(0, -3).unsqueeze(2) for x in (q, k, v))
    else:
        q, k, v = (x.flatten(0, -4).transpose(1, 2) for x in (q, k, v))
    out = attention(
        q,
        k,
        v,
        causal=is_causal,
        q_offset=q_offset,
        scale=scale,
        mask=mask,
        bias=bias,
        dropout=dropout_p,
    ).transpose(1, 2)
    return out.view((*leading, *out.shape[2:])[-rank:])


def _check_arguments(
    query: Tensor, key: Tensor, value: Tensor, mask: object, is_causal: object, enable_gqa: object
) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            refuse(_OPERATION, name, "a torch.Tensor", tensor)
        if tensor.is_nested:
            raise TypeError(
                f"{_OPERATION}: {name} is a nested tensor; expected a dense one. "
                "fulmen.attention takes packed sequences with cu_seqlens_q and cu_seqlens_k"
            )
        if tensor.dim() < 2:
            raise ValueError(f"{_OPERATION}: {name} is {list(tensor.shape)}; expected [..., S, D]")
    if not isinstance(is_causal, bool):
        refuse(_OPERATION, "is_causal", "a bool", is_causal)
    if not isinstance(enable_gqa, bool):
        refuse(_OPERATION, "enable_gqa", "a bool", enable_gqa)
    if mask is not None:
        if not isinstance(mask, Tensor):
            refuse(_OPERATION, "attn_mask", "a torch.Tensor or None", mask)
        if is_causal:
            raise ValueError(f"{_OPERATION}: attn_mask came with is_causal=True; expected only one")
        if _is_causal_bias(mask):  # In torch 2.6 it refuses to give its dtype.
            return
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"{_OPERATION}: attn_mask is {mask.dtype}; expected bools or floats")


def _is_causal_bias(mask: Tensor) -> bool:
    if type(mask) is Tensor:
        return False
    # Importing that module takes seconds, and whoever has such a mask has done so.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _offset_of_causal_bias(mask: Tensor, q_len: int, k_len: int) -> int:
    fields = vars(mask)
    lengths = [fields["seq_len_q"], fields["seq_len_kv"]]
    if lengths != [q_len, k_len]:
        raise ValueError(f"{_OPERATION}: attn_mask is {lengths}; expected {[q_len, k_len]}")
    return k_len - q_len if fields["variant"].name == "LOWER_RIGHT" else 0


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, rank: int, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives all three the same batch axes, and key and value one count of heads."""
    q, k, v = (x[(None,) * (rank - x.dim())] for x in (query, key, value))
    heads = q.shape[-3]
    kv_heads = (k.shape[-3], v.shape[-3])
    if enable_gqa:
        heads_fit = all(count > 0 and heads % count == 0 for count in kv_heads)
    else:
        heads = max(kv_heads) if heads == 1 else heads
        heads_fit = all(count in (1, heads) for count in kv_heads)
    batch = list(q.shape[:-3])
    for tensor in (k, v):
        batch = [b if a == 1 else a for a, b in zip(batch, tensor.shape[:-3], strict=True)]
    if not heads_fit or not all(broadcasts(x.shape[:-3], tuple(batch)) for x in (k, v)):
        expected = "key and value heads that divide the query's" if enable_gqa else "enable_gqa"
        raise ValueError(
            f"{_OPERATION}: query is {list(query.shape)}, key {list(key.shape)} and value "
            f"{list(value.shape)}; expected leading axes that broadcast, or for the heads "
            + expected
        )
    shared = kv_heads[0] if kv_heads[0] == kv_heads[1] else math.lcm(*kv_heads)
    k, v = (
        x if x.shape[-3] in (1, shared) else x.repeat_interleave(shared // x.shape[-3], -3)
        for x in (k, v)
    )
    return (
        q.expand(*batch, heads, -1, -1),
        k.expand(*batch, shared, -1, -1),
        v.expand(*batch, shared, -1, -1),
    )


def _with_one_batch_axis(mask: Tensor, scores: tuple[int, ...], rank: int) -> Tensor:
    """The mask with four axes. Only its batch axes are ever expanded."""
    padded = mask[(None,) * (len(scores) - mask.dim())]
    if mask.dim() > rank or not broadcasts(padded.shape, scores):
        raise ValueError(
            f"{_OPERATION}: attn_mask is {list(mask.shape)}; expected a shape that broadcasts to "
            f"{list(scores[-rank:])}"
        )
    if len(scores) > 4 and math.prod(padded.shape[:-3]) != 1:
        padded = padded.expand(*scores[:-3], -1, -1, -1)
    return padded.flatten(0, -4)


def _heads_can_join_the_batch(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if q.shape[-3] != k.shape[-3] or is_dtensor(q):  # Its heads may be sharded.
        return False
    return q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
