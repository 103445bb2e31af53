"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

PartKind = Literal["reasoning", "content", "tool_call"]


class TokenLogprobs(NamedTuple):
    """Natural logs. By default they are the model's own, before any sampling option."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, in falling order."""


@dataclass
class Part:
    """A stretch of a chat's reply. A tool call's text is its arguments, as JSON."""

    kind: PartKind
    text: str = ""
    name: str = ""
    id: str = field(default="", compare=False)
    is_finished: bool = False
    """For a call: false while its arguments are incomplete, and if they were cut short."""

    def as_tool_call(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.text}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class Completion:
    """One of a prompt's n completions."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """With the token that stopped it."""
    finish_reason: str | None = None
    """"stop", "length", or "error" if the logits left no token to choose. None until it ends."""
    stop_reason: str | int | None = None
    """The stop string or the token that stopped it, or why its grammar failed."""
    index: int = 0
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    prompt_logprobs: list[TokenLogprobs | None] | None = field(default=None, repr=False)
    """One for each token of the prompt. The first is None, as nothing predicts it."""
    drafts: dict[int, list[TokenLogprobs]] = field(default_factory=dict, compare=False, repr=False)
    """With `draft_logprobs`: each step's drafts, by the index of the first one's token."""
    cached_tokens: int = field(default=0, compare=False)
    """The tokens of the prompt that the prefix cache served."""
    queue_seconds: float = field(default=0.0, compare=False, repr=False)
    """How long it waited for its first step."""
    parts: list[Part] = field(default_factory=list, repr=False)
    """A chat's reply, in order. `text` has only its content."""
    reasoning_tokens: int = field(default=0, repr=False)

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """In OpenAI's form."""
        return [part.as_tool_call() for part in self.parts if part.kind == "tool_call"]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the conversation's next message."""
        others = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in others.items() if v}


class Delta(str):
    """The text that one step adds to a completion, which is empty while some is held back."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None
    """None in all but the completion's last delta."""
    completion: Completion
    """The completion that it is part of, which may be further along."""
    pieces: Sequence[tuple[Part, str]] = ()
    """In a chat: what it adds to each part of the reply."""

    @property
    def text(self) -> str:
        return str(self)
