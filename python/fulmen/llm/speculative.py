"""Turns `speculative_config` into the engine's, whose drafter lies in a folder."""

import os
from collections.abc import Mapping

from fulmen.llm.hub import Source
from fulmen.llm.model_options import QUANTIZATIONS, choice

_KEYS = (
    *("method", "model", "revision", "num_speculative_tokens", "quantization"),
    *("prompt_lookup_min", "prompt_lookup_max", "adaptive"),
)
# vLLM's keys for what Fulmen decides by itself.
_WITHOUT_EFFECT = (
    *("draft_tensor_parallel_size", "disable_by_batch_size", "disable_padded_drafter_batch"),
    *("enforce_eager", "max_model_len", "attention_backend", "moe_backend"),
)


def speculative_options(
    config: object, download_dir: str | os.PathLike[str] | None, *, with_weights: bool
) -> dict[str, object] | None:
    """Downloads the drafter if it is named on the hub. The engine checks the other values."""
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise TypeError(f"speculative_config is a {type(config).__name__}; expected a dict")
    options = {key: value for key, value in config.items() if value is not None}
    for key in options:
        if key not in (*_KEYS, *_WITHOUT_EFFECT):
            raise ValueError(f"speculative_config has the key {key!r}; expected {', '.join(_KEYS)}")
    if str(options.get("method")).endswith("_mtp"):  # vLLM once had a name for each family's.
        options["method"] = "mtp"
    rounding = options.get("quantization")
    options["quantization"] = choice("speculative_config.quantization", rounding, QUANTIZATIONS)
    if options.get("model") in ("ngram", "[ngram]"):
        del options["model"]
        options.setdefault("method", "ngram")
    if not isinstance(model := options.get("model", ""), str | os.PathLike):
        raise TypeError(f"speculative_config.model is {model!r}; expected a folder or a hub name")
    if model:
        source = Source(model, options.get("revision"), download_dir)
        options["model"] = os.fsencode(source.folder(with_weights=with_weights, is_drafter=True))
    return options
