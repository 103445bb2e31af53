"""Exact attention for PyTorch, on Hopper GPUs and on the CPU."""

import importlib
from typing import TYPE_CHECKING

from fulmen import _core
from fulmen._devices import DeviceInfo, built_backends, devices

__version__: str = _core.version()

__all__ = [
    "DeviceInfo",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "built_backends",
    "devices",
    "merge_attention",
    "paged_attention",
]

if TYPE_CHECKING:
    from fulmen._attention import attention, attention_backward, merge_attention
    from fulmen._paged import append_kv, paged_attention
else:

    def __getattr__(name: str) -> object:
        """Loads the functions that need torch when they are first asked for."""
        if name not in __all__:
            raise AttributeError(f"module 'fulmen' has no attribute {name!r}")
        paged = name in ("append_kv", "paged_attention")
        try:
            module = importlib.import_module("fulmen._paged" if paged else "fulmen._attention")
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f"fulmen.{name} needs PyTorch, which is not installed: pip install torch"
            raise ModuleNotFoundError(message, name="torch") from None
        function = globals()[name] = getattr(module, name)
        return function

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
