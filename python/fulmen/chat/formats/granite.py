"""A list of JSON objects after a tag: Granite 3."""

from fulmen.chat.formats.base import JsonCallFormat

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
