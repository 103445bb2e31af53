"""The function that transformers' layers of experts call."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate

from fulmen._torch.experts import routed_experts
from fulmen._torch.grouped import grouped_gemm

_SILU = (type(ACT2FN["silu"]), torch.nn.SiLU)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes [T, C] and routes [T, k]. An index past the experts, another rank's, is skipped."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    up_bias = getattr(module, f"{first}_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None
    normalizes = getattr(module, "has_post_expert_norm", False)
    if _has_plain_swiglu(module) and not normalizes:
        routes = (hidden_states, top_k_index, top_k_weights)
        out = routed_experts(*routes, up, down, up_bias=up_bias, down_bias=down_bias)
        return out.to(hidden_states.dtype)

    # Any other activation runs as the model wrote it, between two grouped products.
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(up.shape[0], dtype=experts.dtype, device=experts.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = grouped_gemm(hidden_states[order // top_k_index.shape[1]], up.mT, ends, bias=up_bias)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = grouped_gemm(rows, down.mT, ends, bias=down_bias)
    if normalizes:
        rows = module._apply_post_expert_norm(rows, experts.clamp(max=up.shape[0] - 1))
    rows = rows[order.argsort()].unflatten(0, top_k_index.shape)
    weights = top_k_weights.float() * (top_k_index < up.shape[0])
    total: Tensor = (rows * weights[..., None]).sum(1)
    return total.to(hidden_states.dtype)


def _has_plain_swiglu(module: Any) -> bool:
    is_default = module.has_gate and type(module)._apply_gate is _default_apply_gate
    return is_default and isinstance(module.act_fn, _SILU)
