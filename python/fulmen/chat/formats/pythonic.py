"""A list of Python's calls: Llama 3.2 and Gemma 3, with a template that asks for it."""

from fulmen.chat.arguments import LiteralParameters
from fulmen.chat.formats.base import CallFormat

CALLS = CallFormat(
    parsers=("pythonic",),
    sign=r"\[func_name1\(",
    opening="[",
    arguments=LiteralParameters(opening="(", after_key="=", between=", ", closing=")", quote=None),
    between=", ",
    closing="]",
    is_alone=True,
)
