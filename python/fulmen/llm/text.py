"""Turns tokens into text as they come, and never gives out text that it would have to take back."""

from collections.abc import Callable, Mapping, Sequence

# What decoders give for the bytes of a character that is not yet whole.
_REPLACEMENT = "\ufffd"
_MOST_CONTEXT = 8
_MOST_PENDING = 32
_LONGEST_PART = 3  # Bytes of a character that is not whole.
_FIRST_SURROGATE = 0xD800


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text can depend on them: a leading
    space is dropped at the start of a text, and a character's bytes can span tokens."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = self._clean_end(prompt)
        self._pending: list[int] = []
        self._given = len(decode(self._context))

    def _clean_end(self, tokens: Sequence[int]) -> list[int]:
        for count in range(1, min(len(tokens), _MOST_CONTEXT) + 1):
            text = self._decode(tokens[-count:])
            if text and _REPLACEMENT not in text:
                return list(tokens[-count:])
        return []

    def push(self, token: int) -> str:
        """The whole characters that the token completes."""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        new = text.rstrip(_REPLACEMENT)[self._given :]
        self._given += len(new)
        if new and self._given == len(text):
            self._context, self._pending = self._pending, []
            self._given = len(self._decode(self._context))
        elif len(self._pending) > _MOST_PENDING:
            new += self._shorten(text[self._given :])
        return new

    def _shorten(self, held: str) -> str:
        """Gives up on the start of a run of invalid bytes or hidden tokens, which would otherwise
        be decoded again for every token."""
        certain, unsure = held[:-_LONGEST_PART], held[-_LONGEST_PART:]
        self._pending = self._pending[-_MOST_CONTEXT:]
        self._given = max(len(self._decode(self._context + self._pending)) - len(unsure), 0)
        return certain

    def flush(self) -> str:
        """What is left at the end: replacement characters, if any."""
        return self._decode(self._context + self._pending)[self._given :]


class StopScanner:
    """Holds text back while it could be the start of a stop string. `hidden` has the special tokens
    that stop strings spell and decoding leaves out. A surrogate, which no text has, stands for
    each."""

    def __init__(self, stops: Sequence[str], keep_stop: bool, hidden: Mapping[int, str]) -> None:
        self._stand_ins = {token: chr(_FIRST_SURROGATE + i) for i, token in enumerate(hidden)}
        self._deletions = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stops = {stop: stop for stop in stops}
        for stop in stops:
            pattern = stop
            for token, text in hidden.items():
                pattern = pattern.replace(text, self._stand_ins[token])
            self._stops[pattern] = stop
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, new: str, token: int | None, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ended it, if one did."""
        if not self._stops:
            return new, None
        text = self._held + new + ("" if token is None else self._stand_ins.get(token, ""))
        if may_stop and (match := self._first_match(text)):
            _, start, pattern = match
            self._held, stop = "", self._stops[pattern]
            return text[:start].translate(self._deletions) + stop * self._keep_stop, stop
        longest = max(map(len, self._stops), default=0)
        starts = range(max(len(text) - longest, 0), len(text))
        unsure = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = next(unsure, len(text))
        self._held = text[certain:]
        return text[:certain].translate(self._deletions), None

    def flush(self) -> str:
        return self._held.translate(self._deletions)

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """The one that ends first in the new text, so that token boundaries don't matter."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)
