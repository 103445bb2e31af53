"""Refuses the models that Fulmen can't serve, and fits the others, as they are built or switched.

transformers takes any registered name for any model, and has no hook for this.
"""

import copy
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from fulmen._torch.sdpa import scaled_dot_product_attention
from fulmen.transformers._forward import NAME, OPERATION, OWN_POSITIONS
from fulmen.transformers._indexed import guard_indexed_layers
from fulmen.transformers._mask import call_with_tensors


def watch_models() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **keywords: Any) -> Any:
        name = choose(model, *arguments, **keywords)
        return _choice_for(model) if name == NAME else name

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if model.config._attn_implementation == NAME:
            fit(model)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.post_init = post_init


def _choice_for(model: Any) -> str:
    if (reason := obstacle(type(model))) is None:
        fit(model)
        return NAME
    # A part with no attention, such as a convolutional backbone, is no reason to refuse the whole.
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    is_part = any(_is_model(type(caller)) and caller is not model for caller in callers)
    if is_part and not has_attention_classes(type(model)):
        return "eager"
    raise ValueError(
        f'{OPERATION}: {type(model).__name__} {reason}; choose "eager" for it, or for CodeGen and '
        "GPT-J call fulmen.transformers.patch"
    )


def _is_model(kind: type) -> bool:
    return PreTrainedModel in kind.__mro__[1:]


def obstacle(kind: Any) -> str | None:
    """Why this class of model can't be served, or None."""
    if kind._supports_attention_backend:
        return None
    if not (kind._supports_sdpa or kind._supports_flash_attn or kind._supports_flex_attn):
        return "declares no support for attention back ends"
    for names in _sources(kind):
        if "ALL_ATTENTION_FUNCTIONS" in names or any(_sdpa_tables(names)):
            return None
    if has_attention_classes(kind):
        return "has attention code of its own"
    return None  # It is made of other models, which are asked in turn.


def has_attention_classes(kind: type) -> bool:
    """Whether the model's source files define attention layers."""
    return any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == names["__name__"]
        for names in _sources(kind)
        for name, value in names.items()
    )


def fit(model: Any) -> None:
    """Does what the attention interface can't, for as much of the model as has been built."""
    tables = [(table, names) for names in _sources(type(model)) for table in _sdpa_tables(names)]
    for table, names in tables:
        if NAME not in table:
            table[NAME] = _on_fulmen(table["sdpa"], names)
    for module in _modules_under(model, model.config):
        for table, _ in tables:
            if type(module) in (table["eager"], table["sdpa"], table[NAME]):
                module.__class__ = table[NAME]
                _show_name(module, "sdpa")  # In 5.17, Falcon's layer branches on it.
        # For a name that it doesn't know, this indexer makes its layer drop the padding mask.
        if type(module).__name__ == "MiniMaxM3VLIndexer":
            _show_name(module, "eager")
        if _takes_positions(module) and _mark_positions not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_mark_positions, with_kwargs=True)
        if isinstance(module, PreTrainedModel):
            guard_indexed_layers(module)


def _show_name(layer: Any, implementation: str) -> None:
    if hasattr(layer, "config"):
        layer.config = copy.copy(layer.config)
        layer.config._attn_implementation_internal = implementation


def _modules_under(module: Any, config: object) -> Iterator[Any]:
    """Leaves out the models inside that have their own config, and so their own implementation."""
    if not isinstance(module, PreTrainedModel) or module.config is config:
        yield module
        for child in module.children():
            yield from _modules_under(child, config)


def _takes_positions(module: Any) -> bool:
    """Whether this is a model's body, built, which passes further keywords on to its layers."""
    if not isinstance(module, PreTrainedModel) or module.base_model is not module:
        return False
    forward = inspect.getfullargspec(inspect.unwrap(type(module).forward))
    return bool(module._modules and forward.varkw and "position_ids" in forward.args)


def _mark_positions(
    model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Layers always get position_ids, and could tell that they pack nothing only by waiting."""
    if model.config._attn_implementation != NAME:
        return arguments, keywords
    own = len(arguments) <= 1 and keywords.get("position_ids") is None
    return arguments, {**keywords, OWN_POSITIONS: own}


def _sources(kind: type) -> Iterator[dict[str, Any]]:
    """The globals of the files that define a class of model and its bases."""
    for name in dict.fromkeys(base.__module__ for base in kind.__mro__ if _is_model(base)):
        if name in sys.modules:
            yield vars(sys.modules[name])


def _sdpa_tables(names: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Some models, such as SAM, have a class of layer for each implementation."""
    for name, table in list(names.items()):
        if name.endswith("ATTENTION_CLASSES") and "sdpa" in table:
            yield table


def _on_fulmen(sdpa_layer: Any, names: dict[str, Any]) -> type:
    def forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        with _Redirect():
            return sdpa_layer.forward(layer, *arguments, **keywords)

    name = f"Fulmen{sdpa_layer.__name__}"
    members = {"forward": forward, "__module__": sdpa_layer.__module__}
    made = names[name] = type(name, (sdpa_layer,), members)  # Pickle looks for it there.
    return made


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            return call_with_tensors(scaled_dot_product_attention, args, kwargs)
        return function(*args, **(kwargs or {}))
