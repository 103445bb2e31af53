"""GLM-4-0414 and GLM-Z1: a call is a turn of its own, whose first line names the function."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fulmen.chat.conversation import Message
from fulmen.chat.formats.base import CallFormat
from fulmen.chat.literals import to_json
from fulmen.chat.scanner import Reading, Scanner

if TYPE_CHECKING:
    from fulmen.chat.reader import ReplyReader

_NEXT_TURN = "<|assistant|>"


class _Calls(CallFormat):
    @property
    def trigger(self) -> str:
        return _NEXT_TURN

    def read_call(self, scanner: Scanner, reader: "ReplyReader") -> Reading[bool]:
        yield from scanner.skip(_NEXT_TURN)
        return (yield from super().read_call(scanner, reader))

    def for_template(self, messages: list[Message]) -> Iterator[Message]:
        for message in messages:
            if message["role"] == "tool":
                yield {"role": "observation", "content": message["content"]}
            elif message["content"] or "tool_calls" not in message:
                yield {key: value for key, value in message.items() if key != "tool_calls"}
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                yield {"role": "assistant", "metadata": name, "content": to_json(arguments)}


CALLS = _Calls(
    parsers=("glm4",),
    sign=r"(?s)可用工具.*metadata",
    after_name="\n",
    between=_NEXT_TURN,
    is_alone=True,
)
