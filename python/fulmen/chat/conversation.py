"""Checks a conversation, and puts it in the form that chat templates expect."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fulmen.chat.literals import arguments_of

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Clients and templates each know one of these."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any]


def function_of(tool: Any) -> Any:
    """Tools and calls come with or without OpenAI's wrapper."""
    return tool.get("function", tool) if isinstance(tool, Mapping) else tool


def result_as_user(result: Message, name: str | None = None) -> Message:
    """For a result that the template has no place for."""
    name = name or result.get("name")
    about = f"Result of {name}:\n" if name else ""
    return {
        "role": "user",
        "content": f"<tool_response>\n{about}{result['content']}\n</tool_response>",
    }


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a key is there, and not whether it is empty."""
    return {key: value for key, value in values.items() if value is not None}


def _is_thinking(part: object) -> bool:
    """Mistral's clients send reasoning among a message's parts."""
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _text_of(part: object, place: str, kind: str = "text") -> str:
    if isinstance(part, Mapping) and part.get("type") == kind:
        part = part.get(kind)
    if not isinstance(part, str):
        raise ValueError(f'{place} is not text; expected {{"type": "{kind}", "{kind}": ...}}')
    return part


def _read_parts(message: Message, place: str, around_thinking: tuple[str, str]) -> Message:
    """A reply's thinking is its reasoning. A system message has it as an example, in its place."""
    content, gap, thoughts = "", "", []
    for i, part in enumerate(message["content"]):
        own_place = f"{place}.content[{i}]"
        if _is_thinking(part) and message["role"] == "assistant":
            thoughts.append(_text_of(part, own_place, "thinking"))
        elif _is_thinking(part) and message["role"] == "system":
            content += _text_of(part, own_place, "thinking").join(around_thinking)
            gap = ""
        else:
            content += gap + _text_of(part, own_place)
            gap = "\n"
    return message | {"content": content} | ({"thinking": joined(*thoughts)} if thoughts else {})


def _call(call: Any, place: str, usual_id: str) -> dict[str, Any]:
    """Templates write the arguments out themselves, so they get an object and not its text."""
    function = function_of(call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TypeError(f'{place} has no name; expected {{"function": {{"name": ...}}}}')
    arguments = function.get("arguments") or {}
    arguments = arguments_of(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise TypeError(f"{place} has the arguments {arguments!r}; expected an object, or its JSON")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or usual_id, "type": "function", "function": named}


def _message(given: object, index: int, around_thinking: tuple[str, str]) -> Message:
    place = f"messages[{index}]"
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise TypeError(f'{place} has no role; expected such as {{"role": "user", "content": ...}}')
    message = _without_nulls(given)
    if message["role"] == "developer":
        message["role"] = "system"
    content = message.setdefault(
        "content", "" if message["role"] in ("assistant", "tool") else None
    )
    if isinstance(content, list | tuple):
        message = _read_parts(message, place, around_thinking)
    elif not isinstance(content, str):
        expected = "expected a string or a list of text parts"
        raise TypeError(f"{place}.content is {content!r}; {expected}")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _call(call, f"{place}.tool_calls[{i}]", f"{index:05}{i:04}")
            for i, call in enumerate(calls)
        ]
    thoughts = [message.pop(key, None) for key in REASONING_KEYS]
    thought = next(filter(None, thoughts), None)
    return message | dict.fromkeys(REASONING_KEYS, thought) if thought else message


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _whole_replies(messages: list[Message]) -> Iterator[Message]:
    """Some clients send the calls of one reply as a message each, and then all the results."""
    groups = [list(run) for _, run in itertools.groupby(messages, lambda m: m["role"])]
    for run, following in itertools.zip_longest(groups, groups[1:]):
        first = next((i for i, m in enumerate(run) if "tool_calls" in m), len(run))
        if len(parts := run[first:]) > 1 and following and following[0]["role"] == "tool":
            reply = parts[0] | {"tool_calls": [c for m in parts for c in m.get("tool_calls", ())]}
            for key in ("content", *REASONING_KEYS):
                if text := joined(*(part.get(key, "") for part in parts)):
                    reply[key] = text
            run[first:] = [reply]
        yield from run


def _pair_results(messages: Iterator[Message]) -> list[Message]:
    """Most templates pair calls and results by their order, so results are put in that order."""
    paired: list[Message] = []
    earlier: dict[str, str] = {}  # The names of all calls so far, by id.
    ranks: dict[str, int] = {}  # Those of the last reply.
    unanswered: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            calls = message.get("tool_calls", [])
            earlier |= {call["id"]: call["function"]["name"] for call in calls}
            unanswered = [call["id"] for call in calls]
            ranks = {call_id: rank for rank, call_id in reversed(list(enumerate(unanswered)))}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if call_id in earlier and call_id not in ranks:
                message = result_as_user(message, earlier[call_id])
            elif call_id in unanswered:
                unanswered.remove(call_id)
            elif unanswered and not call_id:
                named = (each for each in unanswered if earlier[each] == message.get("name"))
                message["tool_call_id"] = next(named, unanswered[0])
                unanswered.remove(message["tool_call_id"])
            elif "name" in message and not ranks:  # No call tells the template its name.
                message = result_as_user(message)
        place = len(paired)
        if message["role"] == "tool" and message.get("tool_call_id") in ranks:
            rank = ranks[message["tool_call_id"]]
            while paired[place - 1]["role"] == "tool" and rank < ranks.get(
                paired[place - 1].get("tool_call_id", ""), -1
            ):
                place -= 1
        paired.insert(place, message)
    return paired


def _without_gaps(messages: list[Message]) -> Iterator[Message]:
    """Else a template would credit a result to an earlier call that has none."""
    awaited: list[str] = []
    for message in messages:
        if message["role"] != "tool":
            awaited = [call["id"] for call in message.get("tool_calls", ())]
        elif message.get("tool_call_id") in awaited:
            while (call_id := awaited.pop(0)) != message["tool_call_id"]:
                yield {"role": "tool", "tool_call_id": call_id, "content": "(no result)"}
        yield message


def read_conversation(
    messages: object, tools: Sequence[Any] | None, around_thinking: tuple[str, str] = ("", "")
) -> Conversation:
    """`around_thinking` goes before and after each thinking part of a system message."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages is empty or not a list; expected a list of messages")
    plain_tools = []
    for i, tool in enumerate(tools or ()):
        function = function_of(tool)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise TypeError(f'tools[{i}] has no name; expected {{"function": {{"name": ...}}}}')
        function = _without_nulls(function)
        plain_tools.append({**tool, "function": function} if "function" in tool else function)
    plain = [_message(message, i, around_thinking) for i, message in enumerate(messages)]
    return Conversation([*_without_gaps(_pair_results(_whole_replies(plain)))], plain_tools)
