"""Bare JSON: Llama 3.1 and later."""

from typing import TYPE_CHECKING

from fulmen.chat.formats.base import JsonCallFormat
from fulmen.chat.scanner import Reading, Scanner

if TYPE_CHECKING:
    from fulmen.chat.reader import ReplyReader

PYTHON_TAG = "<|python_tag|>"
"""Llama may begin a call with this special token."""


class _Calls(JsonCallFormat):
    def read_call(self, scanner: Scanner, reader: "ReplyReader") -> Reading[bool]:
        yield from scanner.skip(PYTHON_TAG)
        return (yield from super().read_call(scanner, reader))


CALLS = _Calls(
    parsers=("llama3_json",),
    sign=r'(?s)ipython.*"parameters"',
    before_name='{"name": "',
    after_name='", "parameters": ',
    after="}",
    between="; ",
    is_alone=True,
)
