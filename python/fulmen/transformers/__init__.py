"""Importing this gives transformers the attention implementation "fulmen"."""

from transformers import AttentionInterface, AttentionMaskInterface

from fulmen.transformers._forward import attention_forward
from fulmen.transformers._masking import make_mask
from fulmen.transformers._patch import NAME, patch

__all__ = ["patch"]

AttentionInterface.register(NAME, attention_forward)
# For a name without a mask function, transformers drops the padding mask.
AttentionMaskInterface.register(NAME, make_mask)
