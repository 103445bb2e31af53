"""The fields that completions and chats share. Types are checked here, ranges by the engine."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fulmen.llm import Completion, Delta, SamplingParams
from fulmen.llm.grammar import Grammar, json_rule, rule_of
from fulmen.server import settings
from fulmen.server.choices import Extras
from fulmen.server.errors import ApiError, blaming, shown, unexpected
from fulmen.server.fields import Fields, token_ids, typed

_PLAIN_OPTIONS: dict[str, type] = {
    **dict.fromkeys(("n", "max_tokens", "min_tokens", "top_k", "seed", "prompt_logprobs"), int),
    "thinking_token_budget": int,
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), float),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"), bool),
}
# They are for OpenAI's accounts and caches, and change no answer.
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_OTHER_OPTIONS = (
    *("prompt", "logprobs", "logit_bias", "stop", "stop_token_ids"),
    *("bad_words", "allowed_token_ids", "priority"),
)
SAME_NAMES = {name: name for name in (*_PLAIN_OPTIONS, *_OTHER_OPTIONS)}


@dataclass(frozen=True)
class Delivery:
    """How the answer is to be sent."""

    stream: bool
    include_usage: bool
    continuous_usage: bool
    extras: Extras


class Answer(Protocol):
    """Writes an order's completions in one API's form: as pieces of `whole` JSON, or as server-sent
    events, which are an `opening`, the deltas' `events`, and then a `closing` or a `failure`."""

    def whole(self) -> Iterator[str]: ...
    def opening(self) -> str: ...
    def events(self, deltas: list[tuple[int, Delta]]) -> str: ...
    def closing(self) -> str: ...
    def failure(self, error: ApiError) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request that is ready for the engine."""

    model: str
    prompts: list[list[int]]
    params: SamplingParams
    grammar: Grammar | None
    delivery: Delivery
    field_names: dict[str, str]
    """What the request calls each of the engine's options."""
    new_answer: "Callable[[Order, Sequence[Completion]], Answer]"
    """Each prompt has n completions, and they are numbered through."""
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    def name_of_prompt(self, index: int) -> str:
        name = self.field_names["prompt"]
        return name if len(self.prompts) == 1 else f"{name}[{index}]"

    @property
    def prompt_logprob_count(self) -> int:
        """In the answer, where each choice repeats its prompt's."""
        top = self.params.prompt_logprobs
        return 0 if top is None else sum(map(len, self.prompts)) * self.params.n * (top + 1)


def read_texts(fields: Fields, name: str, most: int) -> list[str]:
    given = fields.raw(name)
    if not isinstance(given, str | list | None):
        raise unexpected(name, given, "a string or a list of strings")
    texts: list[str] = [given] if isinstance(given, str) else given or []
    for i, text in enumerate(fields.at_most(name, texts, most)):
        param = name if text is given else f"{name}[{i}]"
        if not 0 < len(typed(text, str, param)) <= settings.LONGEST_STOP_STRING:
            raise unexpected(param, text, f"1 to {settings.LONGEST_STOP_STRING} characters")
    return texts


def _logit_bias(fields: Fields) -> dict[int, float]:
    given = fields.get("logit_bias", dict) or {}
    biases = {}
    for key, bias in fields.at_most("logit_bias", given, settings.MOST_LISTED_TOKENS).items():
        if not (key.isascii() and key.isdecimal() and len(key) < 10):
            message = f"logit_bias has the key {shown(key)}; expected a token id"
            raise ApiError(message, "logit_bias")
        biases[int(key)] = typed(bias, float, f"logit_bias.{key}")
    return biases


def read_sampling(fields: Fields, most_completions: int) -> dict[str, Any]:
    """Arguments for SamplingParams, but for `logprobs`, which the two endpoints spell apart."""
    fields.pass_over(_WITHOUT_EFFECT)
    fields.only_defaults({"use_beam_search": False})
    options: dict[str, Any] = {"n": 1}
    for name, kind in _PLAIN_OPTIONS.items():
        if (value := fields.get(name, kind)) is not None:
            options[name] = value
    if not 1 <= options["n"] <= most_completions:
        raise unexpected("n", options["n"], f"1 to {most_completions}")
    stops = token_ids(fields.get("stop_token_ids", list) or [], "stop_token_ids")
    options["stop_token_ids"] = fields.at_most("stop_token_ids", stops, settings.MOST_LISTED_TOKENS)
    if (allowed := fields.get("allowed_token_ids", list)) is not None:
        options["allowed_token_ids"] = token_ids(allowed, "allowed_token_ids")
    options["bad_words"] = read_texts(fields, "bad_words", settings.MOST_LISTED_TOKENS)
    stop = read_texts(fields, "stop", settings.MOST_STOP_STRINGS)
    return options | {"stop": stop, "logit_bias": _logit_bias(fields)}


def read_delivery(fields: Fields) -> Delivery:
    stream = fields.flag("stream")
    given = Fields(fields.get("stream_options", dict) or {}, "stream_options")
    include_usage = given.flag("include_usage")
    continuous_usage = given.flag("continuous_usage_stats")
    given.pass_over(["include_obfuscation"])
    given.refuse_others()
    extras = Extras(
        token_ids=fields.flag("return_token_ids"),
        tokens_as_ids=fields.flag("return_tokens_as_token_ids"),
        prompt_logprobs=fields.raw("prompt_logprobs") is not None,
    )
    return Delivery(stream, include_usage, include_usage and continuous_usage, extras)


def _response_format(given: Fields) -> str | None:
    kind = given.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    schema = {"type": "object"}
    if kind == "json_schema":
        given = given.inner("json_schema")
        schema = given.need("schema", dict)
    with blaming(given.path("schema")):
        return json_rule(schema, given.path("schema"))


def read_answer_rule(fields: Fields) -> tuple[str, str] | None:
    """The Lark that the answer must match, and the field that asked for it."""
    rule = None
    if fields.raw("response_format") is not None:
        rule = _response_format(fields.inner("response_format"))
    structured = fields.get("structured_outputs", dict)
    if structured is None:
        return None if rule is None else (rule, "response_format")
    if rule is not None:
        message = "structured_outputs can't be used with response_format"
        raise ApiError(message, "structured_outputs")
    with blaming("structured_outputs"):
        return rule_of(structured), "structured_outputs"
