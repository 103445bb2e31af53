"""The gradients of a matrix product, made of further products.

With an activation, the product is computed again and not stored. Every step is differentiable, so
second derivatives work too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen._quantized import SCALE_BLOCK


class Product(NamedTuple):
    """The arguments of torch.ops.fulmen.gemm, without out_dtype."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    c: Tensor | None
    a_scales: Tensor | None
    b_scales: Tensor | None
    a_scale: float | None
    b_scale: float | None
    alpha: float
    beta: float
    activation: str | None
    allow_tf32: bool
    batch_invariant: bool
    backend: str | None

    def run(self, out_dtype: torch.dtype) -> Tensor:
        """Calls the operator."""
        result: Tensor = torch.ops.fulmen.gemm.default(self.a, self.b, out_dtype, *self[2:])
        return result


def gradients(
    product: Product, dout: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Those of a, b, the bias and c. Autograd sums them over broadcast axes and sets the dtype."""
    needs_a, needs_b, needs_bias, needs_c = needed
    da = db = dbias = dc = None
    if needs_c:
        dc = dout if product.beta == 1 else dout * product.beta
    if product.activation is not None and (needs_a or needs_b or needs_bias):
        sums = product._replace(c=None, beta=0.0, activation=None).run(torch.float32)
        dout = _through_activation(product.activation, sums, dout.float())
    if needs_bias:
        dbias = dout.flatten(0, -2).sum(0, dtype=torch.float32)
    if needs_a or needs_b:
        # The gradient of a sum has zero strides, which the tensor cores can't read.
        dout = dout.to(product.a.dtype).contiguous()
        da = _gradient_of_a(product, dout) if needs_a else None
        db = _gradient_of_b(product, dout) if needs_b else None
    return da, db, dbias, dc


def _through_activation(activation: str, sums: Tensor, dout: Tensor) -> Any:
    if activation == "silu":
        return dout * _silu_slope(sums)
    if activation == "swiglu":
        gate, up = sums.tensor_split(2, -1)
        return torch.cat((dout * up * _silu_slope(gate), dout * gate * gate.sigmoid()), -1)
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(dout, sums, approximate=approximate)


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _multiply(product: Product, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """alpha * left @ right, on the product's backend."""
    bare = product._replace(a=left, b=right, bias=None, c=None, beta=0.0, activation=None)
    return bare._replace(b_scales=None, b_scale=None).run(dtype)


def _gradient_of_a(product: Product, dout: Tensor) -> Tensor:
    a = product.a
    b = product.b if product.b.dtype == a.dtype else _dequantized_b(product).to(a.dtype)
    broadcast = dout.dim() == 3 and (a.dim() == 2 or a.shape[0] != dout.shape[0])
    return _multiply(product, dout, b.mT, torch.float32 if broadcast else a.dtype)


def _gradient_of_b(product: Product, dout: Tensor) -> Tensor:
    a, b = product.a, product.b
    if b.dim() == 2 or b.shape[0] == 1:
        a, dout = a.flatten(0, -2), dout.flatten(0, -2)
    # In b's own layout, which autograd would otherwise copy it to.
    if b.stride(-2) == 1:
        db = _multiply(product, dout.mT, a, b.dtype).mT
    else:
        db = _multiply(product, a.mT, dout, b.dtype)
    return db if db.dim() == b.dim() else db.unsqueeze(0)


def _dequantized_b(product: Product) -> Tensor:
    b, scales = product.b.float(), product.b_scales
    if scales is None:
        return b if product.b_scale is None else b * product.b_scale
    for axis in (-1, -2)[: scales.dim()]:
        if scales.shape[axis] not in (1, b.shape[axis]):
            scales = scales.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, b.shape[axis])
    scaled = b * scales
    return scaled.squeeze(0) if product.a.dim() == b.dim() == 2 and scaled.dim() == 3 else scaled
