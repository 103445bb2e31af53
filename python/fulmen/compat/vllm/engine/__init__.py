"""vLLM's `engine` package."""
