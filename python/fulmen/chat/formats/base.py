"""What a format declares. One declaration serves to read calls, to write them, and for grammars."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fulmen.chat.arguments import JsonObject
from fulmen.chat.conversation import Message
from fulmen.chat.lark import TAG, first_tag
from fulmen.chat.literals import LiteralReader, arguments_of
from fulmen.chat.scanner import Reading, Scanner, ignore

if TYPE_CHECKING:
    from fulmen.chat.reader import ReplyReader

NAME = re.compile(r"[\w.:/-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True, kw_only=True)
class Format:
    parsers: tuple[str, ...]
    """Its names on the command line, which are vLLM's."""
    sign: str
    """A pattern that only its families' templates have."""

    @property
    def tags(self) -> set[str]:
        """The parts of its markup that may be tokens."""
        markup = {**vars(self), "sign": ""}
        return {tag for text in markup.values() if type(text) is str for tag in TAG.findall(text)}


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    """Reasoning comes first in a reply, between `opening` and `closing`."""

    opening: str
    closing: str
    before_answer: str = ""
    efforts: tuple[str, ...] = ()
    """The levels of `reasoning_effort` that its models know, if their templates take any word."""


@dataclass(frozen=True, kw_only=True)
class CallFormat(Format):
    """Calls are `opening`, one or more with `between` them, and `closing`. A call is `before_name`,
    its name, `after_name`, its arguments, and `after`."""

    opening: str = ""
    before_name: str = ""
    after_name: str = ""
    arguments: JsonObject = field(default_factory=JsonObject)
    after: str = ""
    between: str = ""
    closing: str = ""
    is_alone: bool = False
    """Whether the model is trained to make a call the whole of its answer. Such a call needs no
    `trigger`."""
    after_trigger: str = ""
    """If its models often leave out the `trigger`, the markup that then begins a call."""

    @property
    def trigger(self) -> str:
        """The tag at which calls begin, anywhere in an answer. It may be empty."""
        return first_tag(self.opening + self.before_name)

    @property
    def tags(self) -> set[str]:
        markup = (text for text in vars(self.arguments).values() if isinstance(text, str))
        return super().tags | {tag for text in markup for tag in TAG.findall(text)}

    def for_template(self, messages: list[Message]) -> Iterable[Message]:
        """The messages, with calls and results under the keys that its templates read."""
        return messages

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        texts = (
            self.before_name + name + self.after_name + self.arguments.write(given) + self.after
            for name, given in calls
        )
        return self.opening + self.between.join(texts) + self.closing

    def read_call(self, scanner: Scanner, reader: "ReplyReader") -> Reading[bool]:
        """False if no call of a known tool comes next."""
        if self.after_trigger:
            yield from scanner.skip(self.trigger)
        if not (yield from scanner.skip(self.after_trigger or self.before_name)):
            return False
        name = yield from self.read_name(scanner)
        markup = self.after_name + self.arguments.opening
        if not reader.knows(name) or not (yield from scanner.skip(markup)):
            return False
        yield from reader.read_arguments(name)
        yield from scanner.skip(self.after, or_end=True)
        return True

    def read_name(self, scanner: Scanner) -> Reading[str]:
        yield from scanner.peek()
        name = yield from scanner.take(NAME)
        scanner.check_cut()
        return name


class JsonCallFormat(CallFormat):
    """A call is a JSON object. Its arguments are streamed if its name comes before them."""

    def read_call(self, scanner: Scanner, reader: "ReplyReader") -> Reading[bool]:
        if not (yield from scanner.skip(self.before_name.partition("{")[0] + "{")):
            return False
        after_object = self.after.removeprefix("}")
        literal = LiteralReader(scanner, ignore, after_object)
        members: dict[str, Any] = {}
        is_read = False
        while (yield from literal.has_entry()):
            key = yield from literal.parsed(literal.key)
            may_stream = key in _ARGUMENT_KEYS and reader.knows(members.get("name")) and not is_read
            if may_stream and (yield from scanner.skip("{")):
                yield from reader.read_arguments(members["name"])
                is_read = True
            else:
                members["arguments" if key in _ARGUMENT_KEYS else key] = yield from literal.parsed(
                    literal.value
                )
        if not is_read:
            given = members.get("arguments") or {}
            given = arguments_of(given) if isinstance(given, str) else given
            is_call = "arguments" in members or members.keys() <= {"name", "type", "id"}
            if not (is_call and reader.knows(members.get("name")) and isinstance(given, dict)):
                return False
            reader.add_call(members["name"], given)
        yield from scanner.skip(after_object, or_end=True)
        return True
