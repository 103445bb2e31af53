"""The engine's operations, made differentiable.

Weights are rounded to the activations' dtype, as loading them into the engine rounds them. What the
engine's fused kernels don't write out, the backward pass computes again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from fulmen import _core
from fulmen._torch import experts_training
from fulmen._torch.attention import attention_backward
from fulmen._torch.bridge import new_like
from fulmen._torch.experts import mixture_of_experts, route
from fulmen._torch.gemm import gemm, linear
from fulmen._torch.linear_attention import gated_delta_rule
from fulmen._torch.paged import append_kv, paged_attention
from fulmen.transformers._exact.batch import PAGE_SIZE, Batch

_Operation = Callable[..., Tensor]


class _WithGradientOf(Function):
    """The result of `run`, with the gradient of `formula`, which differs only in rounding."""

    @staticmethod
    def forward(ctx: Any, run: _Operation, formula: _Operation, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return run(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, needs, strict=True)
        inputs = [x.detach().requires_grad_(needed) for x, needed in pairs]
        with torch.enable_grad():
            out = ctx.formula(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(out, wanted, dout.to(out.dtype)))
        return None, None, *(next(found) if needed else None for needed in needs)


def _with_gradient_of(run: _Operation, formula: _Operation, *inputs: Tensor) -> Tensor:
    out: Tensor = _WithGradientOf.apply(run, formula, *inputs)
    return out


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Along the last axis of [T, C] or [T, H, C]."""

    def run(x: Tensor, weight: Tensor) -> Tensor:
        weight, out = weight.clone(), new_like(x, dtype)
        # The kernel reads its weight before it waits for the launch before it, so that launch must
        # not be the one that writes the weight.
        out[:1].zero_()
        _core.rms_norm({"x": x, "weight": weight}, {"epsilon": epsilon}, {"out": out})
        return out

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)

    return _with_gradient_of(run, formula, x, weight)


def apply_gates(x: Tensor, gates: Tensor, *addend: Tensor, silu: bool = False) -> Tensor:
    """[T, C] times the sigmoid or the SiLU of [T, C] or [T, 1], plus an addend if there is one."""

    def run(*inputs: Tensor) -> Tensor:
        tensors = dict(zip(("x", "gates", "addend"), inputs, strict=False))
        out = new_like(tensors["x"])
        _core.apply_gates(tensors, {"silu": silu}, {"out": out})
        return out

    def formula(x: Tensor, gates: Tensor, *addend: Tensor) -> Tensor:
        return sum(addend, x * (F.silu(gates) if silu else gates.sigmoid()))

    return _with_gradient_of(run, formula, x, gates, *addend)


def _joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A weight that is not dense and aligned would go to another kernel, with other bits."""
    if len(parts) > 1:
        return torch.cat([part.to(dtype) for part in parts])
    whole = parts[0].to(dtype).contiguous()
    return whole.clone() if whole.data_ptr() % 16 else whole


class _Project(Function):
    """It saves the parts of the weight and not their join, which would double their memory.

    SwiGLU runs apart from its GEMM, so that its sums can be saved. From sums in float32 it gives
    the bits of the GEMM's own epilogue.
    """

    @staticmethod
    def forward(
        ctx: Any,
        swiglu: bool,
        out_dtype: torch.dtype | None,
        x: Tensor,
        bias: Tensor | None,
        *parts: Tensor,
    ) -> Tensor:
        dtype = torch.float32 if swiglu else out_dtype
        sums = linear(x, _joined(parts, x.dtype), bias, batch_invariant=True, out_dtype=dtype)
        ctx.save_for_backward(x, sums.to(x.dtype) if swiglu else None, *parts)
        if not swiglu:
            return sums
        out = x.new_empty(len(x), sums.shape[1] // 2)
        _core.swiglu({"sums": sums}, {}, {"out": out})
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        x, sums, *parts = ctx.saved_tensors
        needs_x, needs_bias, *needs_parts = ctx.needs_input_grad[2:]
        dout = dout.to(x.dtype).contiguous()
        if sums is not None:
            gate = {"sums": sums, "dout": dout, "weights": x.new_ones(len(x), dtype=torch.float32)}
            dout = experts_training.SWIGLU_BACKWARD(gate, {})["dsums"]
        dparts: Sequence[Tensor | None] = [None] * len(parts)
        if any(needs_parts):
            dparts = gemm(dout.mT, x, out_dtype=parts[0].dtype).split([*map(len, parts)])
        dbias = dout.sum(0, dtype=torch.float32) if needs_bias else None
        dx = gemm(dout, _joined(parts, x.dtype)) if needs_x else None
        return None, None, dx, dbias, *dparts


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] = (),
    *,
    swiglu: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[..., K] through one linear layer with the rows of all the weights."""
    given = [bias for bias in biases if bias is not None]
    bias = _joined(given, x.dtype) if given else None
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out: Tensor = _Project.apply(swiglu, out_dtype, rows, bias, *weights)
    return out.view(*x.shape[:-1], out.shape[-1])


