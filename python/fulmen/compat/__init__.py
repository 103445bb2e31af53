"""Other libraries' interfaces, computed by Fulmen. Each is loaded when it is first asked for."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["cuda_llm_ops", "flash_attn", "flash_attn_3", "install", "vllm"]

if TYPE_CHECKING:
    from fulmen.compat import cuda_llm_ops, flash_attn, flash_attn_3, vllm
    from fulmen.compat._install import install
else:

    def __getattr__(name: str) -> object:
        if name == "install":
            return importlib.import_module("fulmen.compat._install").install
        if name not in __all__:
            raise AttributeError(f"module 'fulmen.compat' has no attribute {name!r}")
        return importlib.import_module(f"fulmen.compat.{name}")
