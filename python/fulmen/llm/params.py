"""A request's options. The engine checks most of them, when the request is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to complete a prompt. Sampling options left as None follow generation_config.json."""

    n: int = 1
    """How many completions to make."""
    max_tokens: int | None = None
    """By default, what the context and the cache have room for."""
    min_tokens: int = 0
    """Nothing stops a completion before it has this many tokens."""

    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """0 and -1 keep all tokens."""
    top_p: float | None = None
    """Keeps the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Keeps the tokens with at least this share of the likeliest one's probability."""
    seed: int | None = None
    """Any integer. Without one, the engine gives the request a seed."""

    repetition_penalty: float | None = None
    """Above 1, it discourages the tokens that the prompt or the completion has."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the completion has it."""
    presence_penalty: float = 0.0
    """Subtracted once from the logit of each token that the completion has."""
    logit_bias: Mapping[int, float] | None = None
    """Added to logits. -inf bans a token."""
    bad_words: Sequence[str] | None = None
    """Texts whose tokens never come in a row, with a space before them or without."""
    allowed_token_ids: Sequence[int] | None = None
    """No other token is chosen."""
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, the model is made to close it."""
    structured_outputs: Mapping[str, object] | None = None
    """What the text must match: one of {"json": schema}, {"regex": pattern}, {"choice": strings},
    {"grammar": Lark or GBNF source} and {"json_object": True}."""

    stop: str | Sequence[str] | None = None
    """The text ends before the first of these to appear."""
    stop_token_ids: Sequence[int] | None = None
    """Tokens that end a completion, beside the model's own."""
    ignore_eos: bool = False
    """Goes on past the model's end tokens."""
    include_stop_str_in_output: bool = False
    """Keeps the stop string or the stop token in the text."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text."""

    logprobs: int | None = None
    """Asks for each token's log-probability, and for those of this many of the likeliest."""
    prompt_logprobs: int | None = None
    """As `logprobs`, for the prompt's tokens."""
    draft_logprobs: int | None = None
    """As `logprobs`, for each draft, by the drafter that made it."""

    truncate_prompt_tokens: int | None = None
    """Keeps a prompt's last tokens: this many, or with -1 as many as leave room for max_tokens."""
    priority: int = 0
    """Lower goes first."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if they have the same salt."""

    def stop_strings(self) -> list[str]:
        """Internal: `stop` as a checked list."""
        stop = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) for text in stop):
            raise TypeError(f"stop is {self.stop!r}; expected a string or a list of strings")
        if "" in stop:
            raise ValueError("stop has an empty string; expected at least one character in each")
        return list(stop)


def unsigned_seed(seed: int | None) -> int | None:
    """Any integer is a seed, and its low 64 bits count."""
    return seed % 2**64 if isinstance(seed, int) else seed
