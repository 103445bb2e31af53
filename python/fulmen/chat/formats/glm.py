"""Tags for keys and for values: GLM-4.5 and 4.6 with a line for each, and later ones without."""

from fulmen.chat.arguments import TaggedParameters
from fulmen.chat.formats.base import CallFormat


def _calls(gap: str) -> CallFormat:
    return CallFormat(
        parsers=("glm45", "glm47"),
        sign=f"</arg_key>{gap}<arg_value>",
        before_name="<tool_call>",
        after_name=gap,
        arguments=TaggedParameters(
            before_key="<arg_key>",
            after_key=f"</arg_key>{gap}<arg_value>",
            after_value=f"</arg_value>{gap}",
        ),
        after="</tool_call>",
        between=gap,
    )


CALLS = _calls("")
LINED_CALLS = _calls("\n")
