"""The merge of attention over disjoint sets of keys."""

from collections.abc import Collection

import torch
from torch import Tensor

from fulmen._torch.bridge import like, new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Scalars, Tensors, optional

_PARTIALS = {
    f"{name}_{side}": Argument(axes=axes, gradient=True)
    for side in "ab"
    for name, axes in {"out": "bqh.", "lse": "bhq"}.items()
}


def _new_out(tensors: Tensors, _: Scalars) -> Tensor:
    a, b = tensors["out_a"], tensors["out_b"]
    return new_like(a, None if a.dtype == b.dtype else torch.float32)


def _gradients(tensors: Tensors, scalars: Scalars, _: Collection[str]) -> Tensors:
    if "dout" not in tensors:
        tensors["dout"] = torch.zeros_like(tensors["out_a"])
    return MERGE_BACKWARD(tensors, scalars)


MERGE = Operation(
    "merge_attention",
    inputs=_PARTIALS,
    results={"out": Result(_new_out, "bqh."), "lse": Result(like("lse_a"), "bhq")},
    gradients=_gradients,
    shardable=lambda *_: "hbq",
)
MERGE_BACKWARD = Operation(
    "merge_attention_backward",
    inputs={"dout": Argument(), "dlse": optional(), **_PARTIALS},
    results={f"d{name}": Result(like(name)) for name in _PARTIALS},
    backward_of="merge_attention",
)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Combines attention over two disjoint sets of keys into attention over both.

    Args:
        out_a: The output over one set, as `attention` returns it, packed or not.
        lse_a: Its LSE. Where that is -inf, this side is ignored.
        out_b: The output over the other set.
        lse_b: Its LSE.

    Returns:
        (out, lse), both differentiable. The output has the dtype of out_a and out_b, or float32
        when those differ.

    Example:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> a = fulmen.attention(q, k[:, :4], v[:, :4], return_lse=True)
        >>> b = fulmen.attention(q, k[:, 4:], v[:, 4:], return_lse=True)
        >>> torch.allclose(fulmen.merge_attention(*a, *b)[0], fulmen.attention(q, k, v), atol=1e-5)
        True
    """
    results = MERGE({"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}, {})
    return results["out"], results["lse"]
