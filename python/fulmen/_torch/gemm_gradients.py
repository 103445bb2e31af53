"""The gradients of a GEMM, made of further GEMMs.

With an activation, the product is computed again and not stored. Every step is differentiable, so
second derivatives work too.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fulmen._quantized import SCALE_BLOCK
from fulmen._torch.options import Scalars, Tensors

GATED = {"swiglu": "silu", "geglu": "gelu_tanh"}
"""The activations that multiply one half of the columns by a function of the other."""


def gradients(
    gemm: Callable[[Tensors, Scalars], Tensor],
    tensors: Tensors,
    scalars: Scalars,
    wanted: Collection[str],
) -> Tensors:
    """Those of a, b, the bias and c. Autograd sums them over broadcast axes and sets the dtype."""
    a, b, dout = tensors["a"], tensors["b"], tensors.pop("dout")
    bare = {**scalars, "beta": 0.0, "activation": None, "out_dtype": torch.float32}
    found = {}
    if "c" in wanted:
        beta = scalars.get("beta", 0.0)
        found["dc"] = dout if beta == 1 else dout * beta
    if (activation := scalars.get("activation")) and len(wanted) > len(found):
        dout = through_activation(activation, gemm(tensors, bare), dout.float())
    if "bias" in wanted:
        found["dbias"] = dout.flatten(0, -2).sum(0, dtype=torch.float32)

    def multiply(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return gemm({"a": left, "b": right}, {**bare, "b_scale": None, "out_dtype": dtype})

    if "a" in wanted or "b" in wanted:
        # The gradient of a sum has zero strides, which the tensor cores can't read.
        dout = dout.to(a.dtype).contiguous()
    if "a" in wanted:
        wide = b if b.dtype == a.dtype else _dequantized_b(tensors, scalars).to(a.dtype)
        broadcast = dout.dim() == 3 and (a.dim() == 2 or a.shape[0] != dout.shape[0])
        found["da"] = multiply(dout, wide.mT, torch.float32 if broadcast else a.dtype)
    if "b" in wanted:
        if b.dim() == 2 or b.shape[0] == 1:
            a, dout = a.flatten(0, -2), dout.flatten(0, -2)
        # In b's own layout, which autograd would otherwise copy it to.
        db = (
            multiply(dout.mT, a, b.dtype).mT if b.stride(-2) == 1 else multiply(a.mT, dout, b.dtype)
        )
        found["db"] = db if db.dim() == b.dim() else db.unsqueeze(0)
    return found


def through_activation(activation: str, sums: Tensor, dout: Tensor) -> Any:
    """The gradient of the sums before an activation."""
    if activation in GATED:
        gate, up = sums.tensor_split(2, -1)
        opened = silu(gate) if activation == "swiglu" else gelu(gate, approximate="tanh")
        dgate = through_activation(GATED[activation], gate, dout * up)
        return torch.cat((dgate, dout * opened), -1)
    if activation == "silu":
        sigmoid = sums.sigmoid()
        return dout * sigmoid * (1 + sums * (1 - sigmoid))
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(dout, sums, approximate=approximate)


def _dequantized_b(tensors: Tensors, scalars: Scalars) -> Tensor:
    b, scales = tensors["b"].float(), tensors.get("b_scale")
    if scales is None:
        number: float = scalars.get("b_scale", 1.0)
        return b * number
    for axis in (-1, -2)[: scales.dim()]:
        if scales.shape[axis] not in (1, b.shape[axis]):
            scales = scales.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, b.shape[axis])
    scaled = b * scales
    return scaled.squeeze(0) if tensors["a"].dim() == b.dim() == 2 and scaled.dim() == 3 else scaled
