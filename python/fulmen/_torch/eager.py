"""Decides whether a call may bypass torch's dispatcher.

The dispatcher costs several times what a small kernel's launch does. Bypassing it is safe only when
it would have done nothing but autocast the inputs, record the call for autograd, and launch it.
"""

from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from fulmen._core import inspect
from fulmen._torch.options import Tensors

DISPATCH, LAUNCH, RECORD = range(3)  # As the binding's Inspection.


def route_of(tensors: Tensors) -> int:
    """LAUNCH for ordinary tensors while nothing is watching; RECORD if one needs a gradient."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    ):
        return DISPATCH
    route = inspect(tensors)
    return LAUNCH if route == RECORD and not is_grad_enabled() else route
