"""Refuses packing that a model's indexed attention layers would ignore while its others follow it.

An indexer pools and selects keys before attention runs, so no mask of ours can keep its sequences
apart. It knows of them only if the model builds its counts of tokens from `cu_seq_lens_q`.
"""

from typing import Any

import torch
from torch import Tensor

from fulmen.transformers._delta_rule import SEQUENCES
from fulmen.transformers._forward import NAME, OWN_POSITIONS
from fulmen.transformers._packing import sequences_by_offset, sequences_by_position

_MIXES = "fulmen.transformers: this model's indexed attention layers would mix the packed sequences"


def guard_indexed_layers(model: Any) -> None:
    """Does nothing unless this is the built body of a model that has such layers."""
    kinds, layers = getattr(model.config, "layer_types", None) or [], model._modules.get("layers")
    if (
        not isinstance(layers, torch.nn.ModuleList)
        or "indexed_attention" not in kinds[: len(layers)]
    ):
        return
    first = layers[kinds.index("indexed_attention")]
    if not any(isinstance(hook, _RefusePacking) for hook in first._forward_pre_hooks.values()):
        first.register_forward_pre_hook(_RefusePacking(model.config), with_kwargs=True)


class _RefusePacking:
    """A decoder layer's hook."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.has_plain_layers = bool(
            {"full_attention", "sliding_attention"} & {*config.layer_types}
        )

    def __call__(self, _layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        counts = keywords.get("attention_mask")  # [B, keys + 1], or of rank 1 if they are packed.
        length = (arguments[0] if arguments else keywords["hidden_states"]).shape[1]
        if length == 1 or not isinstance(counts, Tensor) or counts.dim() != 2:
            return
        sequences = self._sequences(keywords, real=counts[:, -length - 1 :].diff() > 0)
        if sequences is None:
            return
        is_unpacked = (sequences[:, 0] == sequences[:, -1]).all()
        expected = "one sequence in each row"
        if keywords.get("cu_seq_lens_q") is None:
            expected = f"cu_seq_lens_q and cu_seq_lens_k too, or {expected}"
        if torch.compiler.is_compiling():
            torch._assert_async(is_unpacked, f"{_MIXES}; expected {expected}")
        elif not is_unpacked:
            raise ValueError(f"{_MIXES}; expected {expected}")

    def _sequences(self, keywords: dict[str, Any], real: Tensor) -> Tensor | None:
        """Those that the other layers keep apart."""
        if SEQUENCES in keywords or not self.has_plain_layers:
            return keywords.get(SEQUENCES)
        if self.config._attn_implementation != NAME:
            return None
        if (offsets := keywords.get("cu_seq_lens_q")) is not None:
            return sequences_by_offset(offsets, *real.shape)
        positions = keywords.get("position_ids")
        if positions is None or positions.dim() != 2 or keywords.get(OWN_POSITIONS):
            return None
        return sequences_by_position(positions.to(real.device).expand_as(real), real)
