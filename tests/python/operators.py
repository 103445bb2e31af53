"""The operators behind the public functions."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fulmen._torch.operation import OPERATIONS


class Recorder(TorchFunctionMode):
    """Notes each call of one of Fulmen's operators, as (operator, arguments)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "fulmen":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def opcheck(function, *arguments, **options):
    """Runs torch's checks on every operator that the function calls."""
    with Recorder() as recorder:
        function(*arguments, **options)
    assert recorder.calls
    for call in recorder.calls:
        torch.library.opcheck(*call)


def forbid_dispatch(monkeypatch):
    for operation in OPERATIONS.values():
        monkeypatch.setattr(operation, "operator_for", lambda *_: pytest.fail("dispatched"))


def forbid_result(monkeypatch, operation, name):
    results = OPERATIONS[operation].results
    forbidden = results[name]._replace(new=lambda *_: pytest.fail(f"{name} was allocated"))
    monkeypatch.setitem(results, name, forbidden)
