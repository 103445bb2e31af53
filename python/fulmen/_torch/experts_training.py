"""A layer of experts with given routes, forward and backward, made of grouped GEMMs.

A token's choices are sorted by expert, stably, and become the GEMMs' rows, so every sum has one
order. Of those rows only the sums before SwiGLU are saved. A route's weight gets its gradient from
the activations, <dout @ down, SwiGLU>, so the experts' results need not be kept.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fulmen import _core
from fulmen._torch.bridge import like, new_like
from fulmen._torch.gemm import GEMM
from fulmen._torch.grouped import GROUPED_GEMM, WEIGHT, group_sums, weight_gradient
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Scalars, Tensors, optional
from fulmen._torch.quantize import weight_of

UP = ("up", "up_scales", "up_block_scales")
DOWN = ("down", "down_scales", "down_block_scales")

_GATE = {
    "gate_slope": optional("float"),
    "up_offset": optional("float"),
    "swiglu_limit": optional("float"),
    "backend": optional("str"),
}


def _new_combined(tensors: Tensors, _: Scalars) -> Tensor:
    return tensors["results"].new_empty(tensors["rows"].shape[0], tensors["results"].shape[1])


SWIGLU_BACKWARD = Operation(
    "swiglu_backward",
    inputs={**dict.fromkeys(("sums", "dout", "weights"), Argument()), **_GATE},
    results={
        "out": Result(like("dout")),
        "dsums": Result(like("sums")),
        "dweights": Result(like("weights")),
    },
    backward_of="routed_experts",
)
_COMBINE = Operation(
    "combine_experts",
    inputs={
        **dict.fromkeys(("results", "rows", "weights"), Argument()),
        "backend": optional("str"),
    },
    results={"out": Result(_new_combined)},
    backward_of="routed_experts",
)


def _only(scalars: Scalars, *keys: str) -> Scalars:
    return {key: scalars[key] for key in keys if key in scalars}


def _sizes(tensors: Tensors) -> tuple[int, int]:
    """E and 2 I."""
    experts, width, *_ = (*tensors["up"].shape, 0, 0)
    return experts, width


def _new_list(size: int, tensors: Tensors) -> Tensor:
    return tensors["x"].new_empty(size, dtype=torch.int32)


def _new_sums(tensors: Tensors, _: Scalars) -> Tensor:
    return tensors["x"].new_empty(tensors["expert_ids"].numel(), _sizes(tensors)[1])


RESULTS = {
    "out": Result(like("x"), "t."),
    "sums": Result(_new_sums, saved=True),
    # Each row's choice, each choice's row, and where each expert's rows end.
    "choices": Result(lambda x, _: _new_list(x["expert_ids"].numel(), x), saved=True),
    "rows": Result(lambda x, _: new_like(x["expert_ids"], torch.int32), saved=True),
    "ends": Result(lambda x, _: _new_list(_sizes(x)[0], x), saved=True),
}


def _check(tensors: Tensors, scalars: Scalars) -> None:
    """The layer's arguments are checked by running it on no tokens."""
    x, ids, weights = tensors["x"], tensors["expert_ids"], tensors["expert_weights"]
    if ids.dtype not in (torch.int32, torch.int64):
        dtype = str(ids.dtype).removeprefix("torch.")
        raise TypeError(f"routed_experts: expert_ids has dtype {dtype}; expected int32 or int64")
    if (
        x.dim() != 2
        or ids.dim() != 2
        or len(ids) != len(x)
        or not ids.shape[1]
        or weights.shape != ids.shape
    ):
        raise ValueError(
            f"routed_experts: x, expert_ids and expert_weights have shapes {list(x.shape)}, "
            f"{list(ids.shape)} and {list(weights.shape)}; expected [T, C], [T, k] and [T, k]"
        )
    for name in ("expert_ids", "expert_weights"):
        if (device := tensors[name].device) != x.device:
            raise ValueError(f"routed_experts: {name} is on {device}; expected {x.device}, as x is")
    layer = {key: value for key, value in tensors.items() if not key.startswith("expert_")}
    layer |= {"x": x[:0], "router_logits": x.new_empty(0, _sizes(tensors)[0])}
    try:
        _core.mixture_of_experts(layer, scalars, {"out": x.new_empty(0, x.shape[1])})
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("mixture_of_experts", "routed_experts")) from None


def _product(a: Tensor, keys: tuple[str, str, str], tensors: Tensors, ends: Tensor) -> Tensors:
    """The tensors of a @ weight.T + bias."""
    product = {to: tensors[key] for to, key in zip(WEIGHT, keys, strict=True) if key in tensors}
    if len(product) == 1:
        product["b"] = product["b"].mT
    if (bias := tensors.get(f"{keys[0]}_bias")) is not None:
        product["bias"] = bias
    return {**product, "a": a, "group_ends": ends}


