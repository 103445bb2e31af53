"""What one request expects of a reply: how to read it, and the grammar that it must follow."""

import functools
from dataclasses import dataclass

from fulmen.chat.formats import harmony, llama
from fulmen.chat.formats.base import ReasoningFormat
from fulmen.chat.lark import ANY, Lark, SpecialToken, first_tag, without
from fulmen.chat.reader import ReplyReader, Stage
from fulmen.chat.tools import ToolUse
from fulmen.llm.grammar import literal


def _calls(lark: Lark, use: ToolUse, *, after_text: bool) -> str:
    calls = use.format
    options = [
        f"{lark.markup(tool.name + calls.after_name)} {calls.arguments.rule(lark, tool)}"
        for tool in use.tools
    ]
    call = lark.rule(f"({' | '.join(options)}) {lark.markup(calls.after)}")
    opening = calls.opening + calls.before_name
    first = (
        lark.text_through(opening) if after_text and not calls.is_alone else lark.markup(opening)
    )
    if calls is llama.CALLS and (tag := lark.markup(llama.PYTHON_TAG)).startswith("<"):
        first = f"{tag}? {first}"
    others = f"({lark.markup(calls.between + calls.before_name)} {call})*"
    several = use.parallel and not calls.is_alone
    return f"{first} {call} {others * several} {lark.markup(calls.closing)}"


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None
    stage: Stage
    use: ToolUse | None

    @functools.cached_property
    def tags(self) -> set[str]:
        """The markup that the reader has to see, even where it is a special token."""
        tags = self.use.format.tags if self.use else set()
        if self.reasoning is harmony.REASONING:
            return tags | self.reasoning.tags | harmony.CALLS.tags
        may_reason = self.reasoning if self.stage is not Stage.ANSWER else None
        return tags | may_reason.tags if may_reason else tags

    def reader(self) -> ReplyReader:
        kind = harmony.HarmonyReader if self.reasoning is harmony.REASONING else ReplyReader
        return kind(self.reasoning, self.stage, self.use)

    def grammar(self, answer: str | None, special_token: SpecialToken) -> str | None:
        """`answer` is the rule for a reply that calls nothing. None means that any will do."""
        use = self.use
        if answer is None and not (use and use.is_enforced):
            return None
        lark = Lark(special_token)
        before_answer = self.reasoning.before_answer if self.reasoning else ""
        thought = before_calls = ""
        if self.reasoning and self.stage is not Stage.ANSWER:
            gap = "" if before_answer else r"/\n{1,2}/?"
            thought = f"{lark.text_through(self.reasoning.closing)} {gap}"
            if self.stage is Stage.OPEN:
                thought = f"({lark.markup(self.reasoning.opening)} {thought})?"
        elif self.reasoning and before_answer:  # The prompt has begun the answer's message.
            before_answer, before_calls = "", lark.markup(self.reasoning.closing)

        bodies = []
        if use:
            after_text = answer is None and not use.required
            bodies.append(f"{before_calls} {_calls(lark, use, after_text=after_text)}")
            answer = None if use.required else answer or self._free(lark, use)
        if answer:
            bodies.append(f"{lark.markup(before_answer)} {lark.rule(answer)}")
        return "\n".join([f"start: {thought} body", f"body: {' | '.join(bodies)}", *lark.rules])

    def _free(self, lark: Lark, use: ToolUse) -> str:
        """Text in which no call can be found."""
        if self.reasoning is harmony.REASONING:
            return lark.text_without(first_tag(self.reasoning.closing))
        calls = use.format
        if not calls.is_alone:
            return lark.text_without(calls.trigger)
        if head := calls.opening or calls.before_name[:1]:
            start = literal(head)
        else:
            names = " | ".join(literal(tool.name) for tool in use.tools)
            start = rf"({names}) /\s*/ {literal(calls.arguments.opening)}"
        later = f" & {without(calls.trigger)}" if calls.trigger else ""
        return lark.rule(rf"(/\s*\S/ {ANY}) & ~(/\s*/ {start} {ANY}){later}", "TEXT{}")
