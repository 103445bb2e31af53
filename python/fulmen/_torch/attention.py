"""Attention and its backward pass: the options, the operations and the public functions."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from math import prod
from typing import Annotated, Any, Literal, overload

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from typing_extensions import TypedDict, Unpack

from fulmen import _core
from fulmen._arguments import is_integer, refuse, to_integer
from fulmen._block_mask import BlockMask
from fulmen._mask_mod import FlexMask
from fulmen._torch.bridge import new_like, quick_like
from fulmen._torch.eager import LAUNCH, route_of
from fulmen._torch.masks import MASK_PARTS, split_mask
from fulmen._torch.operation import Operation, Result, backward_of_any
from fulmen._torch.options import Argument, Backend, Option, Options, Scalars, Tensors, optional

_FP8 = torch.float8_e4m3fn


def _split_window(operation: str, window: object, _: Tensors, scalars: Scalars) -> None:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        refuse(operation, "window", "a pair (left, right)", window)
    for key, bound in (("window_left", window[0]), ("window_right", window[1])):
        if type(bound) is int:
            scalars[key] = bound
        elif bound is not None:
            if not is_integer(bound):
                side = key.removeprefix("window_")
                refuse(operation, f"window's {side} bound", "an int or None", bound)
            scalars[key] = to_integer(bound)


# What paged attention has too. The axes are b for the batch, h for heads and q for queries.
Scale = Annotated[float | None, Option(None, "Multiplies q @ k.T; 1 / sqrt(D) by default.")]
Window = Annotated[
    Sequence[int | None],
    Option(
        (None, None),
        "(left, right) keeps the keys p - left <= j <= p + right. None is no bound.",
        parts={"window_left": optional("SymInt"), "window_right": optional("SymInt")},
        split=_split_window,
    ),
]
Softcap = Annotated[float | None, Option(None, "Turns a score s into softcap * tanh(s / softcap).")]
AlibiSlopes = Annotated[
    Tensor | None, Option(None, "[H] or [B, H]: subtracts slope * |p - j| from a score.", axes="bh")
]
SINKS = "[H]: a logit that joins only the softmax's denominator."


class AttentionOptions(TypedDict, total=False):
    causal: Annotated[bool, Option(False, "Keep the keys j <= p.")]
    scale: Scale
    window: Window
    cu_seqlens_q: Annotated[
        Tensor | None,
        Option(None, "int32 [B + 1], on q's device: where each packed sequence starts."),
    ]
    cu_seqlens_k: Annotated[
        Tensor | None, Option(None, "The same for k and v. Give both or neither.")
    ]
    q_offset: Annotated[
        int | Tensor | None,
        Option(None, "An int, or int32 [B]. By default each sequence's Sk - Sq.", axes="b"),
    ]
    out_dtype: Annotated[
        torch.dtype | None,
        Option(
            None,
            "Of the output, or of the gradients from `attention_backward`: q's dtype or "
            "torch.float32. FP8 inputs give bfloat16 by default.",
        ),
    ]
    mask: Annotated[
        Tensor | BlockMask | FlexMask | None,
        Option(
            None,
            "Boolean, broadcast to [B, H, Sq, Sk], or to [H, T, Tk] when packed; or a BlockMask, "
            "Fulmen's or FlexAttention's. True attends.",
            parts=MASK_PARTS,
            split=split_mask,
        ),
    ]
    bias: Annotated[
        Tensor | None,
        Option(
            None,
            "Added to the scores; broadcast to [B, H, Sq, Sk]. Not when packed.",
            axes="bhq.",
            gradient=True,
        ),
    ]
    softcap: Softcap
    alibi_slopes: AlibiSlopes
    sinks: Annotated[Tensor | None, Option(None, SINKS, axes="h", gradient=True)]
    dropout: Annotated[float, Option(0.0, "The chance that each softmax probability is dropped.")]
    dropout_seed: Annotated[
        Tensor | None,
        Option(None, "From `dropout_seed_on`: chooses what is dropped. By default a new one."),
    ]
    q_scale: Annotated[
        float | Tensor | None,
        Option(
            None, "Multiplies the stored q: a positive number, or float32 [H] or [B, H].", axes="bh"
        ),
    ]
    k_scale: Annotated[
        float | Tensor | None, Option(None, "The same for k, with Hk for H.", axes="bh")
    ]
    v_scale: Annotated[float | Tensor | None, Option(None, "The same for v.", axes="bh")]
    deterministic: Annotated[
        bool,
        Option(
            False,
            "Make the backward pass give the same bits on every run, as the forward pass always "
            "does. torch.use_deterministic_algorithms(True) implies it.",
        ),
    ]
    backend: Backend


_OPTIONS = Options(AttentionOptions)
_LEARNED = [name for name, argument in _OPTIONS.arguments.items() if argument.gradient]
_INPUTS = {
    name: Argument(axes=axes, gradient=True, autocast=True)
    for name, axes in {"q": "bqh.", "k": "b.h.", "v": "b.h."}.items()
}


def new_output(
    operation: str, like: str, wide_as: str, tensors: Tensors, scalars: Scalars
) -> Tensor:
    """Has one input's shape but another's head dim, and a dtype that the caller may widen."""
    q, v, out_dtype = tensors[like], tensors[wide_as], scalars.get("out_dtype")
    if out_dtype is None and (out := _core.quick_empty_like(q, v)) is not None:
        return out
    dtype = torch.bfloat16 if q.dtype is _FP8 else q.dtype
    if out_dtype not in (None, dtype, torch.float32):
        meaning = "the dtype of q" if dtype is q.dtype else "as q is in FP8"
        raise TypeError(
            f"{operation}: out_dtype is {out_dtype!r}; expected {dtype}, {meaning}, or "
            "torch.float32"
        )
    shape = (*q.shape[:-1], v.shape[-1]) if q.dim() and v.dim() else q.shape
    return q.new_empty(size=shape, dtype=out_dtype or dtype)


def new_lse(tensors: Tensors, _: Scalars) -> Tensor:
    """[B, H, S] for a q of [B, S, H, D], and [H, T] for [T, H, D]."""
    q = tensors["q"]
    shape = tuple(q.shape)
    return q.new_empty(size=shape[:-3] + shape[-2:-1] + shape[-3:-2], dtype=torch.float32)


def _new_option_gradient(name: str, flag: str, tensors: Tensors, scalars: Scalars) -> Tensor | None:
    return new_like(tensors[name]) if scalars.get(flag) else None


def _gradients(tensors: Tensors, scalars: Scalars, wanted: Collection[str]) -> Tensors:
    if "dout" not in tensors:
        tensors["dout"] = torch.zeros_like(tensors["out"])
    scalars = {**scalars, "out_dtype": None}
    for name in _LEARNED:
        if name in wanted:
            scalars[f"wants_d{name}"] = True
    return ATTENTION_BACKWARD(tensors, scalars)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
    """A call on q, k and v alone skips the general way, which is a fifth of a tiny one's time."""
    saved, (_, _, names, _, scalars) = ctx.saved_tensors, ctx.call
    if names == ["q", "k", "v", "out", "lse"] and dout is not None and dlse is None:
        q, k, v, out, lse = saved
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        if route_of(tensors) == LAUNCH:
            dq, dk, dv = quick_like(q), quick_like(k), quick_like(v)
            _backward_kernel(tensors, scalars, {"dq": dq, "dk": dk, "dv": dv})
            return None, dq, dk, dv
    return backward_of_any(ctx, saved, (dout, dlse))


