"""The forward passes of transformers' modules, each written as its twin in src/layers is.

The decoder layers keep their own: given a float32 residual stream, their sums are the engine's.
"""

from typing import Any

import torch
from torch import Tensor

from fulmen.transformers._exact import operations, refuse, uncompiled
from fulmen.transformers._exact.batch import Batch


def dtype_for(weight: Tensor) -> torch.dtype:
    """Autocast's, or else the weight's. It stands for the engine's `dtype`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _through(x: Tensor, *layers: Any, **options: Any) -> Tensor:
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    if (dtype := dtype_for(weights[0])) != x.dtype:
        refuse(f"a layer in {dtype} follows one in {x.dtype}", "one dtype for all, or autocast")
    return operations.project(x, weights, biases, **options)


def _normalized(module: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    if hasattr(module, "variance_epsilon"):
        return operations.rms_norm(x, module.weight.to(dtype), module.variance_epsilon, dtype)
    # Qwen3.5's are stored less 1, and the engine keeps the sum in float32.
    return operations.rms_norm(x, module.weight.float() + 1, module.eps, dtype)


@uncompiled
def norm(module: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != torch.float32:
        refuse(
            f"something has cast the residual stream to {hidden_states.dtype}",
            "float32; with FSDP, set cast_forward_inputs=False",
        )
    rows = hidden_states.flatten(0, 1).contiguous()
    return _normalized(module, rows, dtype_for(module.weight)).view(hidden_states.shape)


@uncompiled
def head(module: Any, hidden_states: Tensor) -> Tensor:
    return _through(hidden_states, module, out_dtype=torch.float32)


@uncompiled
def attention(
    module: Any, hidden_states: Tensor, *, window: int | None, fulmen_batch: Batch, **_: Any
) -> tuple[Tensor, None]:
    x, dim = fulmen_batch.unpad(hidden_states), module.head_dim
    heads, kv_heads = module.config.num_attention_heads, module.config.num_key_value_heads
    names = ("qkv_proj",) if hasattr(module, "qkv_proj") else ("q_proj", "k_proj", "v_proj")
    layers = [getattr(module, name) for name in names]
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    counts = [heads, kv_heads, kv_heads]
    if hasattr(module, "q_proj") and len(weights[0]) == 2 * heads * dim:
        weights, biases, counts = (
            _gates_last(weights, dim),
            _gates_last(biases, dim),
            [*counts, heads],
        )
    q, k, v, *gates = (
        operations.project(x, weights, biases).unflatten(1, (-1, dim)).split(counts, 1)
    )
    if hasattr(module, "q_norm"):
        q, k = _normalized(module.q_norm, q, x.dtype), _normalized(module.k_norm, k, x.dtype)
    rotates = bool(getattr(module, "use_rope", True))
    mixed = operations.attend(q, k, v, fulmen_batch, rotates=rotates, window=window)
    if gates:
        mixed = operations.apply_gates(mixed, gates[0].flatten(1))
    return fulmen_batch.pad_like(_through(mixed, module.o_proj), hidden_states), None


def _gates_last(parts: list[Any], dim: int) -> list[Any]:
    """In the first of these weights or biases, each head's gate follows its query."""
    if parts[0] is None:
        return parts
    q, gates = (half.flatten(0, 1) for half in parts[0].unflatten(0, (-1, 2, dim)).unbind(1))
    return [q, *parts[1:], gates]


@uncompiled
def delta_net(module: Any, hidden_states: Tensor, *, fulmen_batch: Batch, **_: Any) -> Tensor:
    x, keys, values = fulmen_batch.unpad(hidden_states), module.key_dim, module.value_dim
    projected = _through(x, module.in_proj_qkv, module.in_proj_z)
    qkv, gates = projected.split([2 * keys + values, values], 1)
    beta, g = _through(x, module.in_proj_b, module.in_proj_a, out_dtype=torch.float32).chunk(2, 1)
    qkv = operations.convolve(qkv, module.conv1d.weight[:, 0], fulmen_batch)
    q, k, v = qkv.split([keys, keys, values], 1)
    q, k = (each.unflatten(1, (-1, module.head_k_dim)) for each in (q, k))
    inputs = (q, k, v.unflatten(1, (-1, module.head_v_dim)), g, beta)
    mixed = operations.delta_rule(inputs, module.A_log, module.dt_bias, fulmen_batch)
    mixed = _normalized(module.norm, mixed, x.dtype).flatten(1)
    mixed = operations.apply_gates(mixed, gates, silu=True)
    return fulmen_batch.pad_like(_through(mixed, module.out_proj), hidden_states)


@uncompiled
def mlp(module: Any, x: Tensor) -> Tensor:
    names = ("gate_up_proj",) if hasattr(module, "gate_up_proj") else ("gate_proj", "up_proj")
    ups = (getattr(module, name) for name in names)
    return _through(_through(x, *ups, swiglu=True), module.down_proj)


def router(module: Any, x: Tensor) -> tuple[Tensor]:
    """transformers records the first result as the router's logits."""
    return (operations.project(x, [module.weight], out_dtype=torch.float32),)


@uncompiled
def moe(module: Any, hidden_states: Tensor) -> Tensor:
    x, gate, experts = hidden_states.flatten(0, 1), module.gate, module.experts
    options = {"top_k": gate.top_k, "renormalize": getattr(gate, "norm_topk_prob", True)}
    out = operations.experts(x, gate(x)[0], experts.gate_up_proj, experts.down_proj, **options)
    if hasattr(module, "shared_expert"):
        gates = _through(x, module.shared_expert_gate, out_dtype=torch.float32)
        out = operations.apply_gates(mlp(module.shared_expert, x), gates, out)
    return out.view(hidden_states.shape)
