"""Fulmen as an implementation of torch's own flash attention operators.

Each function below has the arguments of the aten operator that it replaces. Its results have the
strides that torch's shape functions promise, which compiled code relies on.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from fulmen._torch.attention import attention, attention_backward, dropout_seed_on
from fulmen._torch.paged import paged_attention


def register_flash_attention_impl() -> None:
    """Lets torch.nn.attention.activate_flash_attention_impl("fulmen") choose Fulmen."""
    register = getattr(torch.nn.attention, "register_flash_attention_impl", None)
    if register is None:
        raise RuntimeError(
            f"register_flash_attention_impl: torch {torch.__version__} has no registry of flash "
            "attention implementations; call fulmen.scaled_dot_product_attention instead"
        )
    register("fulmen", register_fn=_Override)


class _Override:
    """Replaces torch's kernels until `remove` is called."""

    def __init__(self) -> None:
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _KERNELS.items():
                if hasattr(torch.ops.aten, name):
                    for device in ("CPU",) if "for_cpu" in name else ("CPU", "CUDA"):
                        self.library.impl(name, kernel, device)

    def remove(self) -> None:
        self.library._destroy()


def _laid_out_as(model: Tensor, result: Tensor) -> Tensor:
    if result.shape != model.shape or result.stride() == model.stride():
        return result
    promised = torch.empty_like(model)  # Has no gaps where the model, a slice, has.
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _swap_heads_and_rows(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _window(left: int | None, right: int | None) -> list[int | None]:
    return [None if bound is None or bound < 0 else bound for bound in (left, right)]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    paged = block_table is not None
    for refused, what in (
        (return_debug_mask, "return_debug_mask"),
        (alibi_slopes is not None, "alibi_slopes, which torch's backward operator is not given"),
        (paged != (seqused_k is not None), "one of seqused_k and block_table without the other"),
        (paged and dropout_p != 0, "dropout_p with block_table"),
        (not paged and (num_splits or 0) > 1, "num_splits above 1 without block_table"),
    ):
        if refused:
            raise NotImplementedError(f"Fulmen's flash attention for torch does not support {what}")
    options: dict[str, Any] = {
        "causal": is_causal,
        "scale": scale,
        "window": _window(window_size_left, window_size_right),
        "cu_seqlens_q": cum_seq_q,
    }
    # torch keeps these 16 bytes for the backward pass, which reads them only with dropout.
    seed = dropout_seed_on(query.device) if dropout_p else query.new_empty(4, dtype=torch.int32)
    if block_table is not None and seqused_k is not None:
        options["batch_invariant"] = bool(num_splits)
        cache = (key, value, block_table, seqused_k)
        out, lse = paged_attention(query, *cache, return_lse=True, **options)
    else:
        options |= {"cu_seqlens_k": cum_seq_k, "dropout": dropout_p, "dropout_seed": seed}
        out, lse = attention(query, key, value, return_lse=True, **options)
    unused = query.new_empty((), dtype=torch.uint64)
    return _laid_out_as(query, out), lse, seed.view(torch.uint64), unused, query.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **options)
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = (query, key, value)
    gradients = attention_backward(
        grad_out,
        *inputs,
        out,
        logsumexp,
        dlse=grad_logsumexp,
        causal=is_causal,
        scale=scale,
        window=_window(window_size_left, window_size_right),
        cu_seqlens_q=cum_seq_q,
        cu_seqlens_k=cum_seq_k,
        dropout=dropout_p,
        dropout_seed=rng_state.view(torch.int32) if dropout_p else None,
    )
    return tuple(map(_laid_out_as, inputs, gradients))


def _heads_first_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    q, k, v = _swap_heads_and_rows(query, key, value)
    lengths = (q.shape[1], k.shape[1])
    out, lse, *rest = _forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return (out.transpose(1, 2), lse, None, None, *lengths, *rest)


def _heads_first_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    swapped: list[Any] = [*_swap_heads_and_rows(*arguments[:5]), *arguments[5:]]
    return tuple(_swap_heads_and_rows(*_backward(*swapped, **options)))


def _cpu_options(
    dropout_p: float, is_causal: bool, attn_mask: Tensor | None = None, scale: float | None = None
) -> dict[str, Any]:
    if dropout_p:
        raise NotImplementedError("torch's flash attention operator for the CPU has no dropout")
    # Unlike the GPU's operators, these align a causal mask at the top left.
    return {"causal": is_causal, "q_offset": 0, "bias": attn_mask, "scale": scale}


def _cpu_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    q, k, v = _swap_heads_and_rows(query, key, value)
    out, lse = attention(q, k, v, return_lse=True, **_cpu_options(dropout_p, is_causal, **keywords))
    return _laid_out_as(query, out.transpose(1, 2)), lse.mT.contiguous().mT


def _cpu_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    dout, q, k, v, out = _swap_heads_and_rows(grad_out, query, key, value, out)
    options = _cpu_options(dropout_p, is_causal, **keywords)
    gradients = attention_backward(dout, q, k, v, out, logsumexp, **options)
    return tuple(_swap_heads_and_rows(*gradients))


_KERNELS: dict[str, Callable[..., object]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _heads_first_forward,
    "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _cpu_backward,
}
