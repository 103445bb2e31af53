"""What the tests of the drop-ins share."""

import contextlib
from unittest import mock

import torch
from accuracy import Expected

from fulmen import _core


def check_against(options, function, q, k, v):
    """Holds function(q, k, v) and its gradients to attention with these options."""
    __tracebackhide__ = True
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves)
    dout = torch.randn_like(out)
    expected = Expected(q, k, v, dout, **options)
    expected.check(out=out)
    expected.check_gradients(torch.autograd.grad(out, leaves, dout))


@contextlib.contextmanager
def kernel_calls(name="attention"):
    """Yields the list of calls that reach this function of the C++ module."""
    with mock.patch.object(_core, name, wraps=getattr(_core, name)) as function:
        yield function.call_args_list


def assert_not_copied(call, tensors, names="qkv"):
    """The kernel got the memory of these tensors, under these names."""
    __tracebackhide__ = True
    for name, tensor in zip(names, tensors, strict=True):
        given = call.args[0][name]
        assert given.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr(), name
