"""Holds a free-form tool's input to its Lark grammar, wherever a model's notation puts that input.

Most notations put it in a JSON string, so the grammar's strings and regular expressions are
rewritten to match their own escapes. llguidance's lexer never backs up, and all escapes begin with
one backslash, so it can't tell there which terminal is meant. A grammar without recursion therefore
becomes one terminal. Any other also takes a bare newline, which the reply's reader mends.
"""

import functools
import graphlib
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fulmen.llm.grammar import literal

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Each class takes about a millisecond, in the server's own process.
_MOST_CLASSES, _LONGEST_CLASS = 256, 1024
_ESCAPED = ['"', "\\", *map(chr, range(32))]
_PLAIN = r"[^\x22\x5c\x00-\x1f]"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<comment>(?://|\#)[^\n]*|->[ \t]*[\w-]+|^[ \t]*[?!])
    |(?P<range>{_STRING}[ \t]*\.\.[ \t]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:\\.|[^/\\])+/[imslux]*)
    |(?P<statement>%import[^\n\#/]*|%ignore\b)
    |(?P<head>^[ \t]*[A-Za-z_][\w-]*(?=[ \t]*:))
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<other>%\w*|<[^<>\s]*>|~(?![ \t]*\d)|::|=)
    |(?P<unclosed>["/](?s:.*))
    |\{{[\d, ]*\}}|[^{{}}]
    |(?P<brace>.)""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE = r"\\(?:[pPxuU]\{[^}]{0,64}\}|[pP].|x..|u.{4}|U.{8}|.)"
_PIECE = re.compile(
    rf"(?s)(?P<flags>\(\?[a-zA-Z-]+[:)])|\(\?P?<\w+>|\(\?:|\[\^?\]?|\\[AzZ]|{_ESCAPE}|."
)
_IN_CLASS = re.compile(rf"(?s)\[:\^?\w+:\]|\[\^?\]?|{_ESCAPE}|.")
# Those of Lark's common terminals that match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*[^*]*\*+([^\/*][^*]*\*+)*\/",
}


def _spelled(text: str) -> str:
    """A regular expression for exactly that text."""
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _value_of(string: str) -> str:
    """Lark's strings are JSON's, with \\x too."""
    as_json = re.sub(r"\\.", lambda match: r"\u00" if match[0] == r"\x" else match[0], string)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise ValueError(f"the string {string} has an unknown escape") from None


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


@functools.lru_cache(maxsize=4096)
def _escaped_members(atom: str) -> list[str]:
    """The characters of a class that JSON escapes. The `a` keeps the grammar from being empty."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(f"start: /a|{atom}/")
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    allowed = matcher.compute_logit_bias()
    if matcher.is_error():
        raise ValueError(f"{atom} is not valid in a regular expression")
    return [character for character in _ESCAPED if allowed[ord(character)]]


class _JsonRewriter:
    """Rewrites regular expressions for the inside of a JSON string."""

    def __init__(self, classes: set[str] | None, *, bare_newlines: bool) -> None:
        self._bare_newlines = bare_newlines
        self._classes = set() if classes is None else classes

    def rewrite(self, pattern: str) -> str:
        pieces, at = [], 0
        dot_takes_all = [False]  # For each open group.
        while match := _PIECE.match(pattern, at):
            piece, at = match[0], match.end()
            if match["flags"]:
                on, _, off = piece.partition("-")
                if "x" in on:
                    raise ValueError("the flag x of a regular expression is not supported")
                is_set = "s" not in off and ("s" in on or dot_takes_all[-1])
                dot_takes_all[-1:] = [dot_takes_all[-1]] * piece.endswith(":") + [is_set]
            elif piece[0] == "(":
                dot_takes_all.append(dot_takes_all[-1])
            elif piece == ")":
                dot_takes_all[1:] = dot_takes_all[1:-1]
            elif piece == ".":
                piece = self._one_of(r"[\s\S]" if dot_takes_all[-1] else r"[^\n]")
            elif piece[0] == "[":
                at = self._end_of_class(pattern, at)
                piece = self._one_of(pattern[match.start() : at])
            elif piece in _ESCAPED:
                piece = self._one_of(_spelled(piece))
            elif piece[0] == "\\" and piece[1] not in "AzZ":
                piece = self._one_of(piece)
            pieces.append(piece)
        return "".join(pieces)

    @staticmethod
    def _end_of_class(pattern: str, at: int) -> int:
        depth = 1
        while depth and (match := _IN_CLASS.match(pattern, at)):
            at = match.end()
            depth += -1 if match[0] == "]" else match[0] in ("[", "[^", "[]", "[^]")
        return at

    def _one_of(self, atom: str) -> str:
        if code := re.fullmatch(r"\\x\{([0-9a-f]{1,5})\}", atom):
            members = [c for c in _ESCAPED if ord(c) == int(code[1], 16)]
        else:
            self._classes.add(atom)
            if len(self._classes) > _MOST_CLASSES or len(atom) > _LONGEST_CLASS:
                limits = f"{_MOST_CLASSES} of them, each of {_LONGEST_CLASS} characters"
                raise ValueError(
                    f"the grammar's character classes are too large; expected {limits}"
                )
            members = _escaped_members(atom)
        if not members:
            return atom
        escapes = [r"\\" + json.dumps(c)[2:-1].replace("\\", r"\\") for c in members]
        escapes += [r"\n"] * (self._bare_newlines and "\n" in members)
        return f"(?:[{atom}&&{_PLAIN}]|(?-i:{'|'.join(escapes)}))"


def _pattern_of(token: re.Match[str]) -> str:
    """A string, a range or a regular expression, as the last."""
    text = token[0]
    if token["range"]:
        return "[" + "-".join(_spelled(_value_of(end)) for end in re.findall(_STRING, text)) + "]"
    body, delimiter, flags = text.rpartition(text[0])
    pattern = _spelled(_value_of(body + delimiter)) if token["string"] else body[1:]
    return f"(?{flags}){pattern}" if flags else pattern


def _imports(statement: str) -> list[tuple[str, str]]:
    """The common terminals' names, and their names in this grammar."""
    if one := re.fullmatch(r"%import\s+common\.(\w+)(?:\s*->\s*(\w+))?\s*", statement):
        return [(one[1], one[2] or one[1])]
    if several := re.fullmatch(r"%import\s+common\s*\(([\w\s,]+)\)\s*", statement):
        return [(name, name) for name in re.findall(r"\w+", several[1])]
    raise ValueError(f"{statement.strip()} is not supported; expected %import common.NAME")


def _is_regular(tokens: list[re.Match[str]]) -> bool:
    uses: dict[str, set[str]] = {}
    used = set[str]()
    for token in tokens:
        if token["head"]:
            used = uses.setdefault(token[0].strip(), set())
        elif token["name"]:
            used.add(token[0])
        elif token[0] == "%ignore":
            return False
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return False
    return True


def _rewritten(
    tokens: list[re.Match[str]], rename: Callable[[str], str], escape: Callable[[str], str]
) -> str:
    pieces = []
    for token in tokens:
        text = token[0]
        if token["head"] or token["name"]:
            text = rename(text.strip())
        elif token["range"] or token["string"] or token["regex"]:
            text = f"/{escape(_pattern_of(token))}/" if text != '""' else text
        elif text.startswith("%import"):
            text = "\n".join(
                f"{rename(own)}: /{escape(_COMMON[name])}/"
                if name in _COMMON
                else f"%import common.{name} -> {rename(own)}"
                for name, own in _imports(text)
            )
        pieces.append(text)
    return "".join(pieces)


def _as_terminal(name: str) -> str:
    return f"T_{name}" if name.isupper() else f"R_{name.upper()}"


def _nested(*lines: str) -> str:
    return "\n".join(["%lark {", *lines, "}"])


class TextGrammar(NamedTuple):
    as_json: str
    """The right side of a rule for the text as a JSON string."""
    terminals: str | None
    """Definitions in which R_START is the bare text. None if no terminal can match it."""

    @classmethod
    def of_regex(cls, pattern: str, classes: set[str] | None = None) -> "TextGrammar":
        from llguidance import regex_to_lark

        return cls.of_lark(f"start: /(?:{regex_to_lark(pattern, use_ascii='d')})/", classes)

    @classmethod
    def of_lark(cls, source: str, classes: set[str] | None = None) -> "TextGrammar":
        """`classes` collects character classes, so that a request's grammars share their limit."""
        # Without comments, aliases and marks for the parse tree, a rule's name begins its line.
        source = _TOKEN.sub(lambda token: "" if token["comment"] else token[0], source)
        tokens = list(_TOKEN.finditer(source))
        if other := next((token[0] for token in tokens if token["other"] or token["brace"]), None):
            expected = "rules, terminals, %ignore and %import common"
            raise ValueError(f"the grammar has {other}; expected only {expected}")
        if tokens and tokens[-1]["unclosed"]:
            raise ValueError(f"the grammar has no end for {tokens[-1][0][:20]}")
        if not any(token["head"] and token[0].strip() == "start" for token in tokens):
            raise ValueError("the grammar has no rule named start")
        quote = literal('"')
        if not _is_regular(tokens):
            rules = _rewritten(tokens, str, _JsonRewriter(classes, bare_newlines=True).rewrite)
            return cls(f"{quote} {_nested(rules)} {quote}", None)
        escaped = _rewritten(
            tokens, _as_terminal, _JsonRewriter(classes, bare_newlines=False).rewrite
        )
        as_json = _nested("start: TEXT", f"TEXT: {quote} R_START {quote}", escaped)
        return cls(as_json, _rewritten(tokens, _as_terminal, str))

    def bare(self, condition: str, ending: str) -> str:
        """The right side of a rule for the text, where the terminal `condition` matches it too, and
        then the string `ending`."""
        assert self.terminals is not None
        text = f"TEXT: (R_START & {condition}) {literal(ending)}"
        return _nested("start: TEXT", text, self.terminals)
