"""The grammar of a whole reply: reasoning, then an answer or calls, as `reply` will read them."""

from collections.abc import Callable

from fulmen.llm.grammar import json_rule, literal
from fulmen.server.reply import THINK_CLOSING, THINK_OPENING, Reasoning
from fulmen.server.tools import PYTHON_TAG, ToolUse

SpecialToken = Callable[[str], int | None]
"""The token of that spelling, if llguidance counts it as special, which text never matches."""

_ANY = "(?s:.*)"


class _Lark:
    def __init__(self, special_token: SpecialToken) -> None:
        self._special_token = special_token
        self.rules = [r"GAP: /\n{1,2}/"]

    def tag(self, text: str) -> str:
        token = self._special_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def text_without(self, name: str, tag: str) -> str:
        """Ordinary tokens can spell a tag too, and the reply's reader would take it for one."""
        pattern = tag.replace("/", r"\/")
        self.rules.append(f"{name.upper()}: /{_ANY}/ & ~/{_ANY}{pattern}{_ANY}/")
        return name.upper()

    def text_through(self, name: str, tag: str) -> str:
        """Free text, and then the tag."""
        if self._special_token(tag) is not None:
            return f"{self.text_without(name, tag)} {self.tag(tag)}"
        self.rules.append(f"{name}[lazy]: /{_ANY}/ {literal(tag)}")
        return name

    def reasoning(self, reasoning: Reasoning) -> str:
        if reasoning is Reasoning.NONE:
            return ""
        rest = f"{self.text_through('thought', THINK_CLOSING)} GAP?"
        return rest if reasoning is Reasoning.BEGUN else f"({self.tag(THINK_OPENING)} {rest})?"

    def calls(self, use: ToolUse, *, after_text: bool) -> str:
        options = []
        for i, tool in enumerate(use.tools):
            head = f'{{"name": {literal(tool.name)}, "{use.format.arguments_key}": '
            name = f"the parameters of {tool.name}"
            self.rules.append(f"tool_{i}: {json_rule(tool.schema, name, lenient=not tool.strict)}")
            options.append(f"{literal(head)} tool_{i}")
        self.rules.append(f'call: ({" | ".join(options)}) "}}"')
        if not use.format.opening:  # Llama's template takes one call in a turn.
            has_tag = self._special_token(PYTHON_TAG) is not None
            return f"{self.tag(PYTHON_TAG)}? call" if has_tag else "call"
        opening = self.tag(use.format.opening)
        first = self.text_through("preface", use.format.opening) if after_text else opening
        rest = rf'"\n" call "\n" {self.tag(use.format.closing)}'
        return f"{first} {rest}" + (rf' ("\n" {opening} {rest})*' if use.parallel else "")

    def free_answer(self, use: ToolUse) -> str:
        """Text in which no call can be found."""
        if use.format.opening:
            return self.text_without("free", use.format.opening)
        return rf"/\s*[^\s{{]{_ANY}/"


def reply_grammar(
    answer: str | None, use: ToolUse | None, reasoning: Reasoning, special_token: SpecialToken
) -> str | None:
    """`answer` is the rule for a reply that calls nothing. None means that any reply will do."""
    has_strict_tool = use is not None and any(tool.strict for tool in use.tools)
    if answer is None and not (use and use.required) and not has_strict_tool:
        return None
    lark = _Lark(special_token)
    if use is None:
        body = answer
    elif use.required:
        body = lark.calls(use, after_text=False)
    else:
        calls = lark.calls(use, after_text=answer is None)
        body = f"{calls} | {answer or lark.free_answer(use)}"
    return "\n".join([f"start: {lark.reasoning(reasoning)} body", f"body: {body}", *lark.rules])