def _check_gradients(tensors: Tensors) -> None:
    if tensors["q"].dtype is _FP8:
        raise NotImplementedError(
            "fulmen.attention has no gradients for FP8 inputs, but an argument requires one. "
            "Detach it, or call it under torch.no_grad()"
        )


def _backward_kernel(tensors: Tensors, scalars: Scalars, results: Tensors) -> None:
    if torch._C._get_deterministic_algorithms():
        scalars = {**scalars, "deterministic": True}
    _core.attention_backward(tensors, scalars, results)


def readable(tensor: Tensor) -> bool:
    """Whether it has values, for a FLOP formula."""
    return not tensor.is_meta and not is_fake(tensor)


def _flops(key_products: int, value_products: int, tensors: Tensors, _: Scalars) -> int:
    """As torch counts its own attention: hidden scores too, but none between packed sequences."""
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    scores: Any = prod(q.shape[:-2]) * k.shape[-3]
    if "cu_seqlens_q" in tensors:
        starts = tensors["cu_seqlens_q"], tensors["cu_seqlens_k"]
        if all(map(readable, starts)):
            scores = int((starts[0].diff().long() * starts[1].diff()).sum())
        else:  # As if they were equally long.
            scores //= max(starts[0].shape[0] - 1, 1)
    width = key_products * q.shape[-1] + value_products * v.shape[-1]
    flops: int = 2 * scores * q.shape[-2] * width
    return flops


