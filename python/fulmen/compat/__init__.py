"""Other libraries' interfaces, computed by Fulmen: `flash_attn` and `cuda_llm_ops`."""

from fulmen.compat import cuda_llm_ops, flash_attn
from fulmen.compat._install import install

__all__ = ["cuda_llm_ops", "flash_attn", "install"]
