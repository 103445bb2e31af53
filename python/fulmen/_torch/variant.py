"""Checks the Python types of the options that go beyond plain attention, and flattens them.

Their tuple is appended to the plain options', and has operators of its own, so that a plain call
pays nothing for them.
"""

from numbers import Real

import torch
from torch import Tensor

from fulmen._torch.block_mask import BlockMask
from fulmen._torch.options import Option, refuse, tensor_or_number

VARIANT_SCHEMA = (
    "Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, Tensor? mask, Tensor? block_states, "
    "Tensor? dropout_seed, Tensor? q_scales, Tensor? k_scales, Tensor? v_scales, "
    "float q_scale, float k_scale, float v_scale, float? softcap, float dropout, "
    "SymInt block_queries, SymInt block_keys"
)
"""The tuple's items, in the order that the operators and the binding take them."""

VARIANT_TENSORS = 9
"""How many of them, from the first, are tensors. The first two have gradients."""

PAGED_VARIANT_SCHEMA = "Tensor? sinks, Tensor? alibi_slopes, float? softcap"


def flatten_paged_variant(
    operation: str, softcap: object, alibi_slopes: object, sinks: object
) -> tuple[Option, ...]:
    """The options as PAGED_VARIANT_SCHEMA lists them. Raises TypeError for a wrong type."""
    return (
        _optional_tensor(operation, "sinks", sinks),
        _optional_tensor(operation, "alibi_slopes", alibi_slopes),
        None if softcap is None else _number(operation, "softcap", "a number or None", softcap),
    )


def flatten_variant(
    operation: str,
    q: Tensor,
    mask: object = None,
    bias: object = None,
    softcap: object = None,
    alibi_slopes: object = None,
    sinks: object = None,
    dropout: object = 0.0,
    dropout_seed: object = None,
    q_scale: object = None,
    k_scale: object = None,
    v_scale: object = None,
) -> tuple[Option, ...]:
    """The options as VARIANT_SCHEMA lists them. Draws dropout's seed if none came."""
    states, block_size = None, (1, 1)
    if isinstance(mask, BlockMask):
        states, block_size, mask = mask
    if mask is not None and not isinstance(mask, Tensor):
        refuse(operation, "mask", "a bool tensor, a fulmen.BlockMask or None", mask)
    sink_logits, slopes, cap = flatten_paged_variant(operation, softcap, alibi_slopes, sinks)
    q_tensor, q_number = tensor_or_number(operation, "q_scale", q_scale)
    k_tensor, k_number = tensor_or_number(operation, "k_scale", k_scale)
    v_tensor, v_number = tensor_or_number(operation, "v_scale", v_scale)
    probability = _number(operation, "dropout", "a number", dropout)
    seed = _optional_tensor(operation, "dropout_seed", dropout_seed)
    if seed is None and probability > 0:
        seed = dropout_seed_on(q.device)
    tensors = (_optional_tensor(operation, "bias", bias), sink_logits, slopes, mask, states, seed)
    scales = (q_tensor, k_tensor, v_tensor, q_number, k_number, v_number)
    return (*tensors, *scales, cap, probability, *block_size)


def dropout_seed_on(device: torch.device | str) -> Tensor:
    """Draws a `dropout_seed` from torch's generator for that device.

    The draw is an ordinary random operation, so checkpointing repeats it and a CUDA graph renews it
    on each replay.
    """
    return torch.randint(-(2**31), 2**31 - 1, (4,), dtype=torch.int32, device=device)


def _optional_tensor(operation: str, name: str, value: object) -> Tensor | None:
    if value is not None and not isinstance(value, Tensor):
        refuse(operation, name, "a torch.Tensor or None", value)
    return value


def _number(operation: str, name: str, allowed: str, value: object) -> float:
    if isinstance(value, float):
        return value
    if not isinstance(value, (Real, torch.SymFloat)):
        refuse(operation, name, allowed, value)
    return float(value)
