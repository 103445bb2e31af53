"""Invocations inside one block: MiniMax-M2."""

from fulmen.chat.arguments import TaggedParameters
from fulmen.chat.formats.base import CallFormat

CALLS = CallFormat(
    parsers=("minimax_m2",),
    sign="<minimax:tool_call>",
    opening="<minimax:tool_call>\n",
    before_name='<invoke name="',
    after_name='">\n',
    arguments=TaggedParameters(
        before_key='<parameter name="', after_key='">', after_value="</parameter>\n"
    ),
    after="</invoke>\n",
    closing="</minimax:tool_call>",
)
