"""A list of JSON objects after a word: Phi-4-mini."""

from fulmen.chat.formats.base import JsonCallFormat

CALLS = JsonCallFormat(
    parsers=("phi4_mini_json",),
    sign=r"functools\[",
    opening="functools[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    between=", ",
    closing="]",
    is_alone=True,
)
