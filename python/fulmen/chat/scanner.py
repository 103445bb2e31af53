"""Reads text that is still arriving.

Each method is a generator that yields when it needs more text, so what a reader built from them
finds doesn't depend on how the text was cut into tokens.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class CutShort(Exception):
    """The text was cut off, as by max_tokens, where more had to come."""


def ignore(_text: str) -> None:
    pass


@functools.lru_cache(maxsize=256)
def _finders(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole tag; and for that, or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, tags))
    starts = "|".join(re.escape(tag[:i]) for tag in tags for i in range(1, len(tag)))
    return re.compile(whole), re.compile(rf"{whole}|(?:{starts})\Z")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        """How much has been read. Setting it back tries another reading."""
        self.ended = False
        self.is_cut = False
        """Whether it ended before the model did."""

    def character(self, at: int) -> Reading[str]:
        """Empty past the end."""
        while at >= len(self.text) and not self.ended:
            yield
        return self.text[at : at + 1]

    def end_of(self, run: re.Pattern[str], at: int) -> Reading[int]:
        """Where a run of characters ends. Its pattern is a class and a star."""
        while True:
            match = run.match(self.text, at)
            assert match is not None
            if (at := match.end()) < len(self.text) or self.ended:
                return at
            yield

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        start, self.at = self.at, (yield from self.end_of(run, self.at))
        return self.text[start : self.at]

    def next_after(self, at: int) -> Reading[str]:
        """The first character from there on that is not white space."""
        at = yield from self.end_of(_SPACE, at)
        return self.text[at : at + 1]

    def peek(self) -> Reading[str]:
        """Skips white space, and returns the next character, which is empty at the end."""
        self.at = yield from self.end_of(_SPACE, self.at)
        self.check_cut()
        return self.text[self.at : self.at + 1]

    def check_cut(self) -> None:
        if self.is_cut and self.at == len(self.text):
            raise CutShort

    def match(self, markup: str, at: int, *, or_end: bool = False) -> Reading[int | None]:
        """Where the markup ends, if it comes next. Models vary in its white space, which doesn't
        count. With `or_end`, the text may end in its place."""
        for expected in "".join(markup.split()):
            at = yield from self.end_of(_SPACE, at)
            if or_end and at == len(self.text):
                return at
            if not self.text.startswith(expected, at):
                return None
            at += 1
        return at

    def skip(self, markup: str, *, or_end: bool = False) -> Reading[bool]:
        end = yield from self.match(markup, self.at, or_end=or_end)
        if end is not None:
            self.at = end
        return end is not None

    def copy_until(
        self, tags: tuple[str, ...], emit: Emit, *, trim: bool = False
    ) -> Reading[re.Match[str] | None]:
        """Stops before the first tag, or with `trim`, before the white space that leads to it."""
        whole, whole_or_start = _finders(tags)
        end = self.at
        while True:
            match = (whole if self.ended else whole_or_start).search(self.text, end)
            end = match.start() if match else len(self.text)
            certain = self.text[self.at : end]
            if trim and (match or not self.ended):
                certain = certain.rstrip()
            if certain:
                self.at += len(certain)
                emit(certain)
            if self.ended or (match and match[0] in tags):
                return match
            yield

    def copy_rest(self, emit: Emit) -> Reading[None]:
        while True:
            if text := self.text[self.at :]:
                self.at += len(text)
                emit(text)
            if self.ended:
                return
            yield
