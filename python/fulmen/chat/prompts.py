"""Renders a conversation so that all of it is in the prompt.

Templates pass over what they don't expect. So a template first gets an outline of the conversation,
with a number in place of each text. If the numbers all come out in order, it renders the
conversation as it is, exactly as for transformers. If not, the conversation is repaired first.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fulmen.chat import repairs
from fulmen.chat.conversation import REASONING_KEYS, Conversation, function_of, read_conversation
from fulmen.chat.formats.base import CallFormat, ReasoningFormat
from fulmen.chat.repairs import Repair
from fulmen.chat.template import ChatTemplate, Verbatim

Variables = dict[str, Any]

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Plan(NamedTuple):
    repairs: list[Repair]
    tools_as_text: bool = False


def _probe(outline: str) -> Conversation:
    """A message for each letter: system, user, assistant, empty reply, two calls, a result."""
    roles = {"s": "system", "u": "user", "t": "tool"}
    messages: list[dict[str, Any]] = []
    for letter in outline:
        message = {"role": roles.get(letter, "assistant"), "content": "x" * (letter != "e")}
        calls = [{"id": f"{len(messages)}{i}", "name": "f", "arguments": {"a": 1}} for i in (0, 1)]
        messages.append(
            message | ({"tool_calls": calls, "reasoning": "x"} if letter == "c" else {})
        )
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    function = {"name": "f", "description": "x", "parameters": schema}
    return read_conversation(messages, [{"type": "function", "function": function}])


_PROBES = [_probe(outline) for outline in ("ssuasuueuaaucttctt", "acttcttsuatu", "s")]


class Prompter:
    """`mark` is digits that no text has. `calls` writes the calls that the template can't."""

    def __init__(
        self,
        template: ChatTemplate,
        mark: str,
        calls: CallFormat,
        reasoning: ReasoningFormat | None,
    ) -> None:
        self._after_reasoning = reasoning.closing if reasoning else ""
        self._efforts = (reasoning and reasoning.efforts) or _EFFORTS
        self._template = template
        self._mark = mark
        self._calls = calls
        self._number = re.compile(rf"{mark}0(\d{{6}})")
        self._calls_as_text: Repair = functools.partial(repairs.calls_as_text, calls=calls)

    @functools.cached_property
    def shows_tools(self) -> bool:
        return self._passes(Plan([]), [_probe("u")])

    def render(self, conversation: Conversation, variables: Variables) -> str:
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            variables = variables | {"reasoning_effort": self._nearest_efforts.get(effort, effort)}
        first_error = None
        for repaired in self._forms(conversation):
            try:
                self._check(repaired, variables)
                return self._render(repaired, variables)
            except ValueError as error:
                first_error = first_error or error
        raise ValueError(re.sub(rf"{self._mark}(0\d{{6}})?", "", str(first_error)))

    @functools.cached_property
    def _nearest_efforts(self) -> dict[Any, str]:
        """Templates refuse the levels that their model lacks, and clients can't know which."""
        plain = [_probe("u")._replace(tools=[])]
        known = [
            _EFFORTS.index(effort)
            for effort in self._efforts
            if self._passes(Plan([]), plain, reasoning_effort=effort)
        ]
        nearest = {}
        for i, effort in enumerate(_EFFORTS):
            # Of two as near, the higher. Only those who ask for no reasoning get none.
            if levels := [(abs(level - i), -level) for level in known if level or not i]:
                nearest[effort] = _EFFORTS[-min(levels)[1]]
        return nearest

    def _forms(self, conversation: Conversation) -> Iterator[Conversation]:
        """The conversation as it is, and then with more and more repairs."""
        if any(map(repairs.speaker_of, conversation.messages)):
            yield self._repaired(conversation, Plan([]))
            named = repairs.names_as_text(conversation.messages, self._after_reasoning)
            conversation = conversation._replace(messages=list(named))
        for plan in self._plans():
            yield self._repaired(conversation, plan)

    def _plans(self) -> Iterator[Plan]:
        yield Plan([])
        yield self._usual_plan
        as_text = [self._calls_as_text, repairs.results_as_user]
        yield Plan([*as_text, *repairs.USUAL, repairs.take_turns], not self.shows_tools)
        yield self._usual_plan._replace(tools_as_text=True)  # For a schema that it chokes on.

    @functools.cached_property
    def _usual_plan(self) -> Plan:
        """The repairs that this template needs. It is one plan for all conversations, so that a
        prompt begins as the last turn's did, and finds it in the prefix cache."""
        as_text = [self._calls_as_text, repairs.results_as_user]
        ladder = (
            Plan([*as_text[:count], *repairs.USUAL, *last], not self.shows_tools)
            for count in range(3)
            for last in ([], [repairs.take_turns])
        )
        plan = next(filter(self._passes, ladder), Plan([], not self.shows_tools))
        for repair in dict.fromkeys([*repairs.HEAVY, *plan.repairs]):
            lighter = plan._replace(repairs=[each for each in plan.repairs if each is not repair])
            plan = lighter if self._passes(lighter) else plan
        return plan

    def _passes(self, plan: Plan, probes: list[Conversation] = _PROBES, **variables: str) -> bool:
        try:
            for probe in probes:
                self._check(
                    self._repaired(probe, plan), {"add_generation_prompt": True, **variables}
                )
        except ValueError:
            return False
        return True

    def _repaired(self, conversation: Conversation, plan: Plan) -> Conversation:
        if plan.tools_as_text:
            conversation = repairs.with_tools_as_text(conversation, self._calls)
        messages = conversation.messages
        for repair in (*plan.repairs, self._calls.for_template):
            messages = list(repair(messages))
        return Conversation(messages, conversation.tools)

    def _render(self, conversation: Conversation, variables: Variables) -> str:
        messages = [
            m | {"content": Verbatim(m["content"])} if m["role"] == "tool" else m
            for m in conversation.messages
        ]
        return self._template.render(messages, tools=conversation.tools or None, **variables)

    def _check(self, conversation: Conversation, variables: Variables) -> None:
        """Raises if the template refuses the conversation's outline, or loses a part of it."""
        places: list[tuple[str, bool]] = []  # What each number stands for, and if it may move.

        def number(place: str, may_move: bool = False) -> str:
            places.append((place, may_move))
            return f"{self._mark}0{len(places) - 1:06}"

        messages = []
        for i, message in enumerate(conversation.messages):
            outline = message | {key: "x" for key in REASONING_KEYS if key in message}
            place = f"messages[{i}], whose role is {message['role']!r}"
            if message["content"].strip():
                # Some models are trained with the system's words in the user's last message.
                outline["content"] = number(place, i == 0 and message["role"] == "system")
            if repairs.speaker_of(message):
                outline["name"] = number(f"the name of {place}", may_move=True)
            if calls := message.get("tool_calls"):
                outline["tool_calls"] = [
                    call | {"function": {"name": "f", "arguments": {"a": number(place)}}}
                    for call in calls
                ]
            messages.append(outline)
        tools = []
        for tool in conversation.tools[:1]:
            function = function_of(tool) | {"name": number("tools", may_move=True)}
            tools.append(tool | {"function": function} if "function" in tool else function)

        text = self._render(Conversation(messages, tools), variables)
        starts: dict[int, int] = {}
        for match in self._number.finditer(text):
            starts.setdefault(int(match[1]), match.start())
        last = -1
        for index, (place, may_move) in enumerate(places):
            if index not in starts or (not may_move and starts[index] < last):
                raise ValueError(f"the chat template has no place for {place}")
            last = last if may_move else starts[index]
