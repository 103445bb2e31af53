"""Connects the binding to torch, and allocates results."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fulmen import _core
from fulmen._torch.options import Scalars, Tensors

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
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def quick_like(tensor: Tensor) -> Tensor:
    """`new_like`, for where a microsecond counts."""
    new = _core.quick_empty_like(tensor, tensor)
    return new_like(tensor) if new is None else new


def like(name: str) -> Callable[[Tensors, Scalars], Tensor]:
    """For a `Result` that has the shape and dtype of that input."""
    return lambda tensors, _: new_like(tensors[name])
