"""Reads a request to /v1/chat/completions."""

from collections.abc import Sequence

from fulmen.llm import Completion
from fulmen.server.chat_completions.choice import ChatChoice, QuietChatChoice
from fulmen.server.choice_list import ChoiceList
from fulmen.server.dialogue import Dialogue
from fulmen.server.errors import ApiError, unexpected
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json
from fulmen.server.options import read_answer_rule, read_delivery, read_sampling
from fulmen.server.order import Order
from fulmen.server.served import Served
from fulmen.server.settings import MOST_MESSAGES, MOST_TOOLS

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = {"system": ["thinking"], "assistant": ["thinking", "refusal"]}
_NOT_SUPPORTED = {
    **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template")),
    **dict.fromkeys(("functions", "function_call", "documents")),
    **dict.fromkeys(("echo", "add_special_tokens"), False),
    "modalities": ["text"],
    "verbosity": "medium",
}


def _part(part: Fields, role: str) -> str | Json:
    kind = part.one_of("type", (*_TEXT_PARTS, *_OTHER_PARTS.get(role, ())))
    if kind != "thinking":
        return part.need("refusal" if kind == "refusal" else "text", str)
    if not isinstance(text := part.raw(kind), str):
        text = "".join(each.need("text", str) for each in part.each(kind, MOST_MESSAGES))
    return {"type": kind, kind: text}


def _content(message: Fields, role: str) -> str | list[str | Json]:
    content = message.raw("content")
    if isinstance(content, list):
        return [_part(part, role) for part in message.each("content", MOST_MESSAGES)]
    if content is None and role in ("assistant", "tool"):
        return message.get("refusal", str) or ""
    if not isinstance(content, str):
        raise unexpected(message.path("content"), content, "a string or a list of text parts")
    return content


def _tool_call(call: Fields) -> Json:
    call.one_of("type", ["function"], default="function")
    function = call.inner("function")
    arguments = function.raw("arguments")
    if not isinstance(arguments, dict):
        arguments = function.get("arguments", str)
    return {"id": call.get("id", str), "name": function.need("name", str), "arguments": arguments}


def _message(message: Fields) -> Json:
    """Clients send earlier answers back whole, so fields that mean nothing here are dropped."""
    role = message.one_of("role", _ROLES)
    message.only_defaults({"function_call": None, "audio": None})
    texts = ("name", "tool_call_id", "reasoning", "reasoning_content")
    return {
        "role": role,
        "content": _content(message, role),
        "tool_calls": [_tool_call(call) for call in message.each("tool_calls", MOST_TOOLS)],
        **{key: message.get(key, str) or None for key in texts},
    }


def read_dialogue(fields: Fields) -> Dialogue:
    """The fields that make the prompt."""
    if not (messages := fields.each("messages", MOST_MESSAGES)):
        raise unexpected("messages", fields.raw("messages"), "at least one message")
    dialogue = Dialogue(messages=[_message(message) for message in messages])
    for tool in fields.each("tools", MOST_TOOLS):
        tool.one_of("type", ["function"])
        function = tool.inner("function")
        dialogue.add_tool(function, "parameters")
        dialogue.tools[function.raw("name")]["function"] = tool.raw("function")  # In its own order.
    dialogue.set_effort(fields.get("reasoning_effort", str))
    dialogue.read_template_options(fields)
    return dialogue


def _read_tool_choice(fields: Fields, dialogue: Dialogue) -> None:
    if (choice := dialogue.read_tool_choice(fields)) is None:
        return
    kind = choice.one_of("type", ("function", "allowed_tools"))
    given = choice.inner(kind)
    if kind == "function":
        dialogue.force_tool(given)
    else:
        dialogue.allow_tools(
            given, [tool.inner("function") for tool in given.each("tools", MOST_TOOLS)]
        )


def _logprob_count(fields: Fields) -> int | None:
    count = fields.get("top_logprobs", int)
    if fields.flag("logprobs"):
        return count or 0
    if count:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return None


def read_chat(fields: Fields, served: Served) -> Order:
    served.read_name(fields)
    dialogue = read_dialogue(fields)
    options = read_sampling(fields, served.settings.max_n)
    options["logprobs"] = _logprob_count(fields)
    dialogue.names["logprobs"] = "top_logprobs"
    if (limit := fields.get("max_completion_tokens", int)) is not None:
        options["max_tokens"], dialogue.names["max_tokens"] = limit, "max_completion_tokens"
    _read_tool_choice(fields, dialogue)
    delivery = read_delivery(fields)
    dialogue.answer = read_answer_rule(fields)
    kind = ChatChoice if fields.flag("include_reasoning", default=True) else QuietChatChoice
    fields.only_defaults(_NOT_SUPPORTED | {"best_of": options["n"]})
    fields.refuse_others()

    def new_answer(order: Order, completions: Sequence[Completion]) -> ChoiceList:
        def new_choice(index: int) -> ChatChoice:
            return kind(index, served.spelling, order.params, delivery)

        return ChoiceList(True, new_choice, order, completions)

    return dialogue.order(fields, served, options, delivery, new_answer)
