"""The grammar of a whole reply: reasoning, then an answer or calls, as `reply` will read them."""

from collections.abc import Callable

from fulmen.chat.formats import harmony
from fulmen.chat.reader import THINK_CLOSING, THINK_OPENING, Reasoning
from fulmen.llm.grammar import json_rule, literal
from fulmen.server.tools import PYTHON_TAG, Tool, ToolUse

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
        pattern = tag.replace("/", r"\/").replace("|", r"\|")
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

    def arguments(self, tool: Tool) -> str:
        rule = f"tool_{len(self.rules)}"
        name = f"the parameters of {tool.name}"
        self.rules.append(f"{rule}: {json_rule(tool.schema, name, lenient=not tool.strict)}")
        return rule

    def calls(self, use: ToolUse, *, after_text: bool) -> str:
        options = []
        for tool in use.tools:
            head = f'{{"name": {literal(tool.name)}, "{use.format.arguments_key}": '
            options.append(f"{literal(head)} {self.arguments(tool)}")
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


def _is_free(answer: str | None, use: ToolUse | None) -> bool:
    return answer is None and not (use and (use.required or any(x.strict for x in use.tools)))


def harmony_grammar(
    answer: str | None, use: ToolUse | None, special_token: SpecialToken
) -> str | None:
    """As `reply_grammar`, for gpt-oss: perhaps reasoning, then an answer or one call."""
    if _is_free(answer, use):
        return None
    lark = _Lark(special_token)
    channel, message = lark.tag(harmony.CHANNEL), lark.tag(harmony.MESSAGE)
    bodies = [
        f'{literal(f"commentary to=functions.{tool.name} ")} {lark.tag(harmony.CONSTRAIN)} "json" '
        f"{message} {lark.arguments(tool)}"
        for tool in (use.tools if use else ())
    ]
    if not (use and use.required):
        bodies.append(f'"final" {message} answer')
        lark.rules.append(f"answer: {answer or lark.text_without('free', harmony.END)}")
    thought = f'{channel} "analysis" {message} {lark.text_through("thought", harmony.END)}'
    start = f'({thought} {lark.tag(harmony.START)} "assistant")? {channel} ({" | ".join(bodies)})'
    return "\n".join([f"start: {start}", *lark.rules])


def reply_grammar(
    answer: str | None, use: ToolUse | None, reasoning: Reasoning, special_token: SpecialToken
) -> str | None:
    """`answer` is the rule for a reply that calls nothing. None means that any reply will do."""
    if _is_free(answer, use):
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
