"""Ways to say the same conversation to a template that would drop or refuse a part of it.

None loses any text, and each leaves alone a conversation that doesn't have what it repairs.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from fulmen.chat.conversation import (
    REASONING_KEYS,
    Conversation,
    Message,
    function_of,
    joined,
    result_as_user,
)
from fulmen.chat.formats.base import CallFormat
from fulmen.chat.literals import to_json

Repair = Callable[[list[Message]], Iterable[Message]]


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _is_turn(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def with_tools_as_text(conversation: Conversation, calls: CallFormat) -> Conversation:
    """Describes the tools in the system message, and shows how to call one."""
    messages, tools = conversation
    if not tools:
        return conversation
    listed = "\n".join(to_json(function_of(tool)) for tool in tools)
    example = calls.write([("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    text = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    first = messages[0] | {"content": joined(messages[0]["content"], text)}
    return Conversation([first, *messages[1:]], [])


def speaker_of(message: Message) -> object:
    """Who says the message's text, if it names them. A result's name is that of its function."""
    return message.get("name") if message["role"] != "tool" and message["content"].strip() else None


def names_as_text(messages: list[Message], after_reasoning: str) -> Iterator[Message]:
    """As in a transcript. A model imitates its earlier turns, so those are named only where their
    speaker changes, and after the reasoning, which a template may cut."""
    assistant = None
    for message in messages:
        if name := speaker_of(message):
            message, content = _without(message, "name"), message["content"]
            start, is_new = 0, True
            if message["role"] == "assistant":
                is_new, assistant = name != assistant, name
                if after_reasoning and after_reasoning in content:
                    start = len(content) - len(content.partition(after_reasoning)[2].lstrip())
            if is_new and not content.startswith(f"{name}:", start):
                message["content"] = f"{content[:start]}{name}: {content[start:]}"
        yield message


def calls_as_text(messages: list[Message], calls: CallFormat) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            text = calls.write([(each["name"], each["arguments"]) for each in functions])
            content = "\n".join(filter(None, (message["content"], text)))
            message = _without(message, "tool_calls") | {"content": content}
        yield message


def results_as_user(messages: list[Message]) -> Iterator[Message]:
    return (result_as_user(m) if m["role"] == "tool" else m for m in messages)


def one_system_message(messages: list[Message]) -> Iterator[Message]:
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if leading:
        yield leading[0] | {"content": joined(*(message["content"] for message in leading))}
    yield from messages[len(leading) :]


def late_system_as_user(messages: list[Message]) -> Iterator[Message]:
    """They stay where they are. Moving them to the top would also spoil the prefix cache."""
    is_late = False
    for message in messages:
        is_system = message["role"] == "system"
        yield message | {"role": "user"} if is_system and is_late else message
        is_late |= not is_system


def system_as_user(messages: list[Message]) -> Iterator[Message]:
    return (m | {"role": "user"} if m["role"] == "system" else m for m in messages)


def no_empty_replies(messages: list[Message]) -> Iterator[Message]:
    return (m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m)


def stray_results_as_user(messages: list[Message]) -> Iterator[Message]:
    """Those that don't directly follow their calls."""
    awaited: list[str] = []
    for message in messages:
        if message["role"] != "tool":
            awaited = [call["id"] for call in message.get("tool_calls", ())]
        elif message.get("tool_call_id") in awaited:
            awaited.remove(message["tool_call_id"])
        else:
            message = result_as_user(message)
        yield message


def content_apart_from_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield _without(message, "tool_calls")
            message = _without(message, *REASONING_KEYS) | {"content": ""}
        yield message


def content_as_reasoning(messages: list[Message]) -> Iterator[Message]:
    """gpt-oss has one place before a call, for reasoning, which it empties once it has answered."""
    answers = (i for i, m in enumerate(messages) if m["role"] == "assistant" and _is_turn(m))
    answered = max(answers, default=0)
    yield from content_apart_from_calls(messages[:answered])
    for message in messages[answered:]:
        if "tool_calls" in message and message["content"]:
            content = joined(message.get("reasoning", ""), message["content"])
            message = _without(message, *REASONING_KEYS) | {"content": content}
        yield message


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call becomes a message, which its result follows."""
    waiting: list[Message] = []
    for message in messages:
        is_result = message["role"] == "tool"
        while waiting:
            yield (call := waiting.pop(0))
            if is_result and call["tool_calls"][0]["id"] == message.get("tool_call_id"):
                break
        if calls := message.get("tool_calls"):
            waiting = [message | {"tool_calls": calls[:1]}]
            waiting += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
        else:
            yield message
    yield from waiting


def _short_id(call_id: object) -> str:
    text = str(call_id)
    if re.fullmatch("[A-Za-z0-9]{9}", text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def short_ids(messages: list[Message]) -> Iterator[Message]:
    """Mistral's have nine letters or digits."""
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        if message["role"] == "tool":
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
        yield message


def user_first(messages: list[Message]) -> Iterator[Message]:
    start = len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))
    yield from messages[:start]
    if start == len(messages) or messages[start]["role"] != "user":
        yield {"role": "user", "content": ""}
    yield from messages[start:]


def take_turns(messages: list[Message]) -> Iterator[Message]:
    """Joins the messages of one side, and lets the other say nothing where calls lie between."""
    due = "user"
    groups = itertools.groupby(messages, lambda message: _is_turn(message) and message["role"])
    for index, (role, group) in enumerate(groups):
        run = list(group)
        is_early = role != due if role else due == "user" and any("tool_calls" in m for m in run)
        if is_early:
            # Mistral's templates refuse an empty reply, and find the last of the user's messages
            # by comparing them.
            yield {"role": due, "content": " " * (due == "assistant"), "index": index}
            due = "assistant" if due == "user" else "user"
        if role:
            yield run[0] | {"content": joined(*(message["content"] for message in run))}
            due = "assistant" if due == "user" else "user"
        else:
            yield from run


USUAL: list[Repair] = [
    *(one_system_message, late_system_as_user, system_as_user, no_empty_replies),
    *(stray_results_as_user, content_as_reasoning, content_apart_from_calls, one_call_each),
    *(short_ids, user_first),
]
"""In the order in which they apply. `take_turns` comes last."""
HEAVY: list[Repair] = [system_as_user, content_apart_from_calls, content_as_reasoning]
"""These change the most, so lighter ones are preferred where they do as well."""
