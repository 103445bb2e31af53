"""Granite 3: a list of JSON objects after a tag. Granite 3.2 marks its reasoning with words."""

from fulmen.chat.formats.base import JsonCallFormat, ReasoningFormat

CALLS = JsonCallFormat(
    parsers=("granite",),
    sign=r"<\|tool_call\|>",
    opening="<|tool_call|>[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    between=", ",
    closing="]",
)
REASONING = ReasoningFormat(
    parsers=("granite",),
    sign="Here is my thought process:",
    opening="Here is my thought process:",
    closing="Here is my response:",
)
