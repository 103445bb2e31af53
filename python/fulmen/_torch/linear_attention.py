"""Linear attention by the gated delta rule."""

from collections.abc import Collection
from functools import partial
from math import prod
from typing import Annotated, Literal, overload

import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from fulmen._arguments import refuse, require_tensors
from fulmen._torch.bridge import new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Backend, Option, Options, Scalars, Tensors, optional


class DeltaRuleOptions(TypedDict, total=False):
    scale: Annotated[float | None, Option(None, "Multiplies q. The default is 1 / sqrt(D).")]
    normalize_qk: Annotated[
        bool, Option(False, "First divide each vector of q and k by sqrt(its squares + 1e-6).")
    ]
    initial_state: Annotated[
        Tensor | None,
        Option(None, "float32 [sequences, H, D, Dv], or zeros.", axes="bh..", gradient=True),
    ]
    cu_seqlens: Annotated[
        Tensor | None,
        Option(
            None,
            "int32 [sequences + 1]: where each sequence starts, in inputs that have no B axis. "
            "Rows outside every sequence get zeros.",
        ),
    ]
    batch_invariant: Annotated[
        bool,
        Option(
            False,
            "A sequence's output and state have the same bits beside any others, and however it "
            "is cut into calls. On a GPU that is slower for long sequences.",
        ),
    ]
    backend: Backend


_OPTIONS = Options(DeltaRuleOptions)
_INPUTS = {
    **{name: Argument(axes="b.h.", gradient=True, autocast=True) for name in "qkv"},
    **{name: Argument(axes="b.h", gradient=True) for name in ("g", "beta")},
}


def _new_like(name: str, tensors: Tensors, _: Scalars) -> Tensor | None:
    return new_like(tensors[name]) if name in tensors else None


def _new_state(tensors: Tensors, scalars: Scalars) -> Tensor | None:
    q, v = tensors["q"], tensors["v"]
    if not scalars.get("return_state") or min(q.dim(), v.dim()) < 3:
        return None
    count = max(tensors["cu_seqlens"].numel() - 1, 0) if "cu_seqlens" in tensors else q.shape[0]
    return q.new_empty((count, v.shape[-2], q.shape[-1], v.shape[-1]), dtype=torch.float32)


def _with_dense_vectors(tensor: Tensor) -> Tensor:
    """The chunked kernels need that, and a convolution's transposed output lacks it."""
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def _gradients(tensors: Tensors, scalars: Scalars, _: Collection[str]) -> Tensors:
    scalars = {**scalars}
    if not scalars.pop("return_state", False):
        tensors.pop("dstate", None)
    dout = tensors.get("dout")
    tensors["dout"] = torch.zeros_like(tensors["v"]) if dout is None else dout.contiguous()
    return DELTA_RULE_BACKWARD(tensors, scalars)


def _flops(products: int, tensors: Tensors, _: Scalars) -> int:
    """Those of the recurrence, each of whose products has D Dv terms."""
    return 2 * products * prod(tensors["v"].shape) * tensors["q"].shape[-1]


def _shardable(tensors: Tensors, _: Scalars) -> str:
    return "h" if "cu_seqlens" in tensors else "hb"


DELTA_RULE = Operation(
    "gated_delta_rule",
    inputs={**_INPUTS, "return_state": Argument(type="bool", default=False)},
    results={"out": Result(partial(_new_like, "v"), "b.h."), "state": Result(_new_state, "bh..")},
    options=_OPTIONS,
    gradients=_gradients,
    flops=partial(_flops, 3),
    shardable=_shardable,
)
DELTA_RULE_BACKWARD = Operation(
    "gated_delta_rule_backward",
    inputs={**_INPUTS, "dout": Argument(axes="b.h."), "dstate": optional(axes="bh..")},
    results={f"d{x}": Result(partial(_new_like, x)) for x in (*_INPUTS, "initial_state")},
    options=_OPTIONS,
    backward_of="gated_delta_rule",
    flops=partial(_flops, 6),
    shardable=_shardable,
)


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    return_state: Literal[False] = ...,
    **options: Unpack[DeltaRuleOptions],
) -> Tensor: ...
@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    return_state: Literal[True],
    **options: Unpack[DeltaRuleOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    return_state: bool,
    **options: Unpack[DeltaRuleOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
@_OPTIONS.spell_out
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    return_state: bool = False,
    **options: Unpack[DeltaRuleOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """Linear attention by the gated delta rule, as in Gated DeltaNet and Qwen3.5.

    Each token takes each head's state S, of [D, Dv], through one step:
    S = exp(g) S; S += beta k (v - S^T k)^T; out = scale S^T q.

    Args:
        q: [B, S, Hk, D] in float16, bfloat16 or float32, with D up to 256.
        k: Like q. Head h reads key head h // (H / Hk).
        v: [B, S, H, Dv] in q's dtype, with Dv up to 512.
        g: [B, S, H] in any of those dtypes: the log of the state's decay, at most 0.
        beta: [B, S, H], likewise: the strength of the write.
        return_state: Also return each sequence's final state.

    Returns:
        The output, like v; or (out, state), with a float32 state of [sequences, H, D, Dv]. Both are
        differentiable in every input.

    Example:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> g, beta = -torch.rand(1, 10, 2), torch.rand(1, 10, 2)
        >>> out, state = fulmen.gated_delta_rule(
        ...     q, k, v, g, beta, normalize_qk=True, return_state=True
        ... )
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 16]), torch.Size([1, 2, 16, 16]))
    """
    require_tensors("gated_delta_rule", q=q, k=k, v=v, g=g, beta=beta)
    if not isinstance(return_state, bool):
        refuse("gated_delta_rule", "return_state", "a bool", return_state)
    q, k, v = _with_dense_vectors(q), _with_dense_vectors(k), _with_dense_vectors(v)
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    scalars = DELTA_RULE.parse(options, tensors)
    if not return_state:
        return DELTA_RULE.out(tensors, scalars)
    results = DELTA_RULE(tensors, {**scalars, "return_state": True})
    return results["out"], results["state"]
