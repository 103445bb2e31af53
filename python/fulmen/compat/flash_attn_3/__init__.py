"""The interface of FlashAttention-3, computed by Fulmen."""

from fulmen.compat.flash_attn_3 import flash_attn_interface

__version__ = "3.0.0"

__all__ = ["flash_attn_interface"]
