"""A hook for MkDocs: a line `::: MODULE` becomes the reference of that module's public names.

Most is read from the sources. The operators' signatures and docstrings are put together on import,
from their tables of options, so those are imported, with a stand-in for the compiled module.
"""

import importlib
import inspect
import logging
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import griffe

_SOURCES = Path(__file__).parents[1] / "python"
_WIDTH = 88
_log = logging.getLogger("mkdocs.hooks.api_reference")  # A warning fails a strict build.


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _prose(text: str) -> str:
    """Docstrings are plain text, but for code in backticks and the manual's pages."""
    pieces = re.split("(`[^`]*`)", text)
    for i in range(0, len(pieces), 2):
        escaped = re.sub(r"[*\[\]]|(?<!\w)_", r"\\\g<0>", pieces[i]).replace("<", "&lt;")
        pieces[i] = re.sub(r"docs/([\w-]+\.md)", r"[\g<0>](\1)", escaped)
    return "".join(pieces)


def _entry(name: str, text: str) -> str:
    return f"- `{name}`" + f": {_prose(' '.join(text.split()))}" * bool(text)


def _signature(name: str, signature: inspect.Signature) -> str:
    """Without annotations, which the descriptions make plainer."""
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = name + str(inspect.Signature([x for x in parameters if x.name not in ("self", "cls")]))
    # Lines break only between parameters, and not inside a default such as (None, None).
    unbroken = re.sub(r"=\([^()]*\)", lambda default: default[0].replace(" ", "\0"), text)
    lines = textwrap.fill(unbroken, _WIDTH, subsequent_indent="    ").replace("\0", " ")
    return f"```python\n{lines}\n```"


def _written_signature(function: griffe.Function) -> inspect.Signature:
    parameters = []
    for each in function.parameters:
        assert each.kind is not None
        is_plain = each.default is not None and not each.kind.name.startswith("var_")
        default = _Source(each.default) if is_plain else inspect.Parameter.empty
        kind = getattr(inspect.Parameter, each.kind.name.upper())
        parameters.append(inspect.Parameter(each.name, kind, default=default))
    return inspect.Signature(parameters)


def _sections(name: str, text: str) -> Iterator[str]:
    parsed = griffe.parse_google(
        griffe.Docstring(text),
        warnings=False,
        returns_multiple_items=False,
        returns_named_value=False,
    )
    for section in parsed:
        if isinstance(section, griffe.DocstringSectionText):
            yield _prose(section.value)
        elif isinstance(section, griffe.DocstringSectionParameters):
            yield "**Arguments**"
            yield "\n".join(_entry(each.name, each.description) for each in section.value)
        elif isinstance(section, griffe.DocstringSectionReturns):
            (result,) = section.value  # Words before a colon are taken for its type.
            text = ": ".join(map(str, filter(None, (result.annotation, result.description))))
            yield f"**Returns:** {_prose(text)}"
        elif isinstance(section, griffe.DocstringSectionRaises):
            yield "**Raises**"
            yield "\n".join(
                _entry(str(each.annotation), each.description) for each in section.value
            )
        elif isinstance(section, griffe.DocstringSectionExamples):
            for kind, part in section.value:
                is_code = kind is griffe.DocstringSectionKind.examples
                yield f"```pycon\n{part}\n```" if is_code else _prose(part)
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            is_code = section.value.description.startswith(">>>")
            text = section.value.description
            yield f"```pycon\n{text}\n```" if is_code else f"**{section.title}:** {_prose(text)}"
        else:
            _log.warning("%s has a section that can't be shown: %s", name, section.kind.value)


def _text_of(member: Any) -> str:
    return str(member.docstring.value) if member.docstring else ""


def _function(name: str, function: Any) -> Iterator[str]:
    signature, text = _written_signature(function), _text_of(function)
    if any(str(each.value).endswith(".spell_out") for each in function.decorators):
        live = getattr(importlib.import_module(function.module.path), function.name)
        signature, text = inspect.signature(live), live.__doc__
    yield _signature(name, signature)
    yield from _sections(name, text)


def _is_internal(member: Any) -> bool:
    """What other modules of the package need, but users don't, is documented as "Internal: ..."."""
    return _text_of(member).startswith("Internal:")


def _is_public(member: Any) -> bool:
    return not member.name.startswith("_") and not _is_internal(member)


def _class(name: str, class_: Any) -> Iterator[str]:
    constructor = class_.members.get("__init__")
    is_record = not (constructor and constructor.lineno)  # A dataclass's has no source.
    if not is_record and not _is_internal(constructor):
        yield from _function(name, constructor)
    yield from _sections(name, _text_of(class_))
    public = [member for member in class_.members.values() if _is_public(member)]
    fields = [x for x in public if x.is_attribute and (x.annotation or x.docstring)]
    if fields:
        yield "**Attributes**"
        yield "\n".join(_entry(_declaration(each, is_record), _text_of(each)) for each in fields)
    for method in public:
        if method.is_function:
            yield f"#### {class_.name}.{method.name}"
            yield from _function(method.name, method)


def _declaration(field: Any, is_record: bool) -> str:
    """Outside a record, a field's value is the constructor's code, and no default."""
    has_value = is_record and field.value is not None
    has_default = has_value and not str(field.value).startswith("field(")
    annotation = f": {field.annotation}" * bool(field.annotation)
    return f"{field.name}{annotation}" + f" = {field.value}" * has_default


def _reference(module: Any, seen: set[str]) -> Iterator[str]:
    for name in sorted(map(str, module.exports), key=str.lower):
        public = module.members[name]
        public = public.final_target if public.is_alias else public
        if not (public.is_class or public.is_function) or public.path in seen:
            continue
        seen.add(public.path)
        if not public.docstring:
            _log.warning("%s.%s has no docstring", module.path, name)
        yield f"### {name}"
        yield from (_class if public.is_class else _function)(f"{module.path}.{name}", public)


def on_page_markdown(markdown: str, **_: object) -> str:
    if "\n::: " not in markdown:
        return markdown
    sys.path.insert(0, str(_SOURCES))
    sys.modules["fulmen._core"] = MagicMock()
    modules = griffe.load(
        "fulmen", search_paths=[_SOURCES], allow_inspection=False
    ).modules_collection
    seen: set[str] = set()
    return re.sub(
        r"(?m)^::: (\S+)$", lambda line: "\n\n".join(_reference(modules[line[1]], seen)), markdown
    )
