"""Sorts a model's text, as it comes, into reasoning, content and tool calls.

Whatever turns out not to be a call of a known tool is content.
"""

import enum
import functools
import re
import secrets
from typing import TYPE_CHECKING, Any

from fulmen.chat.literals import to_json
from fulmen.chat.scanner import CutShort, Emit, Reading, Scanner, ignore
from fulmen.chat.tools import ToolUse
from fulmen.llm.results import Part, PartKind

if TYPE_CHECKING:
    from fulmen.chat.formats.base import ReasoningFormat

_NEWLINES = re.compile(r"\n*")


class Stage(enum.Enum):
    """Where the prompt leaves the model."""

    OPEN = enum.auto()
    """It may reason first."""
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReplyReader:
    def __init__(
        self, reasoning: "ReasoningFormat | None", stage: Stage, use: ToolUse | None
    ) -> None:
        self.parts: list[Part] = []
        self._reasoning = reasoning
        self._stage = stage
        self._use = use
        self._tools = {tool.name: tool for tool in use.tools} if use else {}
        self._call_count = 0
        self._scanner = Scanner()
        self._pieces: list[tuple[Part, str]] = []
        self._reading = self._reply()

    def push(self, text: str, *, is_last: bool, is_cut: bool = False) -> list[tuple[Part, str]]:
        """The text that is now certain, with the parts that it adds to. `is_cut` says that the
        model did not end the reply itself, so a call that is still open stays unfinished."""
        scanner = self._scanner
        scanner.text += text
        scanner.ended, scanner.is_cut = is_last, is_cut
        self._pieces = []
        try:
            next(self._reading, None)
        except CutShort:  # Inside a call, whose part shows it.
            self._reading.close()
        return self._pieces

    def knows(self, name: object) -> bool:
        return isinstance(name, str) and name in self._tools

    def read_arguments(self, name: str) -> Reading[None]:
        """Begins a call, whose arguments come next."""
        assert self._use is not None
        part, emit = self._begin_call(name)
        yield from self._use.format.arguments.read(
            self._scanner, emit, self._tools[name], self._use
        )
        part.is_finished = True

    def add_call(self, name: str, arguments: dict[str, Any]) -> None:
        part, emit = self._begin_call(name)
        emit(to_json(arguments))
        part.is_finished = True

    def _begin_call(self, name: str) -> tuple[Part, Emit]:
        """A second call goes unseen where the client wants one at most."""
        part = Part("tool_call", name=name, id=f"call_{secrets.token_hex(12)}")
        self._call_count += 1
        if self._call_count > 1 and self._use and not self._use.parallel:
            return part, ignore
        self.parts.append(part)
        return part, self._emitter("tool_call")

    def _emitter(self, kind: PartKind) -> Emit:
        return functools.partial(self._emit, kind)

    def _emit(self, kind: PartKind, text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        part, pieces = self.parts[-1], self._pieces
        part.text += text
        if pieces and pieces[-1][0] is part:
            pieces[-1] = (part, pieces[-1][1] + text)
        elif text:
            pieces.append((part, text))

    def _reply(self) -> Reading[None]:
        if self._reasoning and self._stage is not Stage.ANSWER:
            opened = yield from self._scanner.skip(self._reasoning.opening)
            if opened or self._stage is Stage.REASONING:
                yield from self._thought(self._reasoning.closing)
        yield from self._text_and_calls("content")

    def _thought(self, closing: str) -> Reading[None]:
        scanner, emit = self._scanner, self._emitter("reasoning")
        yield from scanner.take(_NEWLINES)
        trigger = self._use.format.trigger if self._use else ""
        found = yield from scanner.copy_until((closing, trigger or closing), emit, trim=True)
        if found and found[0] != closing:
            # A call is a draft if the reasoning closes later. Models also forget to close it.
            start = scanner.at
            is_draft = (yield from scanner.copy_until((closing,), ignore)) or scanner.is_cut
            scanner.at = start
            if not is_draft:
                yield from self._text_and_calls("reasoning")
            found = yield from scanner.copy_until((closing,), emit, trim=True)
        if found:
            scanner.at = found.end()
            yield from scanner.take(_NEWLINES)

    def _text_and_calls(self, kind: PartKind) -> Reading[None]:
        scanner, emit = self._scanner, self._emitter(kind)
        if self._use and self._use.format.is_alone:
            yield from self._calls(self._use)
        if self._use and (trigger := self._use.format.trigger):
            # A grammar checks only the calls that have their trigger.
            bare = "" if self._use.is_enforced else self._use.format.after_trigger
            while found := (
                yield from scanner.copy_until((trigger, bare or trigger), emit, trim=True)
            ):
                if not (yield from self._calls(self._use)):
                    emit(scanner.text[scanner.at : found.end()])
                    scanner.at = found.end()
        yield from scanner.copy_rest(emit)

    def _calls(self, use: ToolUse) -> Reading[bool]:
        """Reads nothing if no call comes next."""
        scanner, calls = self._scanner, use.format
        start, earlier = scanner.at, self._call_count
        goes_on = yield from scanner.skip(calls.opening)
        while goes_on:
            count = self._call_count
            try:
                goes_on = yield from calls.read_call(scanner, self)
            except CutShort:
                if self._call_count > count:
                    raise
                break
            if goes_on:
                start = scanner.at
                yield from scanner.skip(calls.between)
        scanner.at = start
        if self._call_count == earlier:
            return False
        yield from scanner.skip(calls.closing, or_end=True)
        if not (yield from scanner.next_after(scanner.at)):
            scanner.at = len(scanner.text)
        return True
