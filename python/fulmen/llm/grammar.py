"""Writes what an output must match in llguidance's dialect of Lark."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# Free white space lets a model pad its JSON without end. This is the spacing of chat templates.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KINDS = "json, json_object, regex, choice or grammar"
# llguidance reads a bound as a double, and needs that to fit in 64 bits.
_LARGEST_BOUND = math.nextafter(2.0**63, 0)
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LONGEST_STRING = 2**31 - 1
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_LONGEST_GBNF = 2**16  # It is translated in the caller's process.


class Grammar(NamedTuple):
    source: str
    name: str = "structured_outputs"
    """What errors call it."""


def _narrowed(keyword: str, bound: float) -> float:
    """The nearest bound that llguidance reads exactly, and that admits no new number."""
    sign = _BOUND_SIGNS[keyword]
    if abs(bound) <= 2**53:
        return bound
    if sign * bound < -_LARGEST_BOUND:
        raise ValueError(f"{keyword} is {bound}, and numbers beyond 64 bits can't be enforced")
    near = float(min(sign * bound, _LARGEST_BOUND))
    return sign * int(near if near <= sign * bound else math.nextafter(near, -math.inf))


def _enforceable(schema: Any) -> Any:
    """With bounds that llguidance can read, and without the prose that is most of a tool's size."""
    if isinstance(schema, list | tuple):
        return [_enforceable(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: _enforceable(each) for name, each in value.items()}
        elif keyword in _BOUND_SIGNS and type(value) in (int, float):
            kept[keyword] = _narrowed(keyword, value)
        elif keyword == "maxLength" and type(value) is int:
            kept[keyword] = min(value, _LONGEST_STRING)
        elif keyword in ("title", "description") and isinstance(value, str):
            del kept[keyword]
        elif keyword not in _DATA_KEYWORDS:
            kept[keyword] = _enforceable(value)
    return kept


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: object, name: str, *, lenient: bool = False) -> str:
    """`lenient` passes over the keywords that can't be enforced, which are otherwise refused."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            options = {"x-guidance": _JSON_STYLE | {"lenient": lenient}}
            return f"%json {json.dumps(_enforceable(schema) | options, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not a usable JSON schema: {error}") from None
    raise TypeError(f"{name} is a {type(schema).__name__}; expected a JSON schema")


def _as_lark(grammar: str, name: str) -> str:
    """vLLM's examples write their grammars in GBNF."""
    if not _GBNF_ROOT.search(grammar):
        return grammar
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"{name} has {len(grammar)} characters; expected at most {_LONGEST_GBNF}")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{name} is not valid GBNF: {error}") from None


def rule_of(structured_outputs: object) -> str:
    """The right side of a rule that matches what SamplingParams.structured_outputs asks for."""
    if not isinstance(structured_outputs, Mapping):
        raise TypeError(f"structured_outputs is not a mapping; expected one with {_KINDS}")
    given = {
        kind: value
        for kind, value in structured_outputs.items()
        if value is not None and kind != "disable_any_whitespace"  # There never is any.
        if value is not False or kind == "json"
    }
    for kind in given.keys() - {"json", "json_object", "regex", "choice", "grammar"}:
        raise ValueError(f"structured_outputs has {str(kind)[:60]}; expected one of {_KINDS}")
    if len(given) != 1:
        raise ValueError(f"structured_outputs must have exactly one of {_KINDS}")
    ((kind, value),) = given.items()
    name = f"structured_outputs.{kind}"
    if kind == "json_object":
        return json_rule({"type": "object"}, name)
    if kind == "json":
        return json_rule(value, name)
    if kind == "choice":
        if not isinstance(value, list | tuple) or {type(text) for text in value} != {str}:
            raise TypeError(f"{name} is not a list of strings; expected at least one")
        return f"({' | '.join(map(literal, value))})"
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} is empty or not a string")
    if kind == "grammar":
        return f"%lark {{\n{_as_lark(value, name)}\n}}"
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(value, use_ascii='d')}/"  # Else \d is any script's digit.


def grammar_of(structured_outputs: object) -> Grammar:
    return Grammar(f"start: {rule_of(structured_outputs)}")
