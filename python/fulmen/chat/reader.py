"""Sorts a model's text, as it comes, into reasoning, content and tool calls.

The reader is a generator that yields when it needs more text, so what it finds doesn't depend on
how the text was cut. Whatever turns out not to be a call of a known tool is content.
"""

import enum
import json
import re
import secrets
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

from fulmen.server.tools import PYTHON_TAG, ToolUse

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"

# A call that begins so has its arguments streamed. Any other is read once it is whole.
_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]{1,128})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)

T = TypeVar("T")
Reading = Generator[None, None, T]


class Reasoning(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()
    BEGUN = enum.auto()
    """The prompt ends with the opening tag."""


@dataclass
class CallPart:
    """Only a call's first part has its id and its name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class _ObjectScanner:
    """Finds where a JSON object ends, in text that comes in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False
        self.ended = False

    def length_in(self, text: str) -> int:
        for i, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.ended = True
                    return i + 1
        return len(text)


def _whole_call(text: str) -> tuple[object, str]:
    """The name, which is None if the text is no call, and the arguments."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return call.get("name"), json.dumps(arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    return None, ""


class ReplyReader:
    def __init__(self, reasoning: Reasoning, use: ToolUse | None) -> None:
        self.call_count = 0
        self._use = use
        self._names = [tool.name for tool in use.tools] if use else []
        self._text = ""  # What has come and is not yet sorted.
        self._ended = False
        self._parts = Parts()
        self._reading = self._reply(reasoning)

    def push(self, text: str, *, is_last: bool) -> Parts:
        """What is now certain."""
        self._text += text
        self._ended = is_last
        self._parts = Parts()
        next(self._reading, None)
        return self._parts

    def _reply(self, reasoning: Reasoning) -> Reading[None]:
        if reasoning is not Reasoning.NONE:
            opened = yield from self._skip(THINK_OPENING)
            if opened or reasoning is Reasoning.BEGUN:
                yield from self._skip_space()
                yield from self._copy_until(THINK_CLOSING, "reasoning")
                yield from self._skip(THINK_CLOSING)
                yield from self._skip_space()
        if self._use and self._use.format.opening:
            yield from self._tagged_calls(self._use.format.opening, self._use.format.closing)
        elif self._use:
            yield from self._skip(PYTHON_TAG)
            while (yield from self._call("")):
                yield from self._skip(";")
                yield from self._skip_space()
        yield from self._rest_is_content()

    def _rest_is_content(self) -> Reading[None]:
        while True:
            self._parts.content += self._take(len(self._text))
            yield

    def _tagged_calls(self, opening: str, closing: str) -> Reading[None]:
        while (yield from self._copy_until(opening, "content")):
            if (yield from self._call(self._take(self._text.index(opening) + len(opening)))):
                yield from self._skip(closing)
                if not (yield from self._comes(opening)) and not self._text.strip():
                    self._text = ""

    def _call(self, before: str) -> Reading[bool]:
        """If no call comes, `before` and what was read are content."""
        if not (yield from self._comes("{")):
            self._parts.content += before
            return False
        before += self._take(self._text.index("{"))
        scanner, read = _ObjectScanner(), 0
        while True:
            read += scanner.length_in(self._text[read:])
            if (head := _HEAD.match(self._text)) and head[1] in self._names:
                self._take(head.end())
                yield from self._stream_arguments(head[1])
                return True
            if scanner.ended or self._ended:
                break
            yield
        text = self._take(read)
        name, arguments = _whole_call(text)
        if name not in self._names:
            self._parts.content += before + text
            return False
        if self._begin_call(str(name)):
            self._parts.calls[-1].arguments = arguments
        return True

    def _stream_arguments(self, name: str) -> Reading[None]:
        is_wanted = self._begin_call(name)
        scanner, rest = _ObjectScanner(), _ObjectScanner()
        while True:
            text = self._take(scanner.length_in(self._text))
            if text and is_wanted:
                if not self._parts.calls:
                    self._parts.calls.append(CallPart(self.call_count - 1))
                self._parts.calls[-1].arguments += text
            if scanner.ended or self._ended:
                break
            yield
        # The call's own object may have more members, or lack its closing brace.
        if (yield from self._comes(",")) or (yield from self._comes("}")):
            rest.length_in("{")
            self._take(rest.length_in(self._text))
            while not rest.ended and not self._ended:
                yield
                self._take(rest.length_in(self._text))

    def _begin_call(self, name: str) -> bool:
        """False for a second call where the client wants one at most."""
        if self.call_count and self._use and not self._use.parallel:
            return False
        call_id = f"call_{secrets.token_hex(12)}"
        self._parts.calls.append(CallPart(self.call_count, id=call_id, name=name))
        self.call_count += 1
        return True

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _comes(self, text: str) -> Reading[bool]:
        """Whether it is next, after any white space."""
        while len(ahead := self._text.lstrip()) < len(text):
            if self._ended or not text.startswith(ahead):
                return False
            yield
        return ahead.startswith(text)

    def _skip(self, text: str) -> Reading[bool]:
        if found := (yield from self._comes(text)):
            self._text = self._text.lstrip().removeprefix(text)
        return found

    def _skip_space(self) -> Reading[None]:
        self._text = self._text.lstrip()
        while not self._text and not self._ended:
            yield
            self._text = self._text.lstrip()

    def _copy_until(self, tag: str, part: str) -> Reading[bool]:
        """Stops before the tag and the white space that leads up to it. False if it never comes."""
        while True:
            place = self._text.find(tag)
            if place >= 0:
                certain = len(self._text[:place].rstrip())
            elif self._ended:
                certain = len(self._text)
            else:
                start = self._text.rfind(tag[0], -len(tag))
                may_be_tag = start >= 0 and tag.startswith(self._text[start:])
                certain = len((self._text[:start] if may_be_tag else self._text).rstrip())
            setattr(self._parts, part, getattr(self._parts, part) + self._take(certain))
            if place >= 0 or self._ended:
                return place >= 0
            yield
