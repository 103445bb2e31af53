"""Sends a job's results: as one JSON object, or as server-sent events."""

import json
import secrets
import time
from collections.abc import Sequence

from aiohttp import web

from fulmen.llm import Completion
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


async def stream_response(request: web.Request, order: Order, job: Job) -> web.StreamResponse:
    """A failure after the headers is an event with an `error`, which OpenAI's clients raise."""
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    await response.prepare(request)
    delivery, completions = order.delivery, job.completions
    choices = [order.new_choice(i) for i in range(len(completions))]
    head = f'data: {_encode(_envelope(order))[:-1]},"choices":['
    tail = '],"usage":null}\n\n' if delivery.include_usage else "]}\n\n"
    generated = 0

    def usage_tail() -> str:
        return f'],"usage":{_encode(_usage(order, completions, generated))}}}\n\n'

    try:
        while deltas := await job.take():
            events = ""
            for index, delta in deltas:
                generated += len(delta.token_ids)
                if (chunk := choices[index].chunk(delta)) is not None:
                    end = usage_tail() if delivery.continuous_usage else tail
                    events += f"{head}{_encode(chunk)}{end}"
            if events:
                await response.write(events.encode())
        last = head + usage_tail() if delivery.include_usage else ""
    except ApiError as error:
        last = f"data: {_encode(error.body())}\n\n"
    await response.write_eof(f"{last}data: [DONE]\n\n".encode())
    return response
