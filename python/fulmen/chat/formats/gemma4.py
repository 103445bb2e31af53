"""Gemma 4: keys without quotes, and a token in place of a string's quotes."""

from fulmen.chat.arguments import LiteralParameters
from fulmen.chat.formats.base import CallFormat, ReasoningFormat

CALLS = CallFormat(
    parsers=("gemma4",),
    sign=r"<\|tool_call>",
    before_name="<|tool_call>call:",
    arguments=LiteralParameters(
        opening="{", after_key=":", between=",", closing="}", quote='<|"|>', sorts_keys=True
    ),
    after="<tool_call|>",
)
REASONING = ReasoningFormat(
    parsers=("gemma4",), sign=r"<\|channel>", opening="<|channel>thought", closing="<channel|>"
)
