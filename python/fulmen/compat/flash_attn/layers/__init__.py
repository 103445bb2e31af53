"""flash_attn's layers."""
