"""Keeps a client's text from spelling the tokens that give a conversation its structure.

A user's "<|im_end|>" would otherwise end the turn, and let the next words speak as the system.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fulmen.llm.tokenizer import AliasEncoder, Tokenizer

# Added tokens also include words, runs of spaces and HTML, which are ordinary text.
_BRACKETED = re.compile("[<>\\[\\]|\uff5c]")
_BARRED = re.compile("<[|\uff5c].*>|<.*[|\uff5c]>")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. As a tree, it is quick even for thousands."""
    tails: dict[str, list[str]] = {}
    for word in words:
        tails.setdefault(word[:1], []).append(word[1:])
    may_end = tails.pop("", None) is not None
    branches = [re.escape(first) + _any_of(rest) for first, rest in tails.items()]
    return f"(?:{'|'.join(branches)}){'?' * may_end}" if branches else "" if may_end else "(?!)"


class Escaper:
    """Puts a mark inside each control token that a client spells, so that neither the template nor
    the tokenizer takes it for one. `markup` is the template's source, and the formats' tags."""

    def __init__(self, tokenizer: Tokenizer, markup: str, reasoning_tags: Collection[str]) -> None:
        self._tokenizer = tokenizer
        # No filter alters digits, and no client can guess them. The 1 keeps marks from overlapping.
        self.mark = "1" + "".join(secrets.choice("23456789") for _ in range(20))
        self._aliases = {
            text: f"\ufdd0{self.mark}{index}\ufdd0"
            for index, text in enumerate(tokenizer.added_tokens)
            if text in tokenizer.special_tokens
            or _BARRED.fullmatch(text)
            or (_BRACKETED.search(text) and text in markup)
        }
        self._unescaped = re.compile(f"{_any_of(self._aliases)}(?!{self.mark})")
        # Templates cut a message at the tags of reasoning, whether or not those are tokens.
        spelled = _any_of({*self._aliases, *reasoning_tags})
        self._spelled = re.compile(spelled)
        # After the slash, as SmolLM3's template deletes "/think".
        self._start = re.compile(f"(?={spelled})(?s:</|.)")

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            if not self._spelled.search(value):
                return value
            return self._start.sub(rf"\g<0>{self.mark}", value)
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self.mark, "")

    def encode(self, text: str) -> list[int]:
        """The template alone decides which special tokens a prompt has."""
        if self.mark not in text and not self._tokenizer.splits_special_tokens:
            return self._tokenizer.encode(text, add_special_tokens=False)
        # Cutting the text at the marks instead would give each piece a leading space of its own.
        pieces, start = [], 0
        for match in self._unescaped.finditer(text):
            pieces += [self.unescape(text[start : match.start()]), self._aliases[match[0]]]
            start = match.end()
        return self._encoder.encode("".join(pieces) + self.unescape(text[start:]))

    @functools.cached_property
    def _encoder(self) -> AliasEncoder:
        return self._tokenizer.with_aliases(self._aliases)
