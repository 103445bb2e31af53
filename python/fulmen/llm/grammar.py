"""Writes what an output must match in llguidance's dialect of Lark."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# Free white space lets a model pad its JSON without end. This is the spacing of chat templates.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KINDS = "json, regex, choice or grammar"
# llguidance reads a bound as a double, and needs that to fit in 64 bits.
_LARGEST_BOUND = math.nextafter(2.0**63, 0)
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LONGEST_STRING = 2**31 - 1
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# Look-around, back-references and word boundaries, unless they are escaped.
_NOT_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9kbB])")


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


def _enforceable(schema: Any, lenient: bool) -> Any:
    if isinstance(schema, list | tuple):
        return [_enforceable(item, lenient) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: _enforceable(each, lenient) for name, each in value.items()}
        elif keyword in _BOUND_SIGNS and type(value) in (int, float):
            kept[keyword] = _narrowed(keyword, value)
        elif keyword == "maxLength" and type(value) is int:
            kept[keyword] = min(value, _LONGEST_STRING)
        elif keyword not in _DATA_KEYWORDS:
            kept[keyword] = _enforceable(value, lenient)
    if lenient and _NOT_REGULAR.search(str(kept.get("pattern"))):
        del kept["pattern"]
    if lenient and any(map(_NOT_REGULAR.search, kept.get("patternProperties") or ())):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # Else it would forbid what the patterns allow.
    return kept


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: object, name: str, *, lenient: bool = False) -> str:
    """`lenient` passes over the keywords that can't be enforced, which are otherwise refused."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            options = {"x-guidance": _JSON_STYLE | {"lenient": lenient}}
            return f"%json {json.dumps(_enforceable(schema, lenient) | options, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not a usable JSON schema: {error}") from None
    raise TypeError(f"{name} is a {type(schema).__name__}; expected a JSON schema")


def rule_of(structured_outputs: object) -> str:
    """The right side of a rule that matches what SamplingParams.structured_outputs asks for."""
    if not isinstance(structured_outputs, Mapping):
        raise TypeError(f"structured_outputs is not a mapping; expected one with {_KINDS}")
    given = [(kind, value) for kind, value in structured_outputs.items() if value is not None]
    if len(given) != 1 or given[0][0] not in ("json", "regex", "choice", "grammar"):
        raise ValueError(f"structured_outputs must have exactly one of {_KINDS}")
    ((kind, value),) = given
    name = f"structured_outputs.{kind}"
    if kind == "json":
        return json_rule(value, name)
    if kind == "choice":
        if not isinstance(value, list | tuple) or {type(text) for text in value} != {str}:
            raise TypeError(f"{name} is not a list of strings; expected at least one")
        return f"({' | '.join(map(literal, value))})"
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} is empty or not a string")
    if kind == "grammar":
        return f"%lark {{\n{value}\n}}"
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(value, use_ascii='d')}/"  # Else \d is any script's digit.


def grammar_of(structured_outputs: object) -> Grammar:
    return Grammar(f"start: {rule_of(structured_outputs)}")
