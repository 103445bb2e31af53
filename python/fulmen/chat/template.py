"""Chat templates, rendered as transformers renders them.

A template comes with a checkpoint, so it runs in Jinja's sandbox and gets only plain data.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import ChainableUndefined, Template, TemplateError, Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from fulmen.llm.files import read_settings, read_text

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Verbatim(str):
    """A tool's result. Some templates expect an object, and would encode its JSON a second time."""


class _Environment(ImmutableSandboxedEnvironment):
    """Templates add to a string whatever a schema or a call holds, as if all of it were text."""

    intercepted_binops = frozenset("+")

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a template's time goes here, and its own data needs no checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, Undefined)
            return self.undefined(obj=obj, name=attribute) if value is Undefined else value
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) and not isinstance(right, str):
            return left if isinstance(right, Undefined) else left + _to_json(right)
        return left + right

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        """Unlike what is merely missing, it fails when a template looks into it."""
        return Undefined(f"access to {attribute!r} is unsafe", exc=SecurityError)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    if isinstance(value, Verbatim):
        return value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> Template:
    environment = _Environment(
        undefined=ChainableUndefined,  # A tool may have no parameters to look into.
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Generation, loopcontrols],
    )
    environment.filters["tojson"] = _to_json
    functions: dict[str, Callable[[str], str]] = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment.from_string(source, globals=functions)


def _stored_sources(folder: Path, settings: dict[str, Any]) -> dict[str, object]:
    """The checkpoint's templates by name. Files win over tokenizer_config.json."""
    stored = read_settings(folder / "chat_template.json").get("chat_template")
    stored = stored or settings.get("chat_template")
    sources: dict[str, object] = {"default": stored}
    if isinstance(stored, list):
        sources = {str(e.get("name")): e.get("template") for e in stored if isinstance(e, dict)}
    for name, path in (
        ("default", folder / "chat_template.jinja"),
        ("tool_use", folder / "additional_chat_templates" / "tool_use.jinja"),
    ):
        if os.path.lexists(path):  # A dangling link is an error, and not a reason to use another.
            sources[name] = read_text(path)
    return sources


class ChatTemplate:
    """The templates of the checkpoint in `folder`, or `source` in their place. `tokens` are
    bos_token and the like."""

    def __init__(self, folder: Path, source: str | None, tokens: Mapping[str, str]) -> None:
        settings = read_settings(folder / "tokenizer_config.json")
        self._sources = _stored_sources(folder, settings) if source is None else {"default": source}
        self._compiled: dict[str, Template] = {}
        self._tokens = tokens

    @property
    def sources(self) -> list[str]:
        return [source for source in self._sources.values() if isinstance(source, str)]

    def compile(self) -> None:
        """Does now what the first `render` would, and so finds errors of syntax."""
        for name in ("default", "tool_use"):
            if isinstance(source := self._sources.get(name), str):
                try:
                    self._compiled[name] = _compile(source)
                except (TemplateError, RecursionError) as error:
                    raise ValueError(f"the chat template is not valid: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: object) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        if not isinstance(source := self._sources.get(name), str):
            raise ValueError("this model has no chat template; give one as chat_template")
        given = {"tools": None, "documents": None, **self._tokens, **variables}
        try:
            if name not in self._compiled:
                self._compiled[name] = _compile(source)
            return self._compiled[name].render(given | {"messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template failed: {error}") from error
