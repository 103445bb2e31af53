"""Sends a job's results: as one JSON object, or as server-sent events."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator, Sequence

from aiohttp import web

from fulmen.llm import Completion, Delta
from fulmen.server.choices import Choice, Json
from fulmen.server.errors import ApiError
from fulmen.server.job import Job
from fulmen.server.json_text import encode_json, json_pieces
from fulmen.server.options import Order

_CHUNK = 2**18
_MOST_DELTAS = 256
_MOST_VALUES_ON_LOOP = 2**14
_DONE = "data: [DONE]\n\n"
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=encode_json(body).encode(), status=status, content_type="application/json"
    )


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


def _next_chunk(pieces: Iterator[str]) -> bytes:
    chunk = bytearray()
    while len(chunk) < _CHUNK and (piece := next(pieces, None)) is not None:
        chunk += piece.encode()
    return bytes(chunk)


async def whole_response(request: web.Request, order: Order, job: Job) -> web.StreamResponse:
    """A large answer is written no faster than its client reads it."""
    await job.take(0)
    completions = job.completions
    pieces = order.new_answer(order, completions).whole()
    tokens = sum(len(each.prompt_token_ids) + len(each.token_ids) for each in completions)
    if tokens + job.logprob_count <= _MOST_VALUES_ON_LOOP:
        return web.Response(body="".join(pieces).encode(), content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    while chunk := await asyncio.to_thread(_next_chunk, pieces):
        await response.prepare(request)
        await response.write(chunk)
    await response.write_eof()
    return response


async def stream_response(request: web.Request, order: Order, job: Job) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    await response.prepare(request)
    answer = order.new_answer(order, job.completions)
    is_slow = order.params.prompt_logprobs is not None  # One delta then spells a whole prompt.
    if text := answer.opening():
        await response.write(text.encode())
    events = answer.events
    try:
        while deltas := await job.take(1 if is_slow else _MOST_DELTAS):
            text = await asyncio.to_thread(events, deltas) if is_slow else events(deltas)
            if text:
                await response.write(text.encode())
        last = answer.closing()
    except ApiError as error:
        last = answer.failure(error)
    await response.write_eof(last.encode())
    return response
