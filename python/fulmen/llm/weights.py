"""Hands a trainer's weights to the engine."""

import importlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from fulmen import _core

if TYPE_CHECKING:
    from torch import Tensor

Weights: TypeAlias = "Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | str | os.PathLike[str]"

_TAGS = ("weights", "kv_cache")
# What DDP, torch.compile, FSDP and activation checkpointing add to the names of what they wrap.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")


def memory_parts(tags: Sequence[str] | None) -> tuple[bool, bool]:
    """Whether `wake_up`'s tags name the weights, and the cache."""
    if tags is None:
        return True, True
    if not isinstance(tags, list | tuple) or any(tag not in _TAGS for tag in tags):
        raise ValueError(f'tags is {tags!r}; expected a list of "weights", "kv_cache" or both')
    return not tags or "weights" in tags, not tags or "kv_cache" in tags


def _checked(pair: object) -> "tuple[str, Tensor]":
    import torch

    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise TypeError(f"weights has a {type(pair).__name__}; expected (name, tensor) pairs")
    name, tensor = pair
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if hasattr(tensor, "full_tensor"):
        raise TypeError(f"{name} is a DTensor; expected all of it, from full_tensor()")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse or on the meta device; expected a dense tensor")
    return _WRAPPERS.sub("", name), tensor


def _is_near(tensor: "Tensor", device: str) -> bool:
    return str(tensor.device) in ("cpu", device)


def _readable(pairs: "Iterable[tuple[str, Tensor]]", device: str) -> "list[tuple[str, Tensor]]":
    """The engine has a stream of its own, so this waits for the work on torch's."""
    import torch

    ready = []
    for name, given in pairs:
        tensor = given.detach() if _is_near(given, device) else given.detach().to(device)
        if tensor.dtype == getattr(torch, "float8_e8m0fnu", None):
            tensor = tensor.view(torch.uint8)
        ready.append((name, tensor.resolve_neg().contiguous()))
    if any(tensor.is_cuda for _, tensor in ready):
        torch.cuda.current_stream(device).synchronize()
    return ready


def update_weights(engine: _core.Engine, device: str, weights: Weights) -> None:
    if isinstance(weights, str | os.PathLike):
        engine.load_weights(os.fsencode(os.path.expanduser(weights)))
        return
    if not isinstance(weights, Iterable):
        expected = "expected (name, tensor) pairs, a dict of them, or a folder"
        raise TypeError(f"weights is a {type(weights).__name__}; {expected}")
    importlib.import_module("fulmen._torch.bridge")
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if isinstance(pairs, Collection):
        pairs = list(map(_checked, pairs))
        # Another GPU's tensors come one at a time, as all together may not fit.
        if all(_is_near(tensor, device) for _, tensor in pairs):
            engine.update_weights(_readable(pairs, device))
            return
    engine.stream_weights(_readable([_checked(pair)], device)[0] for pair in pairs)
