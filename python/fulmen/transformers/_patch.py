"""Switches a model that is already built, including those with attention code of their own."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fulmen._arguments import refuse
from fulmen.transformers._delta_rule import patch_delta_nets
from fulmen.transformers._exact.model import make_exact
from fulmen.transformers._forward import NAME, attention_forward
from fulmen.transformers._mask import Mask
from fulmen.transformers._models import fit, has_attention_classes, obstacle

Model = TypeVar("Model", bound=torch.nn.Module)

# In some releases these layers bypass the attention interface, through a method named _attn.
_OWN_ATTENTION = ("CodeGenAttention", "GPTJAttention")


def patch(model: Model, *, exact: bool = False) -> Model:
    """Makes a transformers model compute its attention with Fulmen, in place, and returns it.

    It serves CodeGen, GPT-J and every model that loads with attn_implementation="fulmen", and
    raises ValueError for any other. Gated delta net layers get `fulmen.gated_delta_rule`.

    Args:
        model: A transformers model, or a module that holds one.
        exact: Run every layer by the engine's own operations, so that the logits, now float32, have
            the bits of `LLM(reproducible=True)`. It raises ValueError for a model that can't.

    Returns:
        The same model.
    """
    modules: list[Any] = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        refuse("fulmen.transformers.patch", "model", "a transformers model", model)
    if exact:
        make_exact(models[0])
        return model
    layers = [x for x in modules if type(x).__name__ in _OWN_ATTENTION and hasattr(x, "_attn")]
    if layers:
        for layer in layers:
            if "_attn" not in vars(layer):
                layer._attn = partial(_attn, layer)
                layer.register_forward_pre_hook(_before_layer, with_kwargs=True)
        models[0].config._attn_implementation = NAME
        return model
    for part in models:
        reason = obstacle(type(part))
        if reason is not None and (part is models[0] or has_attention_classes(type(part))):
            raise ValueError(
                f"fulmen.transformers.patch: {type(part).__name__} {reason}; expected CodeGen, "
                "GPT-J or a model that supports sdpa or attention back ends"
            )
    for part in models:
        part.config._attn_implementation = NAME
        fit(part)
    for module in modules:
        patch_delta_nets(module)
    return model


def _before_layer(
    layer: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Deals with the arguments that `_attn` doesn't get."""
    if keywords.get("output_attentions"):
        raise ValueError("fulmen.transformers.patch: the model stores no output_attentions")
    if isinstance(mask := keywords.get("attention_mask"), Mask):
        keywords = keywords | {"attention_mask": mask.for_positions(keywords.get("position_ids"))}
    return arguments, keywords


def _attn(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
) -> tuple[Tensor, None]:
    # CodeGen's rotary tables are float32, and widen the queries and the keys.
    query, key = query.to(value.dtype), key.to(value.dtype)
    dropout = layer.attn_dropout.p if layer.training else 0.0
    out, _ = attention_forward(layer, query, key, value, attention_mask, dropout)
    return out.transpose(1, 2), None
