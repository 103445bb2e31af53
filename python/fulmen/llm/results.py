"""What a request gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple


class TokenLogprobs(NamedTuple):
    """Natural logs of the model's own probabilities, before any sampling option."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, in falling order."""


@dataclass
class Completion:
    """One of a prompt's n completions."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """With the token that stopped it."""
    finish_reason: str | None = None
    """"stop", "length", or "error" if the logits left no token to choose. None until it ends."""
    stop_reason: str | int | None = None
    """The stop string or the token that stopped it, or why its grammar failed."""
    index: int = 0
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    prompt_logprobs: list[TokenLogprobs | None] | None = field(default=None, repr=False)
    """One for each token of the prompt. The first is None, as nothing predicts it."""
    cached_tokens: int = field(default=0, compare=False)
    """The tokens of the prompt that the prefix cache served."""
    queue_seconds: float = field(default=0.0, compare=False, repr=False)
    """How long it waited for its first step."""


class Delta(str):
    """The text that one step adds to a completion, which is empty while some is held back."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None
    """None in all but the completion's last delta."""
    completion: Completion
    """The completion that it is part of, which may be further along."""

    @property
    def text(self) -> str:
        return str(self)
