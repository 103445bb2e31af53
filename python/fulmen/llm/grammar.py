"""Writes what an output must match in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping

# Free white space lets a model pad its JSON without end. This is the spacing of chat templates.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KINDS = "json, regex, choice or grammar"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: object, name: str, *, lenient: bool = False) -> str:
    """`lenient` passes over the keywords that can't be enforced, which are otherwise refused."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            options = _JSON_STYLE | {"lenient": lenient}
            return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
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


def grammar_of(structured_outputs: object) -> str:
    return f"start: {rule_of(structured_outputs)}"
