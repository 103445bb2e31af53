"""Turns a request's input items into messages, and a reply's parts into output items."""

from typing import NamedTuple

from fulmen.chat.conversation import joined
from fulmen.chat.literals import arguments_of, to_json
from fulmen.llm.results import Part
from fulmen.server.errors import unexpected
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json
from fulmen.server.settings import MOST_MESSAGES

CUSTOM_KEY = "input"
"""Models are trained on functions, so a free-form tool is one with this single parameter."""

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class ToolKind(NamedTuple):
    """What the client calls a tool, where the model knows it by one name."""

    name: str
    namespace: str | None
    is_custom: bool


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _text(item: Fields, key: str) -> str:
    value = item.raw(key)
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise unexpected(item.path(key), value, "a string or a list of text parts")
    texts = []
    for part in item.each(key, MOST_MESSAGES):
        if (kind := part.raw("type")) not in _TEXT_PARTS:
            raise unexpected(part.path("type"), kind, '"input_text" or "output_text"')
        texts.append(part.need("refusal" if kind == "refusal" else "text", str))
    return "\n".join(texts)


def _call(item: Fields, kind: str) -> Json:
    name = full_name(item.need("name", str), item.get("namespace", str))
    call = {"id": item.need("call_id", str), "name": name}
    if kind == "function_call":
        return call | {"arguments": item.get("arguments", str)}
    return call | {"arguments": {CUSTOM_KEY: item.need("input", str)}}


def _reply_for(messages: list[Json], *, begins_one: bool) -> Json:
    """A reply comes back as several items. Its calls keep it open until their results."""
    last = messages[-1] if messages else {"role": None}
    if last["role"] != "assistant" or (begins_one and last["content"] and not last["tool_calls"]):
        messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
    return messages[-1]


def read_items(items: list[Fields]) -> list[Json]:
    messages: list[Json] = []
    for item in items:
        kind = item.one_of("type", ("message", "reasoning", *_CALLS, *_OUTPUTS), default="message")
        if kind in _CALLS:
            _reply_for(messages, begins_one=False)["tool_calls"].append(_call(item, kind))
        elif kind in _OUTPUTS:
            result = {"tool_call_id": item.need("call_id", str), "content": _text(item, "output")}
            messages.append({"role": "tool"} | result)
        elif kind == "reasoning":
            if key := next(filter(item.raw, ("content", "summary")), None):
                reply = _reply_for(messages, begins_one=True)
                reply["reasoning"] = joined(reply["reasoning"], _text(item, key))
        elif (role := item.one_of("role", _ROLES)) == "assistant":
            _reply_for(messages, begins_one=True)["content"].append(_text(item, "content"))
        else:
            messages.append({"role": role, "content": _text(item, "content")})
    return messages


def _custom_input(arguments: str) -> str:
    given = arguments_of(arguments)
    value = given[CUSTOM_KEY] if given.keys() == {CUSTOM_KEY} else given or ""
    return value if isinstance(value, str) else to_json(value)


def text_part(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def output_item(part: Part, key: str, tools: dict[str, ToolKind], status: str) -> Json:
    """`key` makes its id. It is empty while it is in progress."""
    text = "" if status == "in_progress" else part.text
    if part.kind != "tool_call":
        item = {
            "status": status,
            "content": [] if status == "in_progress" else [text_part(part, text)],
        }
        if part.kind == "reasoning":
            return {"type": "reasoning", "id": f"rs_{key}", "summary": [], **item}
        return {"type": "message", "id": f"msg_{key}", "role": "assistant", **item}
    tool = tools[part.name]
    call = {"call_id": part.id, "name": tool.name, "status": status}
    call |= {"namespace": tool.namespace} if tool.namespace else {}
    if tool.is_custom:
        return {
            "type": "custom_tool_call",
            "id": f"ctc_{key}",
            "input": _custom_input(text),
            **call,
        }
    return {"type": "function_call", "id": f"fc_{key}", "arguments": text, **call}
