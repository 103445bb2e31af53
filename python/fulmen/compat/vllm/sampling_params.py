"""A request's options. Unlike Fulmen's own, they can be changed, and have fixed defaults."""

import copy
from dataclasses import dataclass, field
from typing import Any

import fulmen


@dataclass
class StructuredOutputsParams:
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False


GuidedDecodingParams = StructuredOutputsParams


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = field(default_factory=list)
    stop_token_ids: list[int] | None = field(default_factory=list)
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def for_fulmen(self, vocab_size: int, **more: Any) -> fulmen.SamplingParams:
        options = vars(self) | more
        del options["detokenize"], options["spaces_between_special_tokens"]
        if wanted := options.pop("guided_decoding") or self.structured_outputs:
            options["structured_outputs"] = vars(wanted)
        if self.seed == -1:
            options["seed"] = None
        for name in ("logprobs", "prompt_logprobs"):
            options[name] = vocab_size if options[name] == -1 else options[name]
        return fulmen.SamplingParams(**options)
