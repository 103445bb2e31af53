"""Sends a job's results: as one JSON object, or as server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence

from aiohttp import web

from fulmen.llm import Completion, Delta
from fulmen.server.choices import Json
from fulmen.server.errors import ApiError
from fulmen.server.job import Job
from fulmen.server.options import Order

# Its output is ASCII, so no character in a text can end an event's line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_EVENT_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(body).encode(), status=status, content_type="application/json")


def _envelope(order: Order) -> Json:
    kind = "chat.completion.chunk" if order.delivery.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if order.is_chat else 'cmpl'}-{secrets.token_hex(16)}",
        "object": kind if order.is_chat else "text_completion",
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


def whole_response(order: Order, completions: Sequence[Completion]) -> web.Response:
    generated = sum(len(completion.token_ids) for completion in completions)
    head = _encode(_envelope(order) | {"usage": _usage(order, completions, generated)})
    # Encoding holds the GIL, so it gets one choice at a time.
    choices = (_encode(order.new_choice(i).whole(each)) for i, each in enumerate(completions))
    text = f'{head[:-1]},"choices":[{",".join(choices)}]}}'
    return web.Response(body=text.encode(), content_type="application/json")


class _Events:
    """Writes one stream's events. All that they have in common is encoded once."""

    def __init__(self, order: Order, completions: Sequence[Completion]) -> None:
        self._order = order
        self._completions = completions
        self._choices = [order.new_choice(i) for i in range(len(completions))]
        self._head = f'data: {_encode(_envelope(order))[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if order.delivery.include_usage else "]}\n\n"
        self._generated = 0

    def of(self, deltas: list[tuple[int, Delta]]) -> str:
        events = ""
        for index, delta in deltas:
            self._generated += len(delta.token_ids)
            if (chunk := self._choices[index].chunk(delta)) is not None:
                tail = self._usage_tail() if self._order.delivery.continuous_usage else self._tail
                events += f"{self._head}{_encode(chunk)}{tail}"
        return events

    def usage(self) -> str:
        return self._head + self._usage_tail() if self._order.delivery.include_usage else ""

    def _usage_tail(self) -> str:
        usage = _usage(self._order, self._completions, self._generated)
        return f'],"usage":{_encode(usage)}}}\n\n'


async def stream_response(request: web.Request, order: Order, job: Job) -> web.StreamResponse:
    """A failure after the headers is an event with an `error`, which OpenAI's clients raise."""
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    await response.prepare(request)
    events = _Events(order, job.completions)
    is_slow = order.params.prompt_logprobs is not None  # One delta then spells a whole prompt.
    try:
        while deltas := await job.take():
            text = await asyncio.to_thread(events.of, deltas) if is_slow else events.of(deltas)
            if text:
                await response.write(text.encode())
        last = events.usage()
    except ApiError as error:
        last = f"data: {_encode(error.body())}\n\n"
    await response.write_eof(f"{last}data: [DONE]\n\n".encode())
    return response
