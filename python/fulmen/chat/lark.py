"""Collects the rules of a reply's grammar, in llguidance's dialect of Lark."""

import re
from collections.abc import Callable

from fulmen.chat.text_grammar import TextGrammar
from fulmen.llm.grammar import literal

SpecialToken = Callable[[str], int | None]
"""The token of that spelling, if llguidance counts it as special, which text never matches."""

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
"""What may be a token of its own, in a format's markup."""
ANY = "/(?s:.*)/"
# Each parameter repeats the definitions that it refers to, so a small schema can ask for much.
_MOST_CHARACTERS = 2**22


def first_tag(markup: str) -> str:
    """The tag that begins some markup, or nothing."""
    match = TAG.match(markup)
    return match[0] if match else ""


def without(tag: str) -> str:
    return f"~({ANY} {literal(tag)} {ANY})"


class Lark:
    def __init__(self, special_token: SpecialToken) -> None:
        self._special_token = special_token
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0
        self.rules: list[str] = []

    def rule(self, body: str, kind: str = "rule{}") -> str:
        """The name of a rule with that right side."""
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError(f"the grammar is too large, at over {_MOST_CHARACTERS} characters")
        if (kind, body) not in self._names:
            head = kind.format(len(self.rules))
            self._names[kind, body] = head.removesuffix("[lazy]")
            self.rules.append(f"{head}: {body}")
        return self._names[kind, body]

    def markup(self, text: str) -> str:
        """The text, with the tags in it that are special tokens named by their ids."""
        items, plain = [], ""
        for i, piece in enumerate(TAG.split(text)):
            if i % 2 and (token := self._special_token(piece)) is not None:
                items += [literal(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(items + [literal(plain)] * bool(plain))

    def text_without(self, tag: str) -> str:
        """Ordinary tokens can spell a tag too, and the reply's reader would take it for one."""
        return self.rule(f"{ANY} & {without(tag)}", "TEXT{}")

    def grammar_through(self, grammar: TextGrammar, markup: str) -> str:
        """Text that follows the grammar, and then markup whose tag it doesn't have."""
        gap, tag, rest = markup.partition(first_tag(markup.lstrip()))
        ending, rest = (gap + tag, rest) if self._special_token(tag) is None else (gap, tag + rest)
        return f"{self.rule(grammar.bare(without(tag), ending))} {self.markup(rest)}"

    def text_through(self, markup: str) -> str:
        """Free text, up to the first place where the markup begins."""
        tag = first_tag(markup) or markup
        if self._special_token(tag) is not None:
            return f"{self.text_without(tag)} {self.markup(markup)}"
        text = self.rule(f"{ANY} {literal(tag)}", "text{}[lazy]")
        return f"{text} {self.markup(markup.removeprefix(tag))}"
