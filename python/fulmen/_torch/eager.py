"""Decides whether a call may go straight to C++.

The dispatcher costs several times what a small kernel's launch does. Skipping it is safe only when
it would have done nothing but call the kernel.
"""

from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from fulmen._torch.options import Option


def can_skip_dispatcher(
    tensors: tuple[Tensor, ...],
    index_lists: tuple[Option, ...] = (),
    optional: tuple[Option, ...] = (),
) -> bool:
    """Whether these are ordinary tensors that need no gradient, and nothing is watching."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_any_autocast_enabled()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    ):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return False
        if (tensor.requires_grad and is_grad_enabled()) or tensor.is_neg():
            return False
    for other in optional:
        if other is not None and (
            (type(other) is not Tensor and type(other) is not Parameter)
            or (other.requires_grad and is_grad_enabled())
            or other.is_neg()
        ):
            return False
    for index_list in index_lists:
        if index_list is not None and type(index_list) is not Tensor:
            return False
    return tensor.is_cuda or tensor.is_cpu
