"""The attention function that transformers' layers call."""

from typing import Any

import torch
from torch import Tensor

from fulmen.transformers._mask import Mask
from fulmen.transformers._plans import Dense, Plain, Window, attend

_OPERATION = 'attn_implementation="fulmen"'

# Layers pass on every keyword that the model was given, so only those known to matter are refused.
_UNSUPPORTED = ("head_mask", "indices", "block_indices", "block_table")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D], and returns [B, Sq, H, D] and no weights.

    As in eager attention, a mask alone says what is visible. `is_causal` and `sliding_window` count
    when there is none.
    """
    if others.get("output_attentions"):
        raise ValueError(f'{_OPERATION} stores no weights for output_attentions; choose "eager"')
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise ValueError(f'{_OPERATION} does not support {name}; choose "eager"')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {
        "scale": scaling,
        "dropout": dropout,
        "softcap": others.get("softcap"),
        "sinks": others.get("s_aux", others.get("sinks")),
        "bias": others.get("position_bias"),
        "deterministic": bool(others.get("deterministic")),
    }
    if isinstance(attention_mask, Tensor):
        return _with_tensor(q, k, v, attention_mask, options), None
    if attention_mask is not None and not isinstance(attention_mask, Mask):
        came = type(attention_mask).__name__
        raise TypeError(f"{_OPERATION}: attention_mask has type {came}; expected a tensor")

    offsets = (others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k"))
    if offsets[0] is not None or offsets[1] is not None:
        window = _window_beside_offsets(attention_mask) or _layers_window(module, others)
        return _with_offsets(q, k, v, offsets, options | {"window": window}), None
    if attention_mask is None:
        return Plain(_layers_window(module, others), None).run(q, k, v, options), None
    mask = attention_mask.for_positions(others.get("position_ids"))
    return _with_mask(q, k, v, mask, options), None


def _layers_window(module: torch.nn.Module, others: dict[str, Any]) -> Window:
    causal, size = others.get("is_causal"), others.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    left, right = (None, None)
    if size is not None:
        left, right = (size - 1, size - 1) if isinstance(size, int) else size
    return left, 0 if causal else right


def _with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
    plan, rule = mask.plan, mask.rule
    if isinstance(plan, Plain):
        return plan.run(q, k, v, options)
    if (*q.shape[:2], k.shape[1]) != (rule.batch, rule.q_len, rule.k_len):
        raise ValueError(
            f"{_OPERATION}: attention_mask is for {rule.batch} rows of {rule.k_len} keys and "
            f"{rule.q_len} queries; expected {len(q)} of {k.shape[1]} and {q.shape[1]}"
        )
    if options["bias"] is not None and not isinstance(plan, Dense):
        plan = Dense(rule.dense())  # Packed tensors take no bias.
    return plan.run(q, k, v, options)


def _with_tensor(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    if mask.dim() != 4:
        shape = list(mask.shape)
        raise ValueError(f"{_OPERATION}: a layer's attention_mask is {shape}; expected rank 4")
    if mask.dtype == torch.bool:
        return Dense(mask).run(q, k, v, options)
    if not mask.is_floating_point():
        raise TypeError(f"{_OPERATION}: attention_mask is {mask.dtype}; expected bools or floats")
    bias = mask if options["bias"] is None else mask + options["bias"]
    options = options | {"bias": bias}
    return attend(q, k, v, **options)


def _window_beside_offsets(mask: Mask | None) -> Window | None:
    if mask is None:
        return None
    if mask.opaque or (mask.rule.real is not None and not isinstance(mask.plan, Plain)):
        raise ValueError(
            f"{_OPERATION}: cu_seq_lens_q came with padding or a custom mask; expected only one"
        )
    return mask.rule.window


def _with_offsets(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor | None, Tensor | None],
    options: dict[str, Any],
) -> Tensor:
    at_q, at_k = (None if at is None else at.to(q.device, torch.int32) for at in offsets)
    options = options | {"cu_seqlens_q": at_q, "cu_seqlens_k": at_k}
    out = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    return out.view(*q.shape[:2], *out.shape[1:])
