"""Checks the Python types of the paged operations' options, and flattens them into tuples.

The schemas list the items in the order that the operators and the binding take them.
"""

from torch import Tensor

from fulmen._torch.options import Option, flatten_options, refuse, tensor_or_number

_SHARED = "Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale, str? backend"

PAGED_OPTIONS_SCHEMA = (
    f"Tensor? cu_seqlens_q, {_SHARED}, bool causal, float? scale, SymInt? window_left, "
    "SymInt? window_right, bool batch_invariant"
)
APPEND_OPTIONS_SCHEMA = f"Tensor? cu_seqlens, {_SHARED}, Tensor? cos, Tensor? sin, bool interleaved"


def flatten_paged_options(
    cu_seqlens_q: object,
    causal: object,
    scale: object,
    window: object,
    k_scale: object,
    v_scale: object,
    batch_invariant: object,
    backend: object,
) -> tuple[Option, ...]:
    """The options as PAGED_OPTIONS_SCHEMA lists them. Raises TypeError for a wrong type."""
    operation = "paged_attention"
    offsets, _, _, _, is_causal, factor, left, right, _, _ = flatten_options(
        operation, causal, scale, window, cu_seqlens_q, None, None, False, None
    )
    if not isinstance(batch_invariant, bool):
        refuse(operation, "batch_invariant", "a bool", batch_invariant)
    shared = _flatten_shared(operation, k_scale, v_scale, backend)
    return (offsets, *shared, is_causal, factor, left, right, batch_invariant)


def flatten_append_options(
    cu_seqlens: object,
    cos: object,
    sin: object,
    interleaved: object,
    k_scale: object,
    v_scale: object,
    backend: object,
) -> tuple[Option, ...]:
    """The options as APPEND_OPTIONS_SCHEMA lists them. Raises TypeError for a wrong type."""
    operation = "append_kv"
    if cu_seqlens is not None and not isinstance(cu_seqlens, Tensor):
        refuse(operation, "cu_seqlens", "an int32 tensor or None", cu_seqlens)
    if cos is not None and not isinstance(cos, Tensor):
        refuse(operation, "cos", "a torch.Tensor or None", cos)
    if sin is not None and not isinstance(sin, Tensor):
        refuse(operation, "sin", "a torch.Tensor or None", sin)
    if not isinstance(interleaved, bool):
        refuse(operation, "interleaved", "a bool", interleaved)
    shared = _flatten_shared(operation, k_scale, v_scale, backend)
    return (cu_seqlens, *shared, cos, sin, interleaved)


def _flatten_shared(
    operation: str, k_scale: object, v_scale: object, backend: object
) -> tuple[Option, ...]:
    if backend is not None and not isinstance(backend, str):
        refuse(operation, "backend", "a str or None", backend)
    k_tensor, k_number = tensor_or_number(operation, "k_scale", k_scale)
    v_tensor, v_number = tensor_or_number(operation, "v_scale", v_scale)
    return k_tensor, v_tensor, k_number, v_number, backend
