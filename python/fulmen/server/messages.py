"""Checks OpenAI's messages, and puts them in the form that chat templates expect."""

from typing import Any

from fulmen.server.body import parse_object
from fulmen.server.errors import unexpected
from fulmen.server.fields import Fields
from fulmen.server.settings import MOST_MESSAGES, MOST_TOOLS

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _content(message: Fields, role: str) -> str:
    content = message.raw("content")
    if isinstance(content, list):
        texts = []
        for part in message.each("content", MOST_MESSAGES):
            part.one_of("type", ["text"])
            texts.append(part.need("text", str))
        return "".join(texts)
    if content is None and role == "assistant":
        return ""
    if not isinstance(content, str):
        raise unexpected(message.path("content"), content, "a string or a list of text parts")
    return content


def _tool_call(call: Fields) -> dict[str, Any]:
    """Templates write the arguments out as JSON, so they must get an object and not its text."""
    call.one_of("type", ["function"], default="function")
    function = call.inner("function")
    arguments = function.raw("arguments")
    if not isinstance(arguments, dict):
        text = function.get("arguments", str) or "{}"
        arguments = parse_object(text, function.path("arguments"))
    named = {"name": function.need("name", str), "arguments": arguments}
    return {"id": call.get("id", str) or "", "type": "function", "function": named}


def _message(message: Fields) -> dict[str, Any]:
    """Clients send earlier answers back whole, so fields that mean nothing here are dropped."""
    role = message.one_of("role", _ROLES)
    optional = {
        "name": message.get("name", str),
        "tool_call_id": message.get("tool_call_id", str),
        "reasoning_content": message.get("reasoning", str) or message.get("reasoning_content", str),
        "tool_calls": [_tool_call(call) for call in message.each("tool_calls", MOST_TOOLS)],
    }
    plain = {"role": "system" if role == "developer" else role, "content": _content(message, role)}
    # Templates ask whether a key is there, and not whether it is empty.
    return plain | {key: value for key, value in optional.items() if value}


def read_messages(fields: Fields) -> list[dict[str, Any]]:
    messages = fields.each("messages", MOST_MESSAGES)
    if not messages:
        raise unexpected("messages", fields.raw("messages"), "at least one message")
    return [_message(message) for message in messages]
