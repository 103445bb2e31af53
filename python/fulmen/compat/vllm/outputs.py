"""What `generate` gives back."""

from dataclasses import dataclass

from fulmen.compat.vllm.lora.request import LoRARequest


@dataclass
class Logprob:
    logprob: float
    rank: int | None
    """From 1. None for a token that is not among the likeliest that were asked for."""
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    """None at the model's own end token."""

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None
    lora_request: LoRARequest | None = None
