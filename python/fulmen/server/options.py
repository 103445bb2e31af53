"""The fields that the generating routes share. Types are checked here, ranges by the engine."""

from typing import Any

from fulmen.llm.grammar import json_rule, rule_of
from fulmen.server import settings
from fulmen.server.errors import ApiError, blaming, shown, unexpected
from fulmen.server.fields import Fields, token_ids, typed
from fulmen.server.order import Delivery

_PLAIN_OPTIONS: dict[str, type] = {
    **dict.fromkeys(("n", "max_tokens", "min_tokens", "top_k", "seed", "prompt_logprobs"), int),
    "thinking_token_budget": int,
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), float),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"), bool),
}
# They change no answer: they are for OpenAI's accounts and caches, or for vLLM's own machinery.
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("length_penalty", "spaces_between_special_tokens", "stream_interval", "session_id"),
)
_OTHER_OPTIONS = (
    *("prompt", "logprobs", "logit_bias", "stop", "stop_token_ids"),
    *("bad_words", "allowed_token_ids", "priority"),
)
# What a request usually calls each option that the engine's errors name.
FIELD_NAMES = {name: name for name in (*_PLAIN_OPTIONS, *_OTHER_OPTIONS)}
FIELD_NAMES["bad_words_ids"] = "bad_words"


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
    fields.only_defaults({"use_beam_search": False, "truncation_side": "left"})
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
    stream, given = fields.flag("stream"), fields.optional("stream_options")
    include_usage = given.flag("include_usage")
    continuous_usage = given.flag("continuous_usage_stats")
    given.pass_over(["include_obfuscation"])
    given.refuse_others()
    return Delivery(
        stream=stream,
        include_usage=include_usage,
        continuous_usage=include_usage and continuous_usage,
        token_ids=fields.flag("return_token_ids"),
        tokens_as_ids=fields.flag("return_tokens_as_token_ids"),
        prompt_logprobs=fields.raw("prompt_logprobs") is not None,
    )


def _read_format(given: Fields, schema_in: str | None = None) -> str | None:
    """The Lark for one of OpenAI's formats. Its schema is in the object named `schema_in`, or else
    beside its type."""
    kind = given.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    schema = {"type": "object"}
    if kind == "json_schema":
        given = given.inner(schema_in) if schema_in else given
        schema = given.need("schema", dict)
    with blaming(given.path("schema")):
        return json_rule(schema, given.path("schema"))


def read_answer_rule(fields: Fields, *own_formats: tuple[Fields, str]) -> tuple[str, str] | None:
    """The Lark that the answer must match, and the field that asked for it. `own_formats` are the
    objects and names of a route's own fields for that."""
    rules = {}
    for owner, name in (*own_formats, (fields, "response_format")):
        schema_in = "json_schema" if name == "response_format" else None
        if owner.get(name, dict) is not None and (
            rule := _read_format(owner.inner(name), schema_in)
        ):
            rules[owner.path(name)] = rule
    if (structured := fields.get("structured_outputs", dict)) is not None:
        with blaming("structured_outputs"):
            rules["structured_outputs"] = rule_of(structured)
    if not rules:
        return None
    param, rule = rules.popitem()
    if rules:
        raise ApiError(f"{param} can't be used with {min(rules)}", param)
    return rule, param
