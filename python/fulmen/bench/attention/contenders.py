"""Fulmen and its peers, each behind the same interface and each at its best."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import fulmen
from fulmen.bench.attention.inputs import offsets
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.attention.variation import BLOCK, in_sight, variation_of
from fulmen.bench.inputs import DTYPES
from fulmen.bench.records import DENSE, DETERMINISTIC, FULMEN, PLAIN

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Index = torch.Tensor

# Hides a score in every dtype. Under -inf, a tile with no other score gives some kernels NaN.
_HIDDEN = -3e4
# A mask's rows start at multiples of this, or the memory-efficient kernel copies it in each call.
_MASK_ALIGNMENT = 16
# That kernel's numbers for causal masks.
_CAUSAL_FROM_FIRST_KEY, _CAUSAL_FROM_LAST_KEY = 1, 2
_MASK_VARIANTS = ("bias", "learned-bias", "padding")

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
    if shape.variant not in ("", "fp8", *_MASK_VARIANTS, *known):
        raise NotImplementedError(f"{_NO_SUCH_OPTION} {shape.variant}")


def _fulmen_options(shape: Shape, device: str) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": shape.causal}
    if shape.packed:
        starts = torch.tensor(offsets(shape), dtype=torch.int32, device=device)
        options.update(cu_seqlens_q=starts, cu_seqlens_k=starts)
    if shape.queries > shape.length:
        options.update(q_offset=shape.q_offset)
    if shape.window:
        options.update(window=(shape.window, None if shape.causal else shape.window))
    if shape.variant == "fp8":
        counts = {"q_scale": shape.heads, "k_scale": shape.kv_heads, "v_scale": shape.kv_heads}
        options.update({name: torch.ones(heads, device=device) for name, heads in counts.items()})
    elif shape.variant:
        variation = variation_of(shape, device)
        blocks = variation.blocks
        options.update(
            bias=variation.bias,
            mask=variation.unpadded
            if blocks is None
            else fulmen.BlockMask.from_blocks(blocks, BLOCK),
            alibi_slopes=variation.slopes,
            softcap=variation.softcap,
            dropout=variation.dropout,
        )
    return options


def _bind_fulmen(shape: Shape, device: str, *, deterministic: bool = False) -> Attend:
    options = _fulmen_options(shape, device)
    return functools.partial(fulmen.attention, deterministic=deterministic, **options)


def _is_causal(shape: Shape) -> bool:
    """A single query is the last token, from which the mask hides nothing."""
    return shape.causal and shape.query_length > 1


def _beyond_is_causal(shape: Shape) -> bool:
    """Whether SDPA needs the band as a tensor. Its flag starts at the first key, and is alone."""
    shifted_or_masked = shape.q_offset > 0 or shape.variant in _MASK_VARIANTS
    return bool(shape.window) or (_is_causal(shape) and shifted_or_masked)


def _additive_mask(shape: Shape, device: str, *, with_band: bool) -> torch.Tensor | None:
    """The bias or the padding, made once. `with_band` adds the causal mask and the window."""
    variation = variation_of(shape, device)
    mask, zero = variation.bias, torch.zeros((), dtype=DTYPES[shape.dtype], device=device)
    if variation.unpadded is not None:
        mask = zero.where(variation.unpadded, _HIDDEN)
    if with_band:
        rows, keys = (torch.arange(n, device=device) for n in (shape.query_length, shape.length))
        seen = in_sight(shape)(rows[None, None, :, None], keys)
        mask = (zero if mask is None else mask).where(seen, _HIDDEN)
    if mask is None or shape.length % _MASK_ALIGNMENT == 0:
        return mask
    return pad(mask, (0, -shape.length % _MASK_ALIGNMENT))[..., : shape.length]


def _bind_sdpa(shape: Shape, device: str) -> Attend:
    _require_variant(shape, "dropout")
    explicit = _beyond_is_causal(shape)
    mask = _additive_mask(shape, device, with_band=explicit)
    dropout = variation_of(shape, device).dropout
    causal = _is_causal(shape) and not explicit

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped)

    return attend


def _bind_backend(backend: SDPBackend, shape: Shape, device: str) -> Attend:
    sdpa = _bind_sdpa(shape, device)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return sdpa(q, k, v)

    return attend


def _bind_flash(shape: Shape, device: str) -> Attend:
    """Its own operator has the windows and the causal mask that SDPA would pass as a tensor."""
    if shape.variant in _MASK_VARIANTS:
        raise NotImplementedError(f"{_NO_SUCH_OPTION} a mask or a bias")
    if not _beyond_is_causal(shape):
        return _bind_backend(SDPBackend.FLASH_ATTENTION, shape, device)
    _require_variant(shape, "dropout")
    lengths, dropout = (shape.query_length, shape.length), variation_of(shape, device).dropout
    left = shape.window or -1
    window = {"window_size_left": left, "window_size_right": 0 if shape.causal else left}
    causal = shape.causal and not shape.window

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = torch.ops.aten._flash_attention_forward(
            *(x.transpose(1, 2) for x in qkv),
            None,
            None,
            *lengths,
            dropout,
            causal,
            False,
            **window,
        )[0]
        return out.transpose(1, 2)

    return attend


def _bind_efficient(shape: Shape, device: str) -> Attend:
    """It has no grouped heads, so each call repeats the keys and values, as its users do."""
    if _beyond_is_causal(shape) and not shape.window:
        attend = _bind_efficient_causal(shape, device)
    else:
        attend = _bind_backend(SDPBackend.EFFICIENT_ATTENTION, shape, device)
    group = shape.heads // shape.kv_heads

    def repeated(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2).repeat_interleave(group, dim=2).transpose(1, 2)

    return attend if group == 1 else lambda q, k, v: attend(q, repeated(k), repeated(v))


def _bind_efficient_causal(shape: Shape, device: str) -> Attend:
    """Its own operator takes a causal mask that is shifted, or beside a bias."""
    _require_variant(shape, "dropout")
    mask = _additive_mask(shape, device, with_band=False)
    if mask is not None:
        mask = mask.expand(shape.batch, shape.heads, shape.query_length, shape.length)
    causal = _CAUSAL_FROM_LAST_KEY if shape.q_offset else _CAUSAL_FROM_FIRST_KEY
    options = (mask, None, None, None, None, variation_of(shape, device).dropout)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = torch.ops.aten._efficient_attention_forward(
            *(x.transpose(1, 2) for x in qkv), *options, causal, qkv[0].requires_grad
        )[0]
        return out.transpose(1, 2)

    return attend


def _flex_mask(shape: Shape, device: str) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    variation, in_band = variation_of(shape, device), in_sight(shape)
    blocks, unpadded = variation.blocks, variation.unpadded

    def kept(batch: Index, _head: Index, query: Index, key: Index) -> torch.Tensor:
        seen = in_band(query, key)
        return seen if unpadded is None else seen & unpadded[batch, 0, 0, key]

    if blocks is None:
        if unpadded is None and not shape.causal and not shape.window:
            return None
        sequences = None if unpadded is None else shape.batch
        return create_block_mask(kept, sequences, None, shape.query_length, shape.length, device)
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
        offset = shape.q_offset
        return lambda score, _batch, head, query, key: (
            score - slopes[head] * (query + offset - key).abs()
        )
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
    "flash": Contender(_bind_flash),
    "efficient": Contender(_bind_efficient),
    "flex": Contender(_bind_flex, layouts=("bhsd",), compiles=True),
    "sdpa": Contender(_bind_sdpa, layouts=("bhsd",)),
}
