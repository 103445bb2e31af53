"""Sends a job's results: as one JSON object, or as server-sent events."""

import asyncio
from collections.abc import Iterator

from aiohttp import web

from fulmen.server.errors import ApiError
from fulmen.server.job import Job
from fulmen.server.json_text import encode_json
from fulmen.server.order import Order

_CHUNK = 2**18
_MOST_DELTAS = 256
_MOST_VALUES_ON_LOOP = 2**14
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=encode_json(body).encode(), status=status, content_type="application/json"
    )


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
