"""Rewrites a value as JSON while a model writes it.

What comes out always parses, and JSON keeps its meaning. It also takes Python's and Gemma's
notation, and the usual slips: raw newlines and stray quotes in strings, unknown escapes, extra
commas and missing brackets. Any other text becomes a string, so that none is lost.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from fulmen.chat.scanner import Emit, Reading, Scanner

MOST_DEPTH = 64
CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_BARE_KEY = re.compile(r"[^:=,}\])<]*")
_BARE_VALUE = re.compile(r"[^,}\])<\n]*")
_VALID_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_VALID_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_SURROGATE = re.compile("[\ud800-\udfff]")

to_json = json.JSONEncoder(ensure_ascii=False).encode


def into_string(emit: Emit) -> Emit:
    """Takes the raw text of a JSON string."""
    return lambda text: emit(to_json(text)[1:-1])


class LiteralReader:
    """`end` is markup that closes whatever is still open. `quote` is a tag that serves as quotes,
    with no escapes between. `closers` may follow a value."""

    def __init__(
        self, scanner: Scanner, emit: Emit, end: str = "", quote: str = "", closers: str = "}]"
    ) -> None:
        self._scanner = scanner
        self._emit = emit
        self._end = end.strip()
        self._quote = quote
        self._closers = closers

    def parsed(self, read: Callable[[], Reading[None]]) -> Reading[Any]:
        """What one of the methods reads, as a Python value and not as output."""
        pieces: list[str] = []
        emit, self._emit = self._emit, pieces.append
        yield from read()
        self._emit = emit
        try:
            return json.loads("".join(pieces))
        except ValueError:  # An integer of thousands of digits.
            return "".join(pieces)

    def has_entry(self) -> Reading[bool]:
        """Whether the object or the list goes on. If not, its bracket is read."""
        while (character := (yield from self._scanner.peek())) == ",":
            self._scanner.at += 1
        if character and character in "}])":
            self._scanner.at += 1
            return False
        return not (yield from self._is_end(self._scanner.at))

    def entries(self, brackets: str, depth: int = 0) -> Reading[None]:
        """An object or a list, from after its opening bracket."""
        self._emit(brackets[0])
        separator = ""
        while (yield from self.has_entry()):
            self._emit(separator)
            separator = ", "
            if brackets == "{}":
                yield from self.key()
                self._emit(": ")
            yield from self.value(depth)
        self._emit(brackets[1])

    def key(self) -> Reading[None]:
        if not (yield from self._string(":=")):
            self._emit(to_json((yield from self._word(_BARE_KEY))))
        if (yield from self._scanner.peek()) in (":", "="):
            self._scanner.at += 1

    def value(self, depth: int = 0) -> Reading[None]:
        character = yield from self._scanner.peek()
        if character in ",}])" or (yield from self._is_end(self._scanner.at)):
            self._emit("null")
        elif character in "{[(" and depth < MOST_DEPTH:
            self._scanner.at += 1
            yield from self.entries("{}" if character == "{" else "[]", depth + 1)
        elif not (yield from self._string("," + self._closers)):
            word = yield from self._word(_BARE_VALUE)
            word = CONSTANTS.get(word, word)
            self._emit(word if _VALID_WORD.fullmatch(word) else to_json(word))

    def _is_end(self, at: int) -> Reading[bool]:
        if not self._end:
            return not (yield from self._scanner.next_after(at))
        return (yield from self._scanner.match(self._end, at, or_end=True)) is not None

    def _word(self, run: re.Pattern[str]) -> Reading[str]:
        scanner = self._scanner
        start, scanner.at = scanner.at, (yield from scanner.end_of(run, scanner.at + 1))
        return scanner.text[start : scanner.at].strip()

    def _string(self, followers: str) -> Reading[bool]:
        """False if none begins here. A quote ends it only before one of `followers`."""
        scanner, raw = self._scanner, into_string(self._emit)
        if self._quote and (yield from scanner.skip(self._quote)):
            self._emit('"')
            if closing := (yield from scanner.copy_until((self._quote,), raw)):
                scanner.at = closing.end()
            else:
                scanner.check_cut()
        elif (quote := scanner.text[scanner.at]) in "\"'":
            self._emit('"')
            scanner.at += 1
            while found := (yield from scanner.copy_until((quote, "\\"), raw)):
                if found[0] != quote:
                    yield from self._escape()
                    continue
                scanner.at += 1
                following = yield from scanner.next_after(scanner.at)
                if following in followers or (yield from self._is_end(scanner.at)):
                    break
                raw(quote)
            else:
                scanner.check_cut()
        else:
            return False
        self._emit('"')
        return True

    def _escape(self) -> Reading[None]:
        scanner = self._scanner
        letter = yield from scanner.character(scanner.at + 1)
        if letter == "u":
            yield from scanner.character(scanner.at + 5)
        if valid := _VALID_ESCAPE.match(scanner.text, scanner.at):
            self._emit(valid[0])
            scanner.at = valid.end()
        else:
            self._emit("'" if letter == "'" else "\\\\")
            scanner.at += 2 if letter == "'" else 1


def arguments_of(text: str) -> dict[str, Any]:
    """A call's arguments as an object, even if they were cut short or were never JSON."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        scanner, pieces = Scanner(), list[str]()
        scanner.text, scanner.ended = text, True
        next(LiteralReader(scanner, pieces.append).value(), None)
        try:
            value = None if text[scanner.at :].strip() else json.loads("".join(pieces))
        except ValueError:
            value = None
    if not isinstance(value, dict):
        return {"arguments": text}
    if "\\ud" in text.lower():  # Half of a pair of escapes is no character.
        value = json.loads(_SURROGATE.sub("\ufffd", to_json(value)))
    return dict(value)
