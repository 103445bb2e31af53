"""Allocates the outputs of each operation and runs it in C++. Knows nothing of autograd.

The functions that only allocate also serve as the operators' fake kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack

from fulmen import _core
from fulmen._torch.options import OPTION_COUNT, Option

_DENSE = torch.contiguous_format
_FP8 = torch.float8_e4m3fn
_SHAPE_AND_STRIDES = 2  # The binding's Likeness.
_DLPACK_CODES = {
    torch.float8_e4m3fn: 10,
    torch.float8_e4m3fnuz: 11,
    torch.float8_e5m2: 12,
    torch.float8_e5m2fnuz: 13,
}


def new_workspace(size: int, device_type: str, device_index: int) -> Tensor:
    """Scratch memory of `size` bytes."""
    return torch.empty(size, dtype=torch.uint8, device=torch.device(device_type, device_index))


def _to_dlpack(tensor: Tensor) -> tuple[object, int | None]:
    """Older releases of torch can't export FP8, so it goes as bytes, with its type code apart."""
    code = _DLPACK_CODES.get(tensor.dtype)
    return to_dlpack(tensor if code is None else tensor.view(torch.uint8)), code


def connect_torch(*, exchange_api: bool = True) -> bool:
    """Tells the binding how to reach torch. Returns whether it will use the DLPack C interface."""
    return _core.connect_torch(
        getattr(Tensor, "__dlpack_c_exchange_api__", None) if exchange_api else None,
        _to_dlpack,
        lambda gpu: torch.cuda.current_stream(gpu).cuda_stream,
        new_workspace,
        torch.get_num_threads,
    )


connect_torch()


def new_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised, contiguous tensor of the same shape."""
    return torch.empty_like(tensor, dtype=dtype, memory_format=_DENSE)


def new_output(operation: str, q: Tensor, v: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """Has q's shape but v's head dim, and a dtype that the caller may widen."""
    dtype = q.dtype
    if dtype is _FP8:
        dtype = torch.bfloat16
    if out_dtype is not None:
        if out_dtype not in (dtype, torch.float32):
            meaning = "the dtype of q" if dtype is q.dtype else "as q is in FP8"
            raise TypeError(
                f"{operation}: out_dtype is {out_dtype!r}; expected {dtype}, {meaning}, or "
                "torch.float32"
            )
        dtype = out_dtype
    if v is not q and q.dim() and v.dim():
        return torch.empty((*q.shape[:-1], v.shape[-1]), dtype=dtype, device=q.device)
    return torch.empty_like(q, dtype=dtype, memory_format=_DENSE)


def _new_real_output(operation: str, q: Tensor, v: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """As new_output for tensors that have memory, and faster: each keyword costs torch's parser."""
    if out_dtype is None and (likeness := _core.output_likeness(q, v)):
        if likeness == _SHAPE_AND_STRIDES:
            return torch.empty_like(q)
        return torch.empty_like(q, memory_format=_DENSE)
    return new_output(operation, q, v, out_dtype)


def new_lse(q: Tensor) -> Tensor:
    """[B, H, S] for [B, S, H, D] and [H, T] for [T, H, D]. Other ranks pass, for C++ to refuse."""
    shape = tuple(q.shape)
    shape = shape[:-3] + shape[-2:-1] + shape[-3:-2]
    return torch.empty(size=shape, dtype=torch.float32, device=q.device)


def new_gradients(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv."""
    return (
        new_output("attention_backward", q, q, out_dtype),
        new_like(k, out_dtype),
        new_like(v, out_dtype),
    )


def new_variant_gradients(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *arguments: Any
) -> tuple[Tensor, ...]:
    """dq, dk, dv, dbias and dsinks, from attention_variant_backward's arguments.

    An operator can't return None, so one that is not wanted is empty.
    """
    wanted, inputs = arguments[4:6], arguments[6 + OPTION_COUNT :][:2]
    further = (new_like(x) if w else q.new_empty(0) for w, x in zip(wanted, inputs, strict=True))
    return (*new_gradients(q, k, v, out_dtype), *further)


def new_merged(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The output, in fp32 when the two dtypes differ, and the LSE."""
    return new_like(out_a, None if out_a.dtype == out_b.dtype else torch.float32), new_like(lse_a)


def attention_without_lse(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, options: tuple[Option, ...]
) -> Tensor:
    """The output alone."""
    out = _new_real_output("attention", q, v, out_dtype)
    _core.attention(q, k, v, out, None, options)
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *options: Option
) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    out, lse = _new_real_output("attention", q, v, out_dtype), new_lse(q)
    _core.attention(q, k, v, out, lse, options)
    return out, lse


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_dtype: torch.dtype | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    *options: Option,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv."""
    gradients = new_gradients(q, k, v, out_dtype)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _core.attention_backward(dout, dlse, q, k, v, out, lse, gradients, options, deterministic)
    return gradients


def attention_variant_backward(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, *arguments: Any
) -> tuple[Tensor, ...]:
    """The same, and then dbias and dsinks. Two bools before the options say which are wanted."""
    out, lse, dout, dlse, wants_dbias, wants_dsinks = arguments[:6]
    dq, dk, dv, dbias, dsinks = new_variant_gradients(q, k, v, out_dtype, *arguments)
    outputs = (dq, dk, dv, dbias if wants_dbias else None, dsinks if wants_dsinks else None)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _core.attention_backward(dout, dlse, q, k, v, out, lse, outputs, arguments[6:], deterministic)
    return dq, dk, dv, dbias, dsinks


def merge_attention(*partials: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the LSE, from out_a, lse_a, out_b and lse_b."""
    merged = new_merged(*partials)
    _core.merge_attention(partials, merged)
    return merged


def merge_attention_backward(
    dout: Tensor, dlse: Tensor | None, *partials: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of out_a, lse_a, out_b and lse_b."""
    gradients = tuple(map(new_like, partials))
    _core.merge_attention_backward(dout, dlse, partials, gradients)
    return gradients


def paged_attention_without_lse(
    q: Tensor, cache: tuple[Tensor, ...], options: tuple[Option, ...]
) -> Tensor:
    """The output alone. The cache is k_pages, v_pages, page_table and lengths."""
    out = _new_real_output("paged_attention", q, cache[1], None)
    _core.paged_attention(q, cache, out, None, options)
    return out


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *options: Option,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    out, lse = _new_real_output("paged_attention", q, v_pages, None), new_lse(q)
    _core.paged_attention(q, (k_pages, v_pages, page_table, lengths), out, lse, options)
    return out, lse


def append_kv(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    q: Tensor | None,
    q_out: Tensor | None,
    *options: Option,
) -> None:
    """Writes to the pools and q_out, and counts that as torch's own in-place operations do."""
    _core.append_kv(k, v, (k_pages, v_pages, page_table, lengths), q, q_out, options)
    increment_version((k_pages, v_pages) if q_out is None else (k_pages, v_pages, q_out))
