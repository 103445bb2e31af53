"""Sends a job's results: as one JSON object, or as server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence

from aiohttp import web

from fulmen.llm import Completion, Delta
from fulmen.server.choices import Choice, Json
from fulmen.server.errors import ApiError
from fulmen.server.job import Job
from fulmen.server.options import Order

# Its output is ASCII, so no character in a text can end an event's line.
encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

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
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(16)}",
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
        self._choices = [new_choice(i) for i in range(len(completions))]
        self._envelope = _envelope(order, is_chat)
        self._head = f'data: {encode_json(self._envelope)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if order.delivery.include_usage else "]}\n\n"
        self._generated = 0

    def whole(self) -> str:
        generated = sum(len(completion.token_ids) for completion in self._completions)
        usage = _usage(self._order, self._completions, generated)
        head = encode_json(self._envelope | {"usage": usage})
        # Encoding holds the GIL, so it gets one choice at a time.
        pairs = zip(self._choices, self._completions, strict=True)
        choices = (encode_json(choice.whole(completion)) for choice, completion in pairs)
        return f'{head[:-1]},"choices":[{",".join(choices)}]}}'

    def opening(self) -> str:
        return ""

    def events(self, deltas: list[tuple[int, Delta]]) -> str:
        events = ""
        for index, delta in deltas:
            self._generated += len(delta.token_ids)
            if (chunk := self._choices[index].chunk(delta)) is not None:
                tail = self._usage_tail() if self._order.delivery.continuous_usage else self._tail
                events += f"{self._head}{encode_json(chunk)}{tail}"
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


def whole_response(order: Order, completions: Sequence[Completion]) -> web.Response:
    text = order.new_answer(order, completions).whole()
    return web.Response(body=text.encode(), content_type="application/json")


async def stream_response(request: web.Request, order: Order, job: Job) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    await response.prepare(request)
    answer = order.new_answer(order, job.completions)
    is_slow = order.params.prompt_logprobs is not None  # One delta then spells a whole prompt.
    if text := answer.opening():
        await response.write(text.encode())
    events = answer.events
    try:
        while deltas := await job.take():
            text = await asyncio.to_thread(events, deltas) if is_slow else events(deltas)
            if text:
                await response.write(text.encode())
        last = answer.closing()
    except ApiError as error:
        last = answer.failure(error)
    await response.write_eof(last.encode())
    return response
