"""vLLM's `lora` package."""
