"""gpt-oss's replies, which are messages on channels:

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>ANSWER

A call is a message whose header names it, as `to=functions.NAME`, and whose text is its arguments.
"""

import re

from fulmen.chat.formats.base import CallFormat, ReasoningFormat
from fulmen.chat.literals import arguments_of
from fulmen.chat.reader import ReplyReader, Stage
from fulmen.chat.scanner import Reading, ignore
from fulmen.llm.results import PartKind

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_SIGN = r"<\|channel\|>final"

REASONING = ReasoningFormat(
    parsers=("openai_gptoss",),
    sign=_SIGN,
    opening=f"{_CHANNEL}analysis{_MESSAGE}",
    closing=f"{_END}{_START}assistant",
    before_answer=f"{_CHANNEL}final{_MESSAGE}",
    efforts=("low", "medium", "high"),
)
CALLS = CallFormat(
    parsers=("openai",),
    sign=_SIGN,
    before_name=f"{_CHANNEL}commentary to=functions.",
    after_name=f" <|constrain|>json{_MESSAGE}",
    is_alone=True,
)


class HarmonyReader(ReplyReader):
    """Text that has no header is content, and so are the words before a call."""

    def _reply(self) -> Reading[None]:
        scanner = self._scanner
        if self._stage is not Stage.OPEN:
            yield from self._message("content" if self._stage is Stage.ANSWER else "reasoning")
        while (header := (yield from self._header())) is not None:
            recipient = _RECIPIENT.search(header)
            if recipient and self.knows(recipient[1]):
                yield from self._call(recipient[1])
            elif recipient or f"{_CHANNEL}analysis" in header:  # A tool that nobody offered, too.
                yield from self._message("reasoning")
            else:
                yield from self._message("content")
        yield from scanner.copy_rest(self._emitter("content"))

    def _call(self, name: str) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.skip("{")):
            yield from self.read_arguments(name)
        else:
            start = scanner.at
            yield from scanner.copy_until((_END,), ignore)
            scanner.check_cut()
            self.add_call(name, arguments_of(scanner.text[start : scanner.at].strip()))
        yield from scanner.skip(_END)

    def _message(self, kind: PartKind) -> Reading[None]:
        emit = self._emitter(kind)
        if self.parts and self.parts[-1].kind == kind:
            emit("\n")
        if end := (yield from self._scanner.copy_until((_END,), emit)):
            self._scanner.at = end.end()

    def _header(self) -> Reading[str | None]:
        scanner = self._scanner
        start = scanner.at
        for opening in (_START, _CHANNEL, "to="):
            if (yield from scanner.match(opening, start)):
                break
        else:
            return None
        if end := (yield from scanner.copy_until((_MESSAGE,), ignore)):
            scanner.at = end.end()
            return scanner.text[start : end.start()]
        if not scanner.is_cut and opening == "to=":
            scanner.at = start
        return None
