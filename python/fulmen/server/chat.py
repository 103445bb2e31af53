"""Reads a request to /v1/chat/completions."""

from functools import partial
from typing import Any

from fulmen.chat.formats.harmony import HarmonyReader
from fulmen.chat.reader import THINK_CLOSING, THINK_OPENING, Reasoning, ReplyReader
from fulmen.llm import SamplingParams
from fulmen.server.choices import ChatChoice
from fulmen.server.errors import ApiError, blaming
from fulmen.server.fields import Fields
from fulmen.server.grammars import harmony_grammar, reply_grammar
from fulmen.server.messages import read_messages
from fulmen.server.options import SAME_NAMES, Order, read_answer_rule, read_delivery, read_sampling
from fulmen.server.sending import ChoiceList
from fulmen.server.served import Served
from fulmen.server.tools import read_tool_use, read_tools

_NOT_SUPPORTED = {
    **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template")),
    **dict.fromkeys(("functions", "function_call")),
    **dict.fromkeys(("echo", "continue_final_message", "add_special_tokens"), False),
    "modalities": ["text"],
    "verbosity": "medium",
}


def read_template_variables(fields: Fields) -> dict[str, Any]:
    variables: dict[str, Any] = {
        "add_generation_prompt": fields.flag("add_generation_prompt", default=True),
        "tools": fields.raw("tools") if read_tools(fields) else None,
    }
    given = fields.get("chat_template_kwargs", dict) or {}
    for name in ("messages", *variables):
        if name in given:
            param = f"chat_template_kwargs.{name}"
            raise ApiError(f"{param} is not allowed; use the field {name}", param)
    if (effort := fields.get("reasoning_effort", str)) is not None:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables | given


def _logprob_count(fields: Fields) -> int | None:
    count = fields.get("top_logprobs", int)
    if fields.flag("logprobs"):
        return count or 0
    if count:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return None


def _reasoning_after(prompt: str) -> Reasoning:
    """A template can open the reasoning for the model, or close it to turn it off."""
    end = prompt.rstrip()
    if end.endswith(THINK_OPENING):
        return Reasoning.BEGUN
    return Reasoning.NONE if end.endswith(THINK_CLOSING) else Reasoning.POSSIBLE


def read_chat(fields: Fields, served: Served) -> Order:
    model = served.read_name(fields)
    messages = read_messages(fields)
    options = read_sampling(fields, served.settings.max_n)
    options["logprobs"] = _logprob_count(fields)
    names = SAME_NAMES | {"prompt": "messages", "logprobs": "top_logprobs"}
    if (limit := fields.get("max_completion_tokens", int)) is not None:
        options["max_tokens"], names["max_tokens"] = limit, "max_completion_tokens"
    variables = read_template_variables(fields)
    use = read_tool_use(fields, served.call_format)
    delivery = read_delivery(fields)
    answer, blamed = read_answer_rule(fields) or (None, "tools")
    fields.only_defaults(_NOT_SUPPORTED)
    fields.refuse_others()

    with blaming("messages"):
        text = served.prompter.render(messages, variables)
        served.check_text(text, "messages", fields)
        prompt = served.prompter.encode(text)
    reasoning = _reasoning_after(text) if served.reasons else Reasoning.NONE
    if use and use.required:
        blamed = "tools"
    with blaming(blamed):
        if served.has_channels:
            source = harmony_grammar(answer, use, served.special_token)
        else:
            source = reply_grammar(answer, use, reasoning, served.special_token)

    tags = [use.format.opening] if use else []
    tags += [] if reasoning is Reasoning.NONE else [THINK_CLOSING]
    if served.has_channels or any(tag in served.tokenizer.special_tokens for tag in tags):
        options["skip_special_tokens"] = False  # The reader must see them.
    params = SamplingParams(**options)

    def new_choice(index: int) -> ChatChoice:
        reader = (HarmonyReader if served.has_channels else ReplyReader)(reasoning, use)
        return ChatChoice(index, served.spelling, params, delivery.extras, reader)

    return Order(
        model=model,
        prompts=[prompt],
        params=params,
        grammar=served.compile(source, blamed) if source else None,
        delivery=delivery,
        field_names=names,
        new_answer=partial(ChoiceList, True, new_choice),
    )
