"""Puts the gated delta rule into the linear attention layers of Qwen3.5 and its relatives.

Such a layer calls its Python module's functions, and passes its own keywords on. One keyword marks
a patched layer's calls, so other models are unchanged. Another tells the rule, and the convolution
before it, where packed sequences begin.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from fulmen._torch.context_parallel import current_sharding
from fulmen._torch.linear_attention import gated_delta_rule
from fulmen.transformers._packing import sequences_by_offset, sequences_by_position

_MARK = "use_fulmen"
SEQUENCES = "fulmen_sequences"
_BODY_ARGUMENTS = ("input_ids", "attention_mask", "position_ids")


def patch_delta_nets(module: torch.nn.Module) -> None:
    """Patches a gated delta net, or a model's body that has some. Leaves other modules alone."""
    hooks = module._forward_pre_hooks.values()
    if _is_delta_net(module) and not any(isinstance(hook, _MarkCalls) for hook in hooks):
        source = type(module).forward.__module__
        module.register_forward_pre_hook(_MarkCalls(source), with_kwargs=True)
    layers = dict(module.named_children()).get("layers")
    is_body = layers is not None and any(map(_is_delta_net, layers.modules()))
    if is_body and _find_sequences not in hooks:
        module.register_forward_pre_hook(_find_sequences, with_kwargs=True)


def _is_delta_net(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


class _MarkCalls:
    """A layer's hook. Making one diverts the functions of the layer's Python module.

    Unpickling makes one too, or in another process the layer would ignore packing.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        module = importlib.import_module(source)
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            _divert(module, name, _delta_rule, {_MARK})
        _divert(module, "causal_conv1d_fn", _packed_convolution, {_MARK, SEQUENCES})

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _MarkCalls, (self.source,)

    def __call__(
        self, _layer: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return arguments, {**keywords, _MARK: True}


def _divert(module: object, name: str, ours: Callable[..., Any], marks: set[str]) -> None:
    """Sends `ours` the calls of a module's function that have all these keywords."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):
        # The `kernels` package makes it one, and can unpickle a layer only while it stays one.
        module, name, function = function, "forward", function.forward
    if hasattr(function, _MARK):
        return

    @functools.wraps(function)
    def either(*arguments: Any, **keywords: Any) -> Any:
        is_marked = all(mark in keywords for mark in marks)
        return (ours if is_marked else function)(*arguments, **keywords)

    setattr(either, _MARK, True)
    setattr(module, name, either)


def _find_sequences(
    _body: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Numbers the packed sequences, [B, S], without waiting for the GPU."""
    inputs = {**{_BODY_ARGUMENTS[i]: x for i, x in enumerate(arguments[:3])}, **keywords}
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if tokens is None or tokens.shape[1] == 1:
        return arguments, keywords
    shape, mask = tokens.shape[:2], inputs.get("attention_mask")
    # Any other mask is the user's own, or also covers a cache.
    is_padding = isinstance(mask, Tensor) and mask.shape == shape
    positions = inputs.get("position_ids")
    if positions is not None and positions.dim() == 3:  # The text's come before an image's three.
        positions = positions[0] if len(positions) == 4 else None
    if (offsets := keywords.get("cu_seq_lens_q")) is not None:
        sequences = sequences_by_offset(offsets, *shape)
    elif positions is not None and (mask is None or is_padding):
        real = None if mask is None else mask.to(positions.device, torch.bool)
        sequences = sequences_by_position(positions.expand(shape), real)
    else:
        return arguments, keywords
    return arguments, {**keywords, SEQUENCES: sequences}


def _packed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    """Causal and depthwise over [B, C, S], which a cache may have lengthened at the front."""
    length, sequences = x.shape[2], keywords[SEQUENCES].to(x.device)
    cached = sequences[:, :1].expand(-1, length - sequences.shape[1])
    sequences = torch.cat([cached, sequences], 1)[:, None]
    reach = (weight.shape[1] - 1) * dilation
    earlier, owners = F.pad(x, (reach, 0)), F.pad(sequences, (reach, 0))
    out: Any = 0 if bias is None else bias[:, None]
    for tap, factors in enumerate(weight.float().unbind(1)):
        taken = slice(tap * dilation, tap * dilation + length)
        term = earlier[..., taken] * factors[:, None]
        out = out + torch.where(owners[..., taken] == sequences, term, 0)
    result: Tensor = out if activation is None else ACT2FN[activation](out)
    return result.to(x.dtype)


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
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    if current_sharding(query) is not None:
        raise ValueError(
            "fulmen.transformers.patch: a gated delta net was called in context_parallel, where "
            "its state can't pass between ranks; expected whole sequences on each rank"
        )
    if cu_seqlens is None and SEQUENCES in keywords:
        # A decay to nothing starts a sequence, and needs no count of them on the host.
        sequences = keywords[SEQUENCES][:, : g.shape[1]].to(g.device)
        starts = sequences.diff(prepend=sequences[:, :1]) != 0
        g = g.masked_fill(starts[..., None], -torch.inf)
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
