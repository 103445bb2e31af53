"""What every route that generates reads its request into."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fulmen.llm import Completion, Delta, SamplingParams
from fulmen.llm.grammar import Grammar
from fulmen.server.errors import ApiError


@dataclass(frozen=True)
class Delivery:
    """How the answer is to be sent, and what it has beyond OpenAI's fields."""

    stream: bool
    include_usage: bool = False
    continuous_usage: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    prompt_logprobs: bool = False


class Answer(Protocol):
    """Writes an order's completions in one API's form: as pieces of `whole` JSON, or as server-sent
    events, which are an `opening`, the deltas' `events`, and then a `closing` or a `failure`."""

    def whole(self) -> Iterator[str]: ...
    def opening(self) -> str: ...
    def events(self, deltas: list[tuple[int, Delta]]) -> str: ...
    def closing(self) -> str: ...
    def failure(self, error: ApiError) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request that is ready for the engine."""

    model: str
    prompts: list[list[int]]
    params: SamplingParams
    grammar: Grammar | None
    delivery: Delivery
    field_names: dict[str, str]
    """What the request calls each of the engine's options."""
    new_answer: "Callable[[Order, Sequence[Completion]], Answer]"
    """Each prompt has n completions, and they are numbered through."""
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    is_stored: bool = False
    """Whether later requests find its answer by its id, which then must be its alone."""

    def name_of_prompt(self, index: int) -> str:
        name = self.field_names["prompt"]
        return name if len(self.prompts) == 1 else f"{name}[{index}]"

    @property
    def prompt_logprob_count(self) -> int:
        """In the answer, where each choice repeats its prompt's."""
        top = self.params.prompt_logprobs
        return 0 if top is None else sum(map(len, self.prompts)) * self.params.n * (top + 1)
