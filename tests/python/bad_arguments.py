"""Spoils the arguments of a good call, for the tests of errors."""

import contextlib

import pytest
import torch
from cases import each

import fulmen

# An error must be the same whether or not the call passes through the dispatcher.
both_paths = each(
    "path", {"direct": contextlib.nullcontext, "dispatched": lambda: torch.device("cpu")}
)


def one(name, change):
    return lambda a: {name: change(a[name])}


def given(**arguments):
    return lambda _: arguments


def ints(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like["q"].device)


def good_arguments(target, case):
    inputs, options = case.but(heads=4, kv_heads=2, dim=16).build(target)
    return dict(zip("qkv", inputs, strict=True)) | options


def assert_refused(arguments, fault, path):
    change, error, message = fault
    arguments |= change(arguments)
    with path(), pytest.raises(error, match=f"^attention: {message}"):
        fulmen.attention(**arguments)
