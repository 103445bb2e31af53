"""gpt-oss's replies, which are messages on channels:

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>ANSWER

A call is a message whose header names it, as `to=functions.NAME`, and whose text is its arguments.
"""

import re
from typing import Any

from fulmen.chat.reader import Reading, Reasoning, ReplyReader

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
# These end the reply, so they are seen only if the request goes on past its end tokens.
_LAST_TAGS = ("<|call|>", "<|return|>")

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_LONGEST_HEADER = 512


def is_harmony(template: str) -> bool:
    return f"{CHANNEL}final" in template


def with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """The template has its own name for reasoning, and refuses it beside a call's preamble."""
    if "reasoning_content" not in message or ("tool_calls" in message and message["content"]):
        return message
    return message | {"thinking": message["reasoning_content"]}


class HarmonyReader(ReplyReader):
    """Text that has no header is content, and so are the words before a call."""

    def _reply(self, reasoning: Reasoning) -> Reading[None]:
        while (header := (yield from self._header())) is not None:
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] in self._names:
                yield from self._stream_arguments(recipient[1])
            elif recipient or f"{CHANNEL}analysis" in header:  # A tool that nobody offered, too.
                yield from self._copy_until(END, "reasoning")
            else:
                yield from self._copy_until(END, "content")
            for tag in (END, *_LAST_TAGS):
                yield from self._skip(tag)
        yield from self._rest_is_content()

    def _header(self) -> Reading[str | None]:
        for opening in (START, CHANNEL, "to="):
            if (yield from self._comes(opening)):
                break
        else:
            return None
        while (length := self._text.find(MESSAGE, 0, _LONGEST_HEADER)) < 0:
            if len(self._text) >= _LONGEST_HEADER:
                return None
            if self._ended:  # It was cut off.
                self._text = ""
                return None
            yield
        return self._take(length + len(MESSAGE))
