"""Python's calls, one to a line: OLMo 3."""

from fulmen.chat.arguments import LiteralParameters
from fulmen.chat.formats.base import CallFormat

CALLS = CallFormat(
    parsers=("olmo3",),
    sign="<function_calls>",
    opening="<function_calls>",
    arguments=LiteralParameters(opening="(", after_key="=", between=", ", closing=")", quote=None),
    between="\n",
    closing="</function_calls>",
)
