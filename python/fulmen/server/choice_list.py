"""Writes the answer of a completion or a chat, whole or as its events, around its choices."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence

from fulmen.llm import Completion, Delta
from fulmen.server.choices import Choice
from fulmen.server.errors import ApiError
from fulmen.server.json_text import Json, encode_json, json_pieces
from fulmen.server.order import Order

_DONE = "data: [DONE]\n\n"


def _envelope(order: Order, is_chat: bool) -> Json:
    kind = "chat.completion.chunk" if order.delivery.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{order.id}",
        "object": kind if is_chat else "text_completion",
        "created": int(time.time()),
        "model": order.model,
    }


def _usage(order: Order, completions: Sequence[Completion], generated: int) -> Json:
    """A prompt counts once, whatever n is."""
    prompt_tokens = sum(map(len, order.prompts))
    cached = sum(completion.cached_tokens for completion in completions[:: order.params.n])
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _encode_in_slices(value: object) -> str:
    return "".join(json_pieces(value))


class ChoiceList:
    """The `Answer` of completions and chats. What its events have in common is encoded once."""

    def __init__(
        self,
        is_chat: bool,
        new_choice: Callable[[int], Choice],
        order: Order,
        completions: Sequence[Completion],
    ) -> None:
        self._order = order
        self._completions = completions
        self._choice = functools.cache(new_choice)  # A request that is only queued has none yet.
        self._envelope = _envelope(order, is_chat)
        self._head = f'data: {encode_json(self._envelope)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if order.delivery.include_usage else "]}\n\n"
        self._generated = 0
        has_long_lists = order.params.prompt_logprobs is not None
        self._encode = _encode_in_slices if has_long_lists else encode_json

    def whole(self) -> Iterator[str]:
        generated = sum(len(completion.token_ids) for completion in self._completions)
        usage = _usage(self._order, self._completions, generated)
        yield f'{encode_json(self._envelope | {"usage": usage})[:-1]},"choices":['
        for index, completion in enumerate(self._completions):
            yield "," if index else ""
            yield from json_pieces(self._choice(index).whole(completion))
        yield "]}"

    def opening(self) -> str:
        return ""

    def events(self, deltas: list[tuple[int, Delta]]) -> str:
        events = ""
        for index, delta in deltas:
            self._generated += len(delta.token_ids)
            if (chunk := self._choice(index).chunk(delta)) is not None:
                tail = self._usage_tail() if self._order.delivery.continuous_usage else self._tail
                events += f"{self._head}{self._encode(chunk)}{tail}"
        return events

    def closing(self) -> str:
        usage = self._head + self._usage_tail() if self._order.delivery.include_usage else ""
        return usage + _DONE

    def failure(self, error: ApiError) -> str:
        """An event with an `error`, which OpenAI's clients raise."""
        return f"data: {encode_json(error.body())}\n\n{_DONE}"

    def _usage_tail(self) -> str:
        usage = _usage(self._order, self._completions, self._generated)
        return f'],"usage":{encode_json(usage)}}}\n\n'
