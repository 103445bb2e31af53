"""A request's tools, and what their schemas say of each parameter."""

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

    def resolved(self, schema: object) -> Schema:
        """With the target of its `$ref` merged in."""
        if not isinstance(schema, dict):
            return {}
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        target: Any = self.schema if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            return schema
        return target | {key: value for key, value in schema.items() if key != "$ref"}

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