def _is_routed(tensors: Tensors) -> Tensor:
    ids = tensors["expert_ids"]
    return (ids >= 0) & (ids < _sizes(tensors)[0])


def _weights(tensors: Tensors) -> Tensor:
    return torch.where(_is_routed(tensors), tensors["expert_weights"], 0).contiguous()


def fill_saved(tensors: Tensors, scalars: Scalars, results: Tensors) -> Tensor:
    """Fills those of RESULTS that the backward pass reads. Returns each row's token."""
    x, ids, experts = tensors["x"], tensors["expert_ids"], _sizes(tensors)[0]
    sums, choices, rows, ends = (results[name] for name in ("sums", "choices", "rows", "ends"))
    # Skipped choices go past the last end. 16 bits halve the passes of a GPU's sort.
    keys, order = torch.where(_is_routed(tensors), ids, experts).short().flatten().sort(stable=True)
    choices.copy_(order)
    rows.view(-1).scatter_(0, order, torch.arange(len(order), dtype=torch.int32, device=x.device))
    each = torch.arange(experts, dtype=keys.dtype, device=x.device)
    torch.searchsorted(keys, each, right=True, out_int32=True, out=ends)

    shared = _only(scalars, "batch_invariant", "backend")
    tokens = x.index_select(0, choices // ids.shape[1])
    _core.grouped_gemm(_product(tokens, UP, tensors, ends), shared, {"out": sums})
    return tokens


def forward(tensors: Tensors, scalars: Scalars, results: Tensors) -> None:
    """Fills RESULTS."""
    _check(tensors, scalars)
    tokens = fill_saved(tensors, scalars, results)
    sums, rows, ends = (results[name] for name in ("sums", "rows", "ends"))
    shared = _only(scalars, "batch_invariant", "backend")
    hidden = sums.new_empty(len(sums), sums.shape[1] // 2)
    _core.swiglu({"sums": sums}, _only(scalars, *_GATE), {"out": hidden})
    _core.grouped_gemm(_product(hidden, DOWN, tensors, ends), shared, {"out": tokens})
    combined = {"results": tokens, "rows": rows, "weights": _weights(tensors)}
    _core.combine_experts(combined, _only(scalars, "backend"), {"out": results["out"]})


def gradients(tensors: Tensors, scalars: Scalars, wanted: Collection[str]) -> Tensors:
    x, rows, choices, ends = (tensors[name] for name in ("x", "rows", "choices", "ends"))
    dout, sources = tensors["dout"].contiguous(), choices // rows.shape[1]
    shared, backend = _only(scalars, "batch_invariant", "backend"), _only(scalars, "backend")

    def through(keys: tuple[str, str, str], gradient: Tensor) -> Tensor:
        weight = weight_of(tensors, keys, x.dtype)
        return GROUPED_GEMM.out({"a": gradient, "b": weight, "group_ends": ends}, shared)

    def of_weight(name: str, inputs: Tensor, gradient: Tensor) -> Tensor:
        return weight_gradient(inputs, gradient, ends, tensors[name].mT, scalars).mT

    found = {}
    weights = _weights(tensors).flatten().index_select(0, choices)
    dresults = dout.index_select(0, sources)
    gate = SWIGLU_BACKWARD(
        {"sums": tensors["sums"], "dout": through(DOWN, dresults), "weights": weights},
        _only(scalars, *_GATE),
    )
    if "down" in wanted:
        found["ddown"] = of_weight("down", gate["out"], dresults)
    if "down_bias" in wanted:
        found["ddown_bias"] = group_sums(dresults, weights, ends, scalars)
    del dresults, gate["out"]
    if "expert_weights" in wanted:
        dweights = gate["dweights"].index_select(0, rows.flatten()).view(rows.shape)
        if (bias := tensors.get("down_bias")) is not None:
            operands = {"a": dout, "b": bias.to(x.dtype).mT}
            shares = GEMM.out(operands, {**shared, "out_dtype": torch.float32})
            dweights = dweights + shares.gather(
                1, tensors["expert_ids"].long().clamp(0, len(bias) - 1)
            )
        found["dexpert_weights"] = torch.where(_is_routed(tensors), dweights, 0)
    dsums = gate["dsums"]
    if "up" in wanted:
        found["dup"] = of_weight("up", x.index_select(0, sources), dsums)
    if "up_bias" in wanted:
        found["dup_bias"] = group_sums(dsums, None, ends, scalars)
    if "x" in wanted:
        ones = torch.ones_like(rows, dtype=torch.float32)
        found["dx"] = _COMBINE.out(
            {"results": through(UP, dsums), "rows": rows, "weights": ones}, backend
        )
    return found
