"""DeepSeek's formats: JSON in a code block for V3 and R1, and without one from V3.1 on."""

from fulmen.chat.formats.base import CallFormat


def _tag(words: str) -> str:
    """Its tokens have wide bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


FENCED_CALLS = CallFormat(
    parsers=("deepseek_v3",),
    sign=f"(?s){_tag('tool sep')}.*```json",
    opening=_tag("tool calls begin"),
    before_name=f"{_tag('tool call begin')}function{_tag('tool sep')}",
    after_name="\n```json\n",
    after=f"\n```{_tag('tool call end')}",
    between="\n",
    closing=_tag("tool calls end"),
)
CALLS = CallFormat(
    parsers=("deepseek_v31",),
    sign=_tag("tool sep"),
    opening=_tag("tool calls begin"),
    before_name=_tag("tool call begin"),
    after_name=_tag("tool sep"),
    after=_tag("tool call end"),
    closing=_tag("tool calls end"),
)
