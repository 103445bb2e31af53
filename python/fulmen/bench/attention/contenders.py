"""Fulmen and its peers, each behind the same interface and each at its best."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fulmen
from fulmen.bench.attention.inputs import offsets
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.attention.variation import BLOCK, variation_of
from fulmen.bench.records import DENSE, DETERMINISTIC, FULMEN, PLAIN

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Index = torch.Tensor

_NO_SUCH_OPTION = "It has no option for"
# How torch and cuDNN say that they have no kernel for a shape.
_REFUSALS = (
    "No available kernel",
    "No viable backend",
    "No execution plans",
    "No valid execution",
    _NO_SUCH_OPTION,
)


@dataclass(frozen=True)
class Contender:
    """An implementation of attention."""

    bind: Callable[[Shape, str], Attend]
    # Whether it indexes tensors as [B, H, S, D], whatever their order in memory.
    heads_first: bool = True
    # The orders in memory that may be its fastest.
    layouts: tuple[str, ...] = ("bshd",)
    # Whether every shape costs it a compilation.
    compiles: bool = False
    takes_fp8: bool = False

    def arrange(self, x: torch.Tensor, layout: str) -> torch.Tensor:
        """Turns a contiguous [B, S, H, D] tensor into what this contender takes."""
        x = self.swap_axes(x)
        return x.contiguous() if layout == "bhsd" else x

    def swap_axes(self, x: torch.Tensor) -> torch.Tensor:
        """A view that goes between Fulmen's axes and this contender's, either way."""
        return x.transpose(1, 2) if self.heads_first else x


def refusal(error: Exception, warned: list[warnings.WarningMessage]) -> str | None:
    """Why a peer declined a shape, or None if the error is something else."""
    if not any(phrase in str(error) for phrase in _REFUSALS):
        return None
    # torch warns about every backend, including those that were switched off.
    messages = (str(warning.message).partition(" (Triggered")[0] for warning in warned)
    reasons = [text for text in messages if "disabled" not in text and "not used" not in text]
    return reasons[0] if reasons else str(error)


def _require_variant(shape: Shape, *known: str) -> None:
    """A peer runs FP8 values in its own dtype."""
    if shape.variant not in ("", "fp8", "bias", "learned-bias", *known):
        raise NotImplementedError(f"{_NO_SUCH_OPTION} {shape.variant}")


def _fulmen_options(shape: Shape, device: str) -> dict[str, Any]:
    if shape.variant == "fp8":
        counts = {"q_scale": shape.heads, "k_scale": shape.kv_heads, "v_scale": shape.kv_heads}
        return {name: torch.ones(heads, device=device) for name, heads in counts.items()}
    variation = variation_of(shape, device)
    blocks = variation.blocks
    return {
        "bias": variation.bias,
        "mask": None if blocks is None else fulmen.BlockMask.from_blocks(blocks, BLOCK),
        "alibi_slopes": variation.slopes,
        "softcap": variation.softcap,
        "dropout": variation.dropout,
    }


def _bind_fulmen(shape: Shape, device: str, *, deterministic: bool = False) -> Attend:
    starts = None
    if shape.packed:
        starts = torch.tensor(offsets(shape), dtype=torch.int32, device=device)
    causal = shape.causal
    if shape.variant:
        options = _fulmen_options(shape, device)
        return functools.partial(
            fulmen.attention, causal=causal, deterministic=deterministic, **options
        )

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return fulmen.attention(
            q,
            k,
            v,
            causal=causal,
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            deterministic=deterministic,
        )

    return attend


def _bind_sdpa(shape: Shape, device: str) -> Attend:
    _require_variant(shape, "dropout")
    causal, grouped = shape.causal, shape.grouped
    variation = variation_of(shape, device)
    bias, dropout = variation.bias, variation.dropout

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, bias, dropout, causal, enable_gqa=grouped)

    return attend


def _bind_backend(backend: SDPBackend, shape: Shape, device: str) -> Attend:
    sdpa = _bind_sdpa(shape, device)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return sdpa(q, k, v)

    return attend


def _flex_mask(shape: Shape, device: str) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    def causal(_batch: Index, _head: Index, query: Index, key: Index) -> torch.Tensor:
        return query >= key

    blocks = variation_of(shape, device).blocks
    if blocks is None:
        size = (None, None, shape.length, shape.length)
        return create_block_mask(causal, *size, device) if shape.causal else None
    if shape.causal:
        raise NotImplementedError(f"{_NO_SUCH_OPTION} a causal sparse mask here")
    # Every block that is kept is listed as full, which spares it the mask function.
    counts = blocks.sum(-1, dtype=torch.int32)
    order = blocks.int().argsort(dim=-1, descending=True, stable=True).int()
    lengths = (shape.length, shape.length)
    return BlockMask.from_kv_blocks(counts * 0, order.clone(), counts, order, BLOCK, None, lengths)


def _flex_change(shape: Shape, device: str) -> Callable[..., torch.Tensor] | None:
    variation = variation_of(shape, device)
    bias, slopes, cap = variation.bias, variation.slopes, variation.softcap
    if bias is not None:
        return lambda score, _batch, head, query, key: score + bias[0, head, query, key]
    if slopes is not None:
        return lambda score, _batch, head, query, key: score - slopes[head] * (query - key).abs()
    if cap is not None:
        return lambda score, _batch, _head, _query, _key: cap * (score / cap).tanh()
    return None


def _bind_flex(shape: Shape, device: str) -> Attend:
    _require_variant(shape, "sparse", "softcap", "alibi")
    # These imports take seconds, which a run without FlexAttention is spared.
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    # Static shapes give its best kernels. The reset keeps dynamo under its recompile limit, past
    # which it would run the unfused fallback; fullgraph makes any such fallback an error.
    torch.compiler.reset()
    # A backward pass that overwrites its saved tensors can't be repeated.
    config.donated_buffer = False
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    change, mask, grouped = _flex_change(shape, device), _flex_mask(shape, device), shape.grouped

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = compiled(q, k, v, change, mask, enable_gqa=grouped)
        return out

    return attend


CONTENDERS = {
    FULMEN: Contender(_bind_fulmen, heads_first=False, takes_fp8=True),
    PLAIN: Contender(_bind_fulmen, heads_first=False),
    DENSE: Contender(_bind_fulmen, heads_first=False),
    DETERMINISTIC: Contender(
        functools.partial(_bind_fulmen, deterministic=True), heads_first=False
    ),
    "cudnn": Contender(
        functools.partial(_bind_backend, SDPBackend.CUDNN_ATTENTION), layouts=("bshd", "bhsd")
    ),
    # These two work in [B, S, H, D], and their backward passes copy anything else.
    "flash": Contender(functools.partial(_bind_backend, SDPBackend.FLASH_ATTENTION)),
    "efficient": Contender(functools.partial(_bind_backend, SDPBackend.EFFICIENT_ATTENTION)),
    "flex": Contender(_bind_flex, layouts=("bhsd",), compiles=True),
    "sdpa": Contender(_bind_sdpa, layouts=("bhsd",)),
}
