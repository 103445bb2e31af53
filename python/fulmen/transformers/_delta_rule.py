"""Puts the gated delta rule into the linear attention layers of Qwen3.5 and its relatives.

Some releases keep the rule's two functions on each layer. Others call their module's, and pass the
layer's keywords on; there a keyword marks a patched layer's calls, so other models are unchanged.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.linear_attention import gated_delta_rule

_NAMES = ("chunk_gated_delta_rule", "recurrent_gated_delta_rule")
_MARK = "use_fulmen"


def patch_layer(layer: torch.nn.Module) -> None:
    """Leaves any other kind of module alone."""
    if not type(layer).__name__.endswith("GatedDeltaNet"):
        return
    if all(name in vars(layer) for name in _NAMES):
        vars(layer).update(dict.fromkeys(_NAMES, _delta_rule))
    elif _mark not in layer._forward_pre_hooks.values():
        _wrap_functions(layer)
        layer.register_forward_pre_hook(_mark, with_kwargs=True)


def _wrap_functions(layer: torch.nn.Module) -> None:
    module = sys.modules[type(layer).forward.__module__]
    for name in _NAMES:
        function = getattr(module, f"torch_{name}")
        if not hasattr(function, _MARK):
            setattr(module, f"torch_{name}", _unless_marked(function))


def _mark(
    _layer: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return arguments, {**keywords, _MARK: True}


def _unless_marked(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return (_delta_rule if _MARK in keywords else function)(*arguments, **keywords)

    setattr(either, _MARK, True)
    return either


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    inputs = [query, key, value, g, beta]
    if cu_seqlens is not None:
        inputs, cu_seqlens = [x.flatten(0, 1) for x in inputs], cu_seqlens.int()
    results = gated_delta_rule(
        *inputs,
        normalize_qk=use_qk_l2norm_in_kernel,
        initial_state=None if initial_state is None else initial_state.float(),
        cu_seqlens=cu_seqlens,
        return_state=output_final_state,
    )
    out, state = results if isinstance(results, tuple) else (results, None)
    return out.view(value.shape), state