class _Attend(Function):
    """RoPE and paged attention over a cache that lives for one call."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: Batch, rotates: bool, window: int | None
    ) -> Any:
        pools = k.new_empty(2, batch.pages, PAGE_SIZE, *k.shape[1:])
        cache = (pools[0], pools[1], batch.page_table, batch.lengths)
        cos, sin = (batch.cos, batch.sin) if rotates else (None, None)
        q = append_kv(k, v, *cache, q=q, cu_seqlens=batch.cu_seqlens, cos=cos, sin=sin)
        ctx.batch, ctx.rotates = batch, rotates
        ctx.options = {
            "causal": True,
            "window": (None if window is None else window - 1, None),
            "cu_seqlens_q": batch.cu_seqlens,
        }
        out, lse = paged_attention(q, *cache, return_lse=True, batch_invariant=True, **ctx.options)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(q, *pools.flatten(1, 2).index_select(1, batch.slots), out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        batch = ctx.batch
        dq, dk, dv = attention_backward(
            dout.contiguous(), *ctx.saved_tensors, cu_seqlens_k=batch.cu_seqlens, **ctx.options
        )
        if ctx.rotates:
            backwards = {"cos": batch.cos, "sin": -batch.sin, "positions": batch.positions}
            for gradient in (dq, dk):
                _core.rotate(backwards, {}, {"x": gradient})
        return dq, dk, dv, None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, *, rotates: bool, window: int | None
) -> Tensor:
    """Takes [T, heads, D], and gives [T, H D]."""
    out: Tensor = _Attend.apply(q, k, v, batch, rotates, window)
    return out.flatten(1)


_EXPERTS_INPUTS = ("x", "expert_ids", "expert_weights", "up", "down")


class _Experts(Function):
    """The kernel routes the tokens itself. The routes that are given carry the gradient."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], logits: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        x, _, _, *weights = inputs
        up, down = (_joined([weight], x.dtype) for weight in weights)
        return mixture_of_experts(x, logits, up, down, batch_invariant=True, **options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        tensors = dict(zip(_EXPERTS_INPUTS, ctx.saved_tensors, strict=True))
        tensors |= {name: _joined([tensors[name]], dout.dtype) for name in ("up", "down")}
        saved = {
            name: result.new(tensors, {})
            for name, result in experts_training.RESULTS.items()
            if result.saved
        }
        experts_training.fill_saved(tensors, {}, saved)
        pairs = zip(_EXPERTS_INPUTS, ctx.needs_input_grad[2:], strict=True)
        wanted = [name for name, needed in pairs if needed]
        found = experts_training.gradients(tensors | saved | {"dout": dout}, {}, wanted)
        return None, None, *(found.get(f"d{name}") for name in _EXPERTS_INPUTS)


def experts(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, **options: Any) -> Tensor:
    """As `mixture_of_experts` computes it when no gradient is needed."""
    tensors = {"x": x, "router_logits": logits, "up": up, "down": down}
    route(tensors, {**options})
    out: Tensor = _Experts.apply(options, logits.detach(), *(tensors[x] for x in _EXPERTS_INPUTS))
    return out


def convolve(x: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    """The causal convolution of [T, C] by [C, W], and then SiLU."""

    def run(x: Tensor, weight: Tensor) -> Tensor:
        out = new_like(x)
        tensors = {"x": x, "weight": _joined([weight], x.dtype), "cu_seqlens": batch.cu_seqlens}
        _core.causal_conv_silu(tensors, {}, {"out": out})
        return out

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        taps = weight.float().flip(1).unbind(1)
        total = x * taps[0]
        for back, tap in enumerate(taps[1:], 1):
            earlier = x.roll(back, 0).masked_fill(batch.positions[:, None] < back, 0)
            total = total.addcmul(earlier, tap)
        return F.silu(total)

    return _with_gradient_of(run, formula, x, weight)


def delta_rule(inputs: Sequence[Tensor], log_rate: Tensor, bias: Tensor, batch: Batch) -> Tensor:
    """Takes q, k, v, and g and beta before their activations."""

    def run(*inputs: Tensor) -> Tensor:
        names = ("q", "k", "v", "g", "beta", "log_rate", "gate_bias")
        tensors = dict(zip(names, inputs, strict=True)) | {"cu_seqlens": batch.cu_seqlens}
        out = new_like(tensors["v"])
        options = {"normalize_qk": True, "batch_invariant": True}
        _core.gated_delta_rule(tensors, options, {"out": out})
        return out

    def formula(*inputs: Tensor) -> Tensor:
        q, k, v, g, beta, log_rate, bias = inputs
        g, beta = -log_rate.exp() * F.softplus(g + bias), beta.sigmoid()
        return gated_delta_rule(q, k, v, g, beta, normalize_qk=True, cu_seqlens=batch.cu_seqlens)

    return _with_gradient_of(run, formula, *inputs, log_rate.float(), bias.float())
