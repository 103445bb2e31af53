"""The operations that flash_attn writes in Triton, which these don't need."""
