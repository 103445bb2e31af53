"""The attention function that transformers' layers call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.attention import attention
from fulmen._torch.context_parallel import Sharding, current_sharding, sharded_attention
from fulmen.transformers._mask import Mask, Rule, is_exporting
from fulmen.transformers._packing import Order, real_tokens_first, sequences_by_offset
from fulmen.transformers._predicate import Window

NAME = "fulmen"
OPERATION = f'attn_implementation="{NAME}"'

OWN_POSITIONS = "fulmen_own_positions"
"""A keyword that says that the model has made its position_ids itself, so they pack nothing."""

# From about this length, unmasked kernels save more time than gathering the real tokens costs.
_GATHER_FROM = 8192

# Layers pass on every keyword that the model was given, so only those known to matter are refused.
_UNSUPPORTED = ("head_mask", "block_table")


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
    """Takes [B, H, S, D], and returns [B, Sq, H, D] and no probabilities.

    As in eager attention, a mask alone says what is visible. `is_causal` and `sliding_window` count
    when there is none.
    """
    if others.get("output_attentions"):
        raise ValueError(
            f'{OPERATION} stores no probabilities for output_attentions; choose "eager"'
        )
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise ValueError(f'{OPERATION} does not support {name}; choose "eager"')
    mask = attention_mask
    options = {
        "softcap": others.get("softcap"),
        "sinks": others.get("s_aux", others.get("sinks")),
        "bias": others.get("position_bias"),
        "mask": _selected_keys(module, query, key, mask, others),
    }
    offsets = (others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k"))
    written = mask.tensor if isinstance(mask, Mask) else None
    if isinstance(mask, Tensor):
        rule, offsets = _rule_of_tensor(mask, options), (None, None)
    elif isinstance(mask, Mask):
        _check_shape(mask, query, key)
        rule = mask.rule
    elif mask is None:
        rule = Rule(_layers_window(module, others))
    else:
        came = type(mask).__name__
        raise TypeError(f"{OPERATION}: attention_mask has type {came}; expected a tensor")

    if (sharding := current_sharding(query)) is not None:
        extras = (*options.values(), *offsets, written)
        return _sharded(sharding, (query, key, value), rule, extras, scaling, dropout), None
    options |= {"scale": scaling, "dropout": dropout}
    options["deterministic"] = bool(others.get("deterministic"))
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1:  # Learned queries serve the whole batch.
        q = q.expand(k.shape[0], -1, -1, -1)

    if offsets[0] is None and offsets[1] is None:
        if isinstance(mask, Mask) and not others.get(OWN_POSITIONS):
            mask = mask.for_positions(others.get("position_ids"))
            rule = mask.rule
        elif rule.window[1] == 0 and rule.cu_seqlens is None and rule.sequences is not None:
            # Under a compiler transformers can't look, and takes any positions for packed ones.
            rule, mask = rule._replace(sequences=None), None
        offsets = (rule.cu_seqlens, rule.cu_seqlens)
    if written is not None:
        rule, mask = _rule_of_tensor(written, options)._replace(sequences=rule.sequences), None
    if offsets[0] is not None or offsets[1] is not None:
        if rule.visible is None and options["mask"] is None and options["bias"] is None:
            return _packed(q, k, v, rule.window, offsets, options), None
        rule, mask = rule._replace(sequences=_sequences_of(offsets, q, k)), None
    return _with_rule(q, k, v, rule, mask if isinstance(mask, Mask) else None, options), None


def _with_rule(
    q: Tensor, k: Tensor, v: Tensor, rule: Rule, shared: Mask | None, options: dict[str, Any]
) -> Tensor:
    """`shared` is the mask that has this rule for all layers, if there is one."""
    if shared is not None and rule.visible is not None and _gathering_pays(shared, options):
        order = shared.once("order", partial(real_tokens_first, rule.visible))
        return _gathered(q, k, v, order, options)
    if options["mask"] is not None:
        visible = rule.dense_mask()
        options["mask"] = options["mask"] if visible is None else options["mask"] & visible
    elif shared is not None:
        options["mask"] = shared.once("kernel mask", rule.kernel_mask)
    else:
        options["mask"] = rule.kernel_mask()
    return _attend(q, k, v, rule.window, q_offset=rule.offset, **options)


def _attend(q: Tensor, k: Tensor, v: Tensor, window: Window, **options: Any) -> Tensor:
    """`attention`, with a right bound of 0 given as `causal`."""
    causal = window[1] == 0
    window = (window[0], None) if causal else window
    out: Tensor = attention(q, k, v, causal=causal, window=window, **options)
    return out


def _layers_window(module: torch.nn.Module, others: dict[str, Any]) -> Window:
    causal, size = others.get("is_causal"), others.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    left, right = (None, None)
    if size is not None:
        left, right = (size - 1, size - 1) if isinstance(size, int) else size
    return left, 0 if causal else right


def _rule_of_tensor(mask: Tensor, options: dict[str, Any]) -> Rule:
    """Adds a mask of floats to the options' bias."""
    if mask.dim() < 3:  # It could as well be [B, Sk] as [Sq, Sk].
        shape = list(mask.shape)
        raise ValueError(f"{OPERATION}: a layer's attention_mask is {shape}; expected rank 4")
    if mask.dtype == torch.bool:
        return Rule(visible=mask)
    if not mask.is_floating_point():
        raise TypeError(f"{OPERATION}: attention_mask is {mask.dtype}; expected bools or floats")
    options["bias"] = mask if options["bias"] is None else mask + options["bias"]
    return Rule()


