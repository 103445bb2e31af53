"""Exact attention and matrix products for PyTorch, and an LLM engine built from them."""

import importlib
from typing import TYPE_CHECKING

from fulmen import _core
from fulmen._devices import DeviceInfo, built_backends, devices
from fulmen.llm import LLM, Completion, LoRARequest, SamplingParams

__version__: str = _core.version()

__all__ = [
    "LLM",
    "BlockMask",
    "Completion",
    "DeviceInfo",
    "LoRARequest",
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
    "gated_delta_rule",
    "gemm",
    "grouped_gemm",
    "linear",
    "merge_attention",
    "mixture_of_experts",
    "paged_attention",
    "quantize",
    "quantize_heads",
    "register_flash_attention_impl",
    "routed_experts",
    "scaled_dot_product_attention",
    "token_logprobs",
]

_NEED_TORCH = {
    name: f"fulmen.{module}"
    for module, names in {
        "_block_mask": "BlockMask",
        "_quantized": "QuantizedWeight",
        "_torch.attention": "attention attention_backward dropout_seed_on",
        "_torch.experts": "mixture_of_experts routed_experts",
        "_torch.fp8": "quantize_heads",
        "_torch.gemm": "gemm linear",
        "_torch.grouped": "grouped_gemm",
        "_torch.linear_attention": "gated_delta_rule",
        "_torch.logprobs": "token_logprobs",
        "_torch.merge": "merge_attention",
        "_torch.paged": "append_kv paged_attention",
        "_torch.quantize": "quantize",
        "_torch.sdpa": "scaled_dot_product_attention",
        "_torch.torch_flash": "register_flash_attention_impl",
        "compat": "compat",
    }.items()
    for name in names.split()
}

if TYPE_CHECKING:
    from fulmen import compat
    from fulmen._block_mask import BlockMask
    from fulmen._quantized import QuantizedWeight
    from fulmen._torch.attention import attention, attention_backward, dropout_seed_on
    from fulmen._torch.experts import mixture_of_experts, routed_experts
    from fulmen._torch.fp8 import quantize_heads
    from fulmen._torch.gemm import gemm, linear
    from fulmen._torch.grouped import grouped_gemm
    from fulmen._torch.linear_attention import gated_delta_rule
    from fulmen._torch.logprobs import token_logprobs
    from fulmen._torch.merge import merge_attention
    from fulmen._torch.paged import append_kv, paged_attention
    from fulmen._torch.quantize import quantize
    from fulmen._torch.sdpa import scaled_dot_product_attention
    from fulmen._torch.torch_flash import register_flash_attention_impl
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
