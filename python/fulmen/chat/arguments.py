"""The notations in which models write a call's arguments. Each reads them as JSON, writes them,
and gives the grammar that holds them to a tool's schema."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from fulmen.chat.lark import Lark, first_tag
from fulmen.chat.literals import CONSTANTS, LiteralReader, into_string, to_json
from fulmen.chat.scanner import Emit, Reading, Scanner, ignore
from fulmen.chat.tools import ANNOTATIONS, Schema, Tool, ToolUse
from fulmen.llm.grammar import json_rule, literal

_KEY = re.compile(r'[^<>"\n]*')
_FREE_KEY = r"/[A-Za-z_][A-Za-z0-9_]*/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def _schema_rule(lark: Lark, tool: Tool, schema: object) -> str:
    name = f"the parameters of {tool.name}"
    return lark.rule(json_rule(schema, name, lenient=not tool.strict))


class JsonObject:
    """One JSON object. The other notations have the same methods."""

    opening = "{"

    def read(self, scanner: Scanner, emit: Emit, tool: Tool, use: ToolUse) -> Reading[None]:
        """From after the `opening`."""
        yield from LiteralReader(scanner, emit, use.format.after.lstrip("}")).entries("{}")

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        if tool.grammar is None:
            return _schema_rule(lark, tool, tool.schema)
        (key,) = tool.properties
        opening = literal("{" + to_json(key) + ": ")
        return f'{opening} {lark.rule(tool.grammar.as_json)} "}}"'


def _choices(branch: Schema) -> list[Any] | None:
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices if isinstance(choices, list) else None


def _types(branches: list[Schema]) -> set[str | None]:
    """None stands for any. Integers count as numbers."""
    types: set[str | None] = set()
    for branch in branches:
        if (choices := _choices(branch)) is not None:
            types |= {_TYPE_NAMES.get(type(choice), "number") for choice in choices}
        else:
            kind = branch.get("type")
            types.add("number" if kind == "integer" else kind if isinstance(kind, str) else None)
    return types


def _is_raw(tool: Tool, branches: list[Schema]) -> bool:
    """Whether a grammar lets the model write it as bare text: a choice of strings, any string, or
    that or null. Other values are JSON, whose schemas llguidance knows."""
    if tool.grammar:
        return tool.grammar.terminals is not None
    if len(branches) == 1 and _choices(branches[0]):
        return _types(branches) == {"string"}
    is_plain = all(branch.keys() <= ANNOTATIONS | {"type"} for branch in branches)
    return is_plain and _types(branches) - {"null"} == {"string"}


@dataclass(frozen=True, kw_only=True)
class _Parameters(JsonObject):
    """Keys and values, each pair with its own markup."""

    opening: str = ""
    before_key: str = ""
    after_key: str
    after_value: str = ""
    between: str = ""
    closing: str = ""
    quote: str | None = ""
    """What stands around a string's raw text. None if strings are JSON's."""
    sorts_keys: bool = False

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = []
        for key, value in arguments.items():
            is_raw = isinstance(value, str) and self.quote is not None
            text = f"{self.quote}{value}{self.quote}" if is_raw else to_json(value)
            pairs.append(f"{self.before_key}{key}{self.after_key}{text}{self.after_value}")
        return self.opening + self.between.join(pairs) + self.closing

    def rule(self, lark: Lark, tool: Tool) -> str:
        schema = tool.resolved(tool.schema)
        if tool.strict and (others := schema.keys() - _OBJECT_KEYWORDS - ANNOTATIONS):
            message = f"the parameters of {tool.name} have {min(others)}, which can't be enforced"
            raise ValueError(f"{message} in this model's notation for calls; expected properties")
        listed = schema.get("required")
        required = dict.fromkeys(map(str, listed) if isinstance(listed, list) else ())
        keys = list(tool.properties | required)
        between = lark.markup(self.between)
        first = rest = '""'  # What may come if no pair came before, and if one did.
        if not keys and (values := schema.get("additionalProperties", True)):
            key = f"{lark.markup(self.before_key)} {_FREE_KEY} {lark.markup(self.after_key)}"
            pair = lark.rule(f"{key} {self._json_rule(lark, tool, values)}")
            first = f"({pair} ({between} {pair})*)?"
        for key in sorted(keys, key=str.lower, reverse=True) if self.sorts_keys else keys[::-1]:
            head = lark.markup(self.before_key + key + self.after_key)
            pair = lark.rule(f"{head} {self._value_rule(lark, tool, key)}")
            is_optional = key not in required
            first = lark.rule(f"{pair} {rest}" + f" | {first}" * is_optional)
            rest = lark.rule(f"({between} {pair}){'?' * is_optional} {rest}")
        return f"{lark.markup(self.opening)} {first} {lark.markup(self.closing)}"

    def _json_rule(self, lark: Lark, tool: Tool, schema: object) -> str:
        if tool.grammar:
            value = lark.rule(tool.grammar.as_json)
        else:
            alone = tool.standalone(schema) if isinstance(schema, dict) else {}
            value = _schema_rule(lark, tool, alone)
        return f"{value} {lark.markup(self.after_value)}"

    def _value_rule(self, lark: Lark, tool: Tool, key: str) -> str:
        branches = tool.branches(key)
        if self.quote is None or not _is_raw(tool, branches):
            return self._json_rule(lark, tool, tool.properties.get(key))
        after = self.quote + self.after_value
        if tool.grammar:
            options = [f"{lark.markup(self.quote)} {lark.grammar_through(tool.grammar, after)}"]
        elif choices := _choices(branches[0]):
            options = [lark.markup(self.quote + choice + after) for choice in choices]
        else:
            options = [f"{lark.markup(self.quote)} {lark.text_through(after.lstrip())}"]
            options += ['"null"'] * (bool(self.quote) and "null" in _types(branches))
        return f"({' | '.join(options)})"


class LiteralParameters(_Parameters):
    """Between brackets, with values whose notation shows their types."""

    def read(self, scanner: Scanner, emit: Emit, tool: Tool, use: ToolUse) -> Reading[None]:
        end, closers = use.format.after or use.format.closing, "}]" + self.closing
        yield from LiteralReader(scanner, emit, end, self.quote or "", closers).entries("{}")


def _typed(text: str, types: set[str | None]) -> str:
    """Bare text as JSON: a string, unless it spells a value that the parameter can take."""
    word = text.strip()
    # Some templates write Python's constants.
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(
            CONSTANTS.get(word, word) if "string" not in types else word, strict=False
        )
        kind = _TYPE_NAMES.get(type(value), "number")
        if "string" not in types or (kind in types and kind != "string"):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return to_json(text)


class TaggedParameters(_Parameters):
    """Like XML, but with no escapes. Strings have no quotes, so the schema decides the types."""

    def read(self, scanner: Scanner, emit: Emit, tool: Tool, use: ToolUse) -> Reading[None]:
        emit("{")
        separator = ""
        while (key := (yield from self._key(scanner))) is not None:
            emit(f"{separator}{to_json(key)}: ")
            separator = ", "
            branches = tool.branches(key)
            types = _types([{}] if use.is_enforced and not _is_raw(tool, branches) else branches)
            if types == {"string"}:
                emit('"')
                yield from self._value(scanner, into_string(emit), use)
                emit('"')
            else:
                pieces: list[str] = []
                yield from self._value(scanner, pieces.append, use)
                emit(_typed("".join(pieces), types))
        if not (yield from scanner.match(use.format.after, scanner.at)):
            yield from self._rest(scanner, emit, separator, use)
        emit("}")

    def _key(self, scanner: Scanner) -> Reading[str | None]:
        start = scanner.at
        if (yield from scanner.skip(self.before_key)):
            key = yield from scanner.take(_KEY)
            if (yield from scanner.skip(self.after_key)):
                if self.after_key.endswith("\n"):
                    scanner.at += (yield from scanner.character(scanner.at)) == "\n"
                return key.strip()
        scanner.at = start
        return None

    def _value(self, scanner: Scanner, emit: Emit, use: ToolUse) -> Reading[None]:
        """A tag ends it only if the call can go on from there, as a value may quote markup. Without
        a grammar, models also forget the last value's tag."""
        calls = use.format
        own, call_s = first_tag(self.after_value.lstrip()), first_tag(calls.after)
        gap = self.after_value.partition(own)[0]
        tags = (gap + own, own) if use.is_enforced else (gap + own, own, gap + call_s, call_s)
        while found := (yield from scanner.copy_until(tags, emit)):
            if is_own := found[0].endswith(own):
                followers = [self.before_key, calls.after]
            else:
                followers = [calls.after + (calls.closing or calls.before_name)]
            end = found.end() if is_own else found.start()
            for follower in followers:
                if (yield from scanner.match(follower, end, or_end=True)) is not None:
                    scanner.at = end
                    return
            emit(found[0])
            scanner.at = found.end()
        scanner.check_cut()

    def _rest(self, scanner: Scanner, emit: Emit, separator: str, use: ToolUse) -> Reading[None]:
        """Text that is no parameter is kept under an empty key, for the tool to refuse."""
        start = scanner.at
        if not (yield from scanner.copy_until((first_tag(use.format.after),), ignore)):
            scanner.check_cut()
        if text := scanner.text[start : scanner.at].strip():
            emit(f'{separator}"": {to_json(text)}')
