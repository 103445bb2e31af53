"""vLLM's `utils` package."""
