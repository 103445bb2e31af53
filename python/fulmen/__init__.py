"""Exact attention and matrix products for PyTorch, and an LLM engine built from them."""

import importlib
from typing import TYPE_CHECKING

from fulmen import _core
from fulmen._devices import DeviceInfo, built_backends, devices
from fulmen.llm import LLM, Completion, SamplingParams

__version__: str = _core.version()

__all__ = [
    "LLM",
    "BlockMask",
    "Completion",
    "DeviceInfo",
    "QuantizedWeight",
    "SamplingParams",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "built_backends",
    "compat",
    "devices",
    "dropout_seed_on",
    "gemm",
    "grouped_gemm",
    "linear",
    "merge_attention",
    "mixture_of_experts",
    "paged_attention",
    "quantize",
    "quantize_heads",
    "register_flash_attention_impl",
    "scaled_dot_product_attention",
]

_NEED_TORCH = {
    **dict.fromkeys(
        ("attention", "attention_backward", "merge_attention"), "fulmen._torch.attention"
    ),
    **dict.fromkeys(("gemm", "linear", "quantize"), "fulmen._torch.gemm"),
    **dict.fromkeys(("grouped_gemm", "mixture_of_experts"), "fulmen._torch.experts"),
    **dict.fromkeys(("append_kv", "paged_attention"), "fulmen._torch.paged"),
    "BlockMask": "fulmen._torch.block_mask",
    "QuantizedWeight": "fulmen._quantized",
    "compat": "fulmen.compat",
    "dropout_seed_on": "fulmen._torch.variant",
    "quantize_heads": "fulmen._torch.fp8",
    "register_flash_attention_impl": "fulmen._torch.torch_flash",
    "scaled_dot_product_attention": "fulmen._torch.sdpa",
}

if TYPE_CHECKING:
    from fulmen import compat
    from fulmen._quantized import QuantizedWeight
    from fulmen._torch.attention import attention, attention_backward, merge_attention
    from fulmen._torch.block_mask import BlockMask
    from fulmen._torch.experts import grouped_gemm, mixture_of_experts
    from fulmen._torch.fp8 import quantize_heads
    from fulmen._torch.gemm import gemm, linear, quantize
    from fulmen._torch.paged import append_kv, paged_attention
    from fulmen._torch.sdpa import scaled_dot_product_attention
    from fulmen._torch.torch_flash import register_flash_attention_impl
    from fulmen._torch.variant import dropout_seed_on
else:

    def __getattr__(name: str) -> object:
        """Loads what needs torch when it is first asked for."""
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'fulmen' has no attribute {name!r}")
        try:
            module = importlib.import_module(_NEED_TORCH[name])
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f"fulmen.{name} needs PyTorch, which is not installed: pip install torch"
            raise ModuleNotFoundError(message, name="torch") from None
        value = globals()[name] = module if name == "compat" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
