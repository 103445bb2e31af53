"""Gives a model the engine's layers, and refuses whatever would make its bits differ."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from fulmen._torch.context_parallel import current_sharding
from fulmen.transformers._exact import layers, refuse, uncompiled
from fulmen.transformers._exact.batch import Rope, read_batch
from fulmen.transformers._forward import NAME

MODEL_TYPES = (
    "llama",
    "ministral",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
)
# These models give every layer the same window, and ignore `layer_types`.
_ONE_WINDOW = ("mistral", "mixtral", "phi3", "qwen3_moe")
# The others follow the engine's max_model_len, which a trainer doesn't know.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_DTYPES = {torch.bfloat16, torch.float16, torch.float32}
# Noise that only training has.
_NOISE = ("attention_dropout", "embd_pdrop", "resid_pdrop", "router_jitter_noise")
_TORCH_MODULES = (nn.Conv1d, nn.Dropout, nn.Embedding, nn.Linear, nn.ModuleList, nn.SiLU)


class _Forward(partial[Any]):
    """A function of `layers`, bound to its module."""


def make_exact(model: Any) -> None:
    """Replaces no forward if it raises."""
    _check_config(model)
    _check_modules(model)
    body = model.base_model
    if any(isinstance(hook, _BeforeBody) for hook in body._forward_pre_hooks.values()):
        return
    if getattr(model, "use_kernels", False):
        model.use_kernels = False  # Or each train() and eval() would put the hub's kernels back.
    head_dim = next(x.self_attn.head_dim for x in body.layers if hasattr(x, "self_attn"))
    hook = _BeforeBody(model, Rope(model.config, head_dim))
    _replace_forwards(model)
    body.register_forward_pre_hook(hook, with_kwargs=True)
    model.config._attn_implementation = NAME  # Its masks, which no layer reads, cost nothing.


def _check_config(model: Any) -> None:
    config = model.config
    if config.model_type not in MODEL_TYPES:
        refuse(f"model_type is {config.model_type!r}", f"one of {', '.join(MODEL_TYPES)}")
    if not hasattr(model, "lm_head"):
        refuse(f"{type(model).__name__} has no lm_head", "a model for causal language modelling")
    if getattr(config, "quantization_config", None) is not None:
        refuse("the model is quantised", "weights in bfloat16, float16 or float32")
    dtypes = {weight.dtype for weight in model.parameters() if weight.dim() > 1}
    if len(dtypes) > 1 or not dtypes <= _DTYPES:
        came = " and ".join(sorted(map(str, dtypes)))
        refuse(f"the weights are in {came}", "one of bfloat16, float16 and float32")
    if not getattr(config, "is_causal", True):
        refuse("is_causal is false", "true")
    if config.hidden_act not in ("silu", "swish"):
        refuse(f"hidden_act is {config.hidden_act!r}", "silu")
    if (rope := config.rope_parameters.get("rope_type", "default")) not in _ROPE_TYPES:
        refuse(f"rope_type is {rope!r}", f"one of {', '.join(_ROPE_TYPES)}")
    for name in _NOISE:
        if getattr(config, name, 0):
            refuse(f"{name} is {getattr(config, name)}", "0")
    _check_layer_types(config)


def _check_layer_types(config: Any) -> None:
    types = getattr(config, "layer_types", None) or []
    if config.model_type == "mistral" and config.sliding_window and "full_attention" in types:
        refuse(
            "layer_types has full_attention, which a Mistral model ignores and the engine follows",
            "a Ministral model, which AutoModelForCausalLM loads from such a checkpoint",
        )
    is_qwen = config.model_type in ("qwen2", "qwen2_moe", "qwen3")
    if is_qwen and not config.use_sliding_window and "sliding_attention" in types:
        refuse(
            "layer_types has sliding_attention, but use_sliding_window is false", "them to agree"
        )


def _check_modules(model: Any) -> None:
    """The layers read their weights directly, so an adapter around one would be left out."""
    for name, module in model.named_modules():
        # FSDP derives a class of its own from each module that it shards.
        kind = next(x for x in type(module).__mro__ if not x.__name__.startswith("FSDP"))
        is_stock = kind in _TORCH_MODULES or kind.__module__.startswith(
            ("transformers.models.", "transformers.activations", "torch.distributed.")
        )
        if not is_stock and module is not model:
            refuse(
                f"{name} is a {kind.__module__}.{kind.__name__}",
                "transformers' own modules; merge any adapter into the weights",
            )


def _replace_forwards(model: Any) -> None:
    """Runs before each pass too: `resize_token_embeddings`, for one, brings in a new module."""
    forwards = {
        getattr(module, "_checkpoint_wrapped_module", module): forward
        for module, forward in _forwards(model)
    }
    for module in forwards:
        if "forward" in vars(module) and not isinstance(module.forward, _Forward):
            refuse(
                f"something has replaced the forward of a {type(module).__name__}",
                "a model on one device, without offloading or other kernels",
            )
        for name, part in module.named_modules():
            if part not in forwards and _has_hooks(part):
                refuse(
                    f"{name} of a {type(module).__name__} has a hook, which would never run",
                    "hooks, pruning and fully_shard only on whole attention layers, MLPs or above",
                )
    for module, forward in forwards.items():
        if "forward" not in vars(module):
            module.forward = _Forward(forward, module)


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def _forwards(model: Any) -> Iterator[tuple[nn.Module, Any]]:
    body = model.base_model
    for index, layer in enumerate(body.layers):
        yield layer.input_layernorm, layers.norm
        if hasattr(layer, "linear_attn"):
            yield layer.linear_attn, layers.delta_net
        else:
            yield layer.self_attn, partial(layers.attention, window=_window(model.config, index))
        yield layer.post_attention_layernorm, layers.norm
        if hasattr(layer.mlp, "experts"):
            yield from ((layer.mlp, layers.moe), (layer.mlp.gate, layers.router))
        else:
            yield layer.mlp, layers.mlp
    yield from ((body.norm, layers.norm), (model.lm_head, layers.head))


def _window(config: Any, index: int) -> int | None:
    """The config classes that have `use_sliding_window` have applied it to these two settings."""
    if config.model_type == "llama":
        return None
    slides = config.model_type in _ONE_WINDOW or config.layer_types[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if slides else None


class _BeforeBody:
    """Starts the float32 residual stream, and tells the layers where the sequences lie."""

    def __init__(self, model: Any, rope: Rope) -> None:
        self.model, self.rope = model, rope

    @uncompiled
    def __call__(
        self, body: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _check_modules(self.model)
        _replace_forwards(self.model)
        names = inspect.signature(body.forward).parameters
        inputs = dict(zip(names, arguments, strict=False)) | keywords
        if any(inputs.get(name) is not None for name in ("cache", "past_key_values")):
            refuse("the model was given a cache", "use_cache=False; or sample with fulmen.LLM")
        if inputs.get("output_attentions"):
            refuse("output_attentions is set", "it unset, as no probabilities are stored")
        if inputs.get("is_causal") is False:
            refuse("is_causal is false", "true")
        ids, rows = inputs.pop("input_ids", None), inputs.get("inputs_embeds")
        if (ids is None) == (rows is None):
            refuse("input_ids and inputs_embeds are both given or both absent", "one of them")
        if rows is None:
            rows = body.embed_tokens(ids)
        if current_sharding(rows) is not None:
            refuse("the model was called in context_parallel", "whole sequences on each rank")
        # The rows' dtype, as FSDP may gather the table in another than it keeps it in.
        stream = rows.to(layers.dtype_for(rows)).float()
        return (), inputs | {
            "inputs_embeds": stream,
            "fulmen_batch": read_batch(stream, inputs, self.rope),
            "attention_mask": None,
            "position_ids": None,
            "use_cache": False,
        }
