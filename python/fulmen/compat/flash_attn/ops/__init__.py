"""flash_attn's operations."""
