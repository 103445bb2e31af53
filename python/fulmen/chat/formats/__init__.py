"""How each family of models writes reasoning and tool calls. A new format is a file, and an entry
here. The first whose sign is in the template counts."""

import re
from collections.abc import Sequence
from typing import TypeVar

from fulmen.chat.formats import (
    deepseek,
    gemma4,
    glm,
    glm4,
    granite,
    harmony,
    hermes,
    llama,
    minimax,
    mistral,
    olmo,
    phi,
    pythonic,
    qwen_xml,
    think,
)
from fulmen.chat.formats.base import CallFormat, Format, ReasoningFormat

F = TypeVar("F", bound=Format)

CALL_FORMATS: list[CallFormat] = [
    *(harmony.CALLS, gemma4.CALLS, minimax.CALLS, qwen_xml.CALLS, glm.CALLS, glm.LINED_CALLS),
    *(deepseek.FENCED_CALLS, deepseek.CALLS, mistral.CALLS, mistral.LISTED_CALLS),
    *(olmo.CALLS, granite.CALLS, phi.CALLS, pythonic.CALLS, hermes.CALLS, llama.CALLS, glm4.CALLS),
]
REASONING_FORMATS: list[ReasoningFormat] = [
    *(harmony.REASONING, gemma4.REASONING, mistral.REASONING, granite.REASONING, think.REASONING)
]


def _parsers(formats: Sequence[Format]) -> tuple[str, ...]:
    return ("auto", *sorted({name for each in formats for name in each.parsers}), "none")


CALL_PARSERS = _parsers(CALL_FORMATS)
REASONING_PARSERS = _parsers(REASONING_FORMATS)


def find_format(formats: Sequence[F], parser: str, template: str) -> F | None:
    """The template chooses among all the formats for "auto", and otherwise among the parser's."""
    named = [each for each in formats if parser in ("auto", *each.parsers)]
    usual = named[0] if named and parser != "auto" else None
    return next((each for each in named if re.search(each.sign, template)), usual)
