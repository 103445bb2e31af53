"""A request's tools, and what their schemas say of each parameter."""

import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fulmen.chat.text_grammar import TextGrammar

if TYPE_CHECKING:
    from fulmen.chat.formats.base import CallFormat

Schema = dict[str, Any]

ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$id", "$defs", "definitions"),
}
_MOST_BRANCHES = 256  # References can go round in circles.


class Tool(NamedTuple):
    name: str
    schema: Schema
    strict: bool
    grammar: TextGrammar | None = None
    """For a free-form tool: what its one parameter, a string, must follow."""

    @classmethod
    def of(cls, function: Mapping[str, Any], grammar: TextGrammar | None = None) -> "Tool":
        """From OpenAI's description of a function."""
        schema = function.get("parameters") or {"additionalProperties": False}
        strict = bool(function.get("strict") or grammar)
        return cls(function["name"], {**schema, "type": "object"}, strict, grammar)

    def target_of(self, reference: object) -> Schema | None:
        """The part of its schema that a `$ref` points to."""
        if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
            return None
        target: Any = self.schema
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target if isinstance(target, dict) else None

    def resolved(self, schema: object) -> Schema:
        """With the target of its `$ref` merged in."""
        if not isinstance(schema, dict):
            return {}
        if (target := self.target_of(schema.get("$ref"))) is None:
            return schema
        return target | {key: value for key, value in schema.items() if key != "$ref"}

    def standalone(self, schema: Schema) -> Schema:
        """A parameter's schema, with `$defs` of its own for all that it refers to."""
        numbers: dict[str, int] = {}
        targets: list[Schema] = []

        def moved(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(moved, value)) if isinstance(value, list) else value
            copy = {key: moved(item) for key, item in value.items()}
            if isinstance(copy.get("$id"), str):  # References would start from there.
                del copy["$id"]
            if (target := self.target_of(value.get("$ref"))) is not None:
                number = numbers.setdefault(value["$ref"], len(targets))
                targets[number : number + 1] = [target]
                copy["$ref"] = f"#/$defs/{number}"
            return copy

        own: Schema = moved(schema)
        # Moving a target may add others to the list.
        definitions = {str(number): moved(target) for number, target in enumerate(targets)}
        return own | {"$defs": definitions} if definitions else own

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.resolved(self.schema).get("properties")
        return properties if isinstance(properties, dict) else {}

    def branches(self, name: str) -> list[Schema]:
        """The schemas of which a parameter has to match one. Each has one `type` at most."""
        branches: list[Schema] = []
        pending = [self.properties.get(name)]
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return branches
            schema = self.resolved(pending.pop())
            union = next((key for key in ("anyOf", "oneOf") if key in schema), None)
            if union and isinstance(schema[union], list):
                shared = {key: value for key, value in schema.items() if key != union}
                pending += [shared | self.resolved(branch) for branch in schema[union]]
            elif isinstance(schema.get("type"), list):
                pending += [schema | {"type": str(kind)} for kind in schema["type"]]
            else:
                branches.append(schema)
        return [{}]


class ToolUse(NamedTuple):
    """The calls that a reply may hold."""

    tools: list[Tool]
    format: "CallFormat"
    required: bool
    parallel: bool

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar holds the calls to their schemas."""
        return self.required or any(tool.strict for tool in self.tools)
