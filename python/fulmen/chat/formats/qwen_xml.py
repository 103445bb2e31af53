"""A tag for the function and for each parameter: Qwen3-Coder, Qwen3.5 and later."""

from fulmen.chat.arguments import TaggedParameters
from fulmen.chat.formats.base import CallFormat

CALLS = CallFormat(
    parsers=("qwen3_xml", "qwen3_coder", "granite_toolcall_parser"),
    sign="<function=",
    before_name="<tool_call>\n<function=",
    after_trigger="<function=",
    after_name=">\n",
    arguments=TaggedParameters(
        before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"
    ),
    after="</function>\n</tool_call>",
    between="\n",
)