def _shardable(tensors: Tensors, _: Scalars) -> str:
    if "cu_seqlens_q" in tensors:
        return "h"
    return "hb" if "block_states" in tensors else "hbq"


def _for_shard(tensors: Tensors, scalars: Scalars, shards: Mapping[str, tuple[int, int]]) -> None:
    if "q" in shards:
        (index, count), rows = shards["q"], tensors["q"].shape[1]
        if "q_offset" in tensors:
            tensors["q_offset"] = tensors["q_offset"] + index * rows
        else:
            offset = scalars.get("q_offset", tensors["k"].shape[1] - count * rows)
            scalars["q_offset"] = offset + index * rows
    if "dropout_seed" in tensors:  # Or all shards would drop the same places.
        number = 0
        for index, count in shards.values():
            number = number * count + index
        tensors["dropout_seed"] = tensors["dropout_seed"] ^ number


ATTENTION = Operation(
    "attention",
    inputs=_INPUTS,
    results={
        "out": Result(partial(new_output, "attention", "q", "v"), "bqh.", saved=True),
        "lse": Result(new_lse, "bhq", saved=True),
    },
    options=_OPTIONS,
    gradients=_gradients,
    backward=_backward,
    check_gradients=_check_gradients,
    flops=partial(_flops, 1, 1),
    shardable=_shardable,
    for_shard=_for_shard,
)
ATTENTION_BACKWARD = Operation(
    "attention_backward",
    inputs={
        **_INPUTS,
        "out": Argument(axes="bqh."),
        "lse": Argument(axes="bhq"),
        "dout": Argument(axes="bqh."),
        "dlse": optional(axes="bhq"),
        **{f"wants_d{name}": Argument(type="bool", default=False) for name in _LEARNED},
    },
    results={
        **{f"d{x}": Result(partial(new_output, "attention_backward", x, x)) for x in _INPUTS},
        **{f"d{x}": Result(partial(_new_option_gradient, x, f"wants_d{x}")) for x in _LEARNED},
    },
    options=_OPTIONS,
    backward_of="attention",
    flops=partial(_flops, 3, 2),
    shardable=_shardable,
    for_shard=_for_shard,
    kernel=_backward_kernel,
)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[AttentionOptions],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
@_OPTIONS.spell_out
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax(scale * q @ k.T) @ v exactly, without storing the scores.

    Query i stands at position p = i + q_offset, and key j at j. A score is scale * q @ k.T; then
    come softcap, bias, ALiBi and the masks, in that order. A row that sees no key gives 0, an LSE
    of -inf (or its sink) and no gradient. docs/gpus.md says what GPUs other than Hopper lack.

    Args:
        q: [B, Sq, H, D], or [T, H, D] when packed. float16, bfloat16, float32 or float8_e4m3fn.
            D is at most 512.
        k: [B, Sk, Hk, D], or [Tk, Hk, D] when packed, of q's dtype. Head h reads head
            h // (H // Hk).
        v: As k, with a head dim of its own, which is at most 512.
        return_lse: Also return the natural log of each row's softmax denominator.

    Returns:
        The output, contiguous, with q's shape and v's head dim; with return_lse, also the float32
        LSE, [B, H, Sq] or [H, T]. Both are differentiable, unless the inputs are FP8.

    Example:
        >>> q, kv = torch.randn(2, 100, 8, 64), torch.randn(2, 300, 2, 64)
        >>> out, lse = fulmen.attention(q, kv, kv, causal=True, return_lse=True)
        >>> out.shape, lse.shape
        (torch.Size([2, 100, 8, 64]), torch.Size([2, 8, 100]))
    """
    tensors = {"q": q, "k": k, "v": v}
    scalars = ATTENTION.parse(options, tensors)
    if "dropout" in scalars and _drops(scalars) and "dropout_seed" not in tensors:
        tensors["dropout_seed"] = dropout_seed_on(getattr(q, "device", "cpu"))
    if not return_lse:
        return ATTENTION.out(tensors, scalars)
    results = ATTENTION(tensors, scalars)
    return results["out"], results["lse"]


@_OPTIONS.spell_out
def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the gradients of `attention`'s q, k and v, without autograd.

    Give the options of the forward pass; with `dropout`, its `dropout_seed` too. `out` and `lse`
    may have been merged over more keys than k holds, as in ring attention: dq is then these keys'
    share, and dk and dv are these queries'.

    Args:
        dout: The output's gradient, of q's dtype or float32.
        q: As for `attention`. float16, bfloat16 or float32. D is at most 512.
        k: As for `attention`.
        v: As for `attention`.
        out: The output, of q's dtype or float32.
        lse: The LSE that came with it.
        dlse: The LSE's gradient, if it has one.

    Returns:
        (dq, dk, dv), contiguous. The gradients of bias and sinks come only through autograd.

    Example:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> out, lse = fulmen.attention(q, k, v, return_lse=True)
        >>> dq, dk, dv = fulmen.attention_backward(torch.ones_like(out), q, k, v, out, lse)
        >>> round(dv.mean().item(), 4)
        1.0
    """
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
    if dlse is not None:
        tensors["dlse"] = dlse
    scalars = ATTENTION_BACKWARD.parse(options, tensors)
    if "dropout" in scalars and _drops(scalars) and "dropout_seed" not in tensors:
        raise ValueError(
            "attention_backward: dropout came without dropout_seed; expected the one that the "
            "forward pass was given"
        )
    results = ATTENTION_BACKWARD(tensors, scalars)
    return results["dq"], results["dk"], results["dv"]


def _drops(scalars: Scalars) -> bool:
    """Takes a dropout of 0 out of the call, which then fits the plain operator."""
    if scalars["dropout"] == 0:
        del scalars["dropout"]
    return "dropout" in scalars


def dropout_seed_on(device: torch.device | str) -> Tensor:
    """Draws a `dropout_seed` for `attention`.

    The draw is an ordinary random operation, so checkpointing repeats it and a CUDA graph renews it
    on each replay.

    Args:
        device: Whose generator draws it, and where it lies.

    Returns:
        int32 [4].

    Example:
        >>> x, seed = torch.randn(1, 9, 2, 16), fulmen.dropout_seed_on("cpu")
        >>> a, b = (fulmen.attention(x, x, x, dropout=0.5, dropout_seed=seed) for _ in range(2))
        >>> torch.equal(a, b)
        True
    """
    return torch.randint(-(2**31), 2**31 - 1, (4,), dtype=torch.int32, device=device)
