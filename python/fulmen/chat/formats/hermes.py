"""JSON between tags: Qwen2.5, Qwen3, SmolLM3, Granite 4, and many fine-tunes."""

from fulmen.chat.formats.base import JsonCallFormat

CALLS = JsonCallFormat(
    parsers=("hermes", "granite4", "qwen3_json"),
    sign="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after="}\n</tool_call>",
    between="\n",
)
