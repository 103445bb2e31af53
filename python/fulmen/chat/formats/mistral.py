"""Mistral's formats: a list of JSON objects up to Nemo, and a token before each part since."""

from fulmen.chat.formats.base import NAME, CallFormat, JsonCallFormat, ReasoningFormat
from fulmen.chat.scanner import Reading, Scanner

_CALL_ID = "[CALL_ID]"


class _Calls(CallFormat):
    """Some releases make up an id after the name."""

    @property
    def tags(self) -> set[str]:
        return super().tags | {_CALL_ID}

    def read_name(self, scanner: Scanner) -> Reading[str]:
        name = yield from super().read_name(scanner)
        if (yield from scanner.skip(_CALL_ID)):
            yield from scanner.take(NAME)
        return name


CALLS = _Calls(
    parsers=("mistral",), sign=r"\[ARGS\]", before_name="[TOOL_CALLS]", after_name="[ARGS]"
)
LISTED_CALLS = JsonCallFormat(
    parsers=("mistral",),
    sign=r"\[TOOL_CALLS\]",
    opening="[TOOL_CALLS][",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    between=", ",
    closing="]",
)
REASONING = ReasoningFormat(
    parsers=("mistral",), sign=r"\[THINK\]", opening="[THINK]", closing="[/THINK]"
)