def _check_shape(mask: Mask, query: Tensor, key: Tensor) -> None:
    lengths = (query.shape[2], key.shape[2])
    if mask.rule.window != (None, None) and mask.shape[2:] != lengths:
        raise ValueError(
            f"{OPERATION}: attention_mask is for {mask.shape[2]} queries and {mask.shape[3]} keys; "
            f"expected {lengths[0]} and {lengths[1]}"
        )


def _selected_keys(
    module: Any, query: Tensor, key: Tensor, mask: object, others: dict[str, Any]
) -> Tensor | None:
    """The keys that a sparse layer's indexer has chosen for each query, as a boolean mask."""
    indices, size, length = others.get("indices"), 1, key.shape[2]
    if others.get("block_indices") is not None:
        indices, size = others["block_indices"], module.indexer.block_size
    if indices is None:
        return None
    if mask is None:
        raise ValueError(f'{OPERATION}: sparse indices came without a mask; choose "sdpa"')
    indices = indices[:, None] if indices.dim() == 3 else indices
    blocks = (length + size - 1) // size
    # A spare column takes the entries that choose nothing.
    places = indices.long().masked_fill((indices < 0) | (indices >= blocks), blocks)
    chosen: Tensor = places.new_zeros(*places.shape[:-1], blocks + 1, dtype=torch.bool)
    chosen = chosen.scatter(-1, places, True).repeat_interleave(size, -1)[..., :length]
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(query.shape[1] // groups, 1)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window,
    offsets: tuple[Tensor | None, Tensor | None],
    options: dict[str, Any],
) -> Tensor:
    at_q, at_k = (None if at is None else at.to(q.device, torch.int32) for at in offsets)
    options = options | {"cu_seqlens_q": at_q, "cu_seqlens_k": at_k}
    out = _attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), window, **options)
    return out.view(*q.shape[:2], *out.shape[1:])


def _gathering_pays(mask: Mask, options: dict[str, Any]) -> bool:
    """Only for causal layers: a window counts padding too, and others use their padded queries."""
    rule = mask.rule
    if is_exporting() or any(
        x is not None for x in (rule.sequences, options["mask"], options["bias"])
    ):
        return False
    return rule.window == (None, 0) and mask.queries_are_keys and mask.shape[2] >= _GATHER_FROM


def _gathered(q: Tensor, k: Tensor, v: Tensor, order: Order, options: dict[str, Any]) -> Tensor:
    """Causal attention with no mask: each row of the batch is a sequence of its real keys."""
    k, v = (x.flatten(0, 1).index_select(0, order.keys) for x in (k, v))
    queries = q.flatten(0, 1).index_select(0, order.queries)
    offsets = {"cu_seqlens_q": order.cu_seqlens_q, "cu_seqlens_k": order.cu_seqlens_k}
    out = _attend(queries, k, v, (None, 0), q_offset=0, **offsets, **options)
    return out.index_select(0, order.results).view(*q.shape[:2], *out.shape[1:])


def _sequences_of(offsets: tuple[Tensor | None, Tensor | None], q: Tensor, k: Tensor) -> Tensor:
    """Beside a mask or a bias, whose rows are the batch's, the offsets become a mask too."""
    if offsets[0] is None or q.shape[1] != k.shape[1]:
        raise ValueError(
            f"{OPERATION}: cu_seq_lens_k came with a mask or a bias, {q.shape[1]} queries and "
            f"{k.shape[1]} keys; expected cu_seq_lens_q too, and as many queries as keys"
        )
    return sequences_by_offset(offsets[0].to(q.device), q.shape[0], q.shape[1])


def _sharded(
    sharding: Sharding,
    tensors: tuple[Tensor, Tensor, Tensor],
    rule: Rule,
    extras: tuple[object, ...],
    scale: float | None,
    dropout: float,
) -> Tensor:
    plain = all(x is None for x in (rule.window[0], rule.visible, rule.sequences, *extras))
    if not plain:
        raise ValueError(
            f"{OPERATION}: in context_parallel, a layer has padding, packing, a window or another "
            "change to its scores; expected plain causal or bidirectional attention"
        )
    causal = rule.window[1] == 0
    out = sharded_attention(OPERATION, sharding, tensors, causal, scale, dropout)
    return out.transpose(1, 2)
