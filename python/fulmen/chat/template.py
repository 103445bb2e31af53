"""Chat templates, rendered as transformers renders them.

A template comes with a checkpoint, so it runs in Jinja's sandbox and gets only plain data.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fulmen.llm.files import read_settings, read_text

Message = Mapping[str, Any]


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
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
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
        if path.is_file():
            sources[name] = read_text(path)
    return sources


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as bos_token, which is stored as a string or as an object with its `content`."""
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _text_of(part: object, place: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    if not isinstance(part, str):
        raise ValueError(f'{place} is not text; expected {{"type": "text", "text": ...}}')
    return part


def _plain_message(message: object, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f'{place} has no role; expected such as {{"role": "user", "content": ...}}')
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_text_of(p, f"{place}.content[{i}]") for i, p in enumerate(content))
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise TypeError(
            f"{place}.content is {content!r}; expected a string or a list of text parts"
        )
    return {**message, "content": content}


class ChatTemplate:
    """The templates of the checkpoint in `folder`, or `source` in their place."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        settings = read_settings(folder / "tokenizer_config.json")
        self._sources = _stored_sources(folder, settings) if source is None else {"default": source}
        self._compiled: dict[str, Template] = {}
        self._tokens = _special_tokens(read_settings(folder / "special_tokens_map.json"))
        self._tokens |= _special_tokens(settings)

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

    def render(self, messages: Sequence[Message], /, **variables: object) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        if not isinstance(source := self._sources.get(name), str):
            raise ValueError("this model has no chat template; give one as chat_template")
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("messages is empty or not a list; expected a list of messages")
        plain = [_plain_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
        given = {"tools": None, "documents": None, **self._tokens, **variables, "messages": plain}
        try:
            if name not in self._compiled:
                self._compiled[name] = _compile(source)
            return self._compiled[name].render(given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template failed: {error}") from error
