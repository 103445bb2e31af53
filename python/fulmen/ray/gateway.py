"""Takes the HTTP requests, and passes each to the replica that Ray picks for its conversation."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from fulmen.ray.affinity import session_of
from fulmen.ray.replica import Call, Head
from fulmen.server.body import gather_body, parse_object
from fulmen.server.errors import ApiError
from fulmen.server.keys import caller_of
from fulmen.server.routes import error_body
from fulmen.server.settings import Settings

_REQUEST_HEADERS = ("authorization", "x-api-key", "x-request-id", "content-encoding")
_TRIES_PER_REPLICA = 16
_LOST = "a replica was lost; try again"


class Gateway:
    def __init__(self, replicas: Any, count: int, settings: Settings) -> None:
        self._replicas = replicas
        self._count = count
        self._settings = settings

    async def __call__(self, request: Request) -> Response:
        path = request.url.path
        headers = {x: request.headers[x] for x in _REQUEST_HEADERS if x in request.headers}
        try:
            if path != "/health":
                caller_of(request.headers, self._settings.api_key)
            if path == "/metrics":
                return await self._metrics(headers)
            body = await gather_body(request.stream(), self._settings)
            call = Call(request.method, path, headers, body)
            return await self._forward(call, request.headers.get("x-session-id"))
        except ApiError as error:
            return JSONResponse(error_body(path, error), error.status)

    def _sessions(self, call: Call, given: str | None) -> Iterator[str]:
        """Those to try in turn, as Ray can't be asked for a replica by name. Others follow while
        the replica's server is dead, or doesn't have a stored response."""
        body = {}
        with contextlib.suppress(ApiError):  # The replica says what is wrong with it.
            body = parse_object(call.body)
        yield given or session_of(body) or secrets.token_hex(8)
        yield from (secrets.token_hex(8) for _ in range(_TRIES_PER_REPLICA * self._count))

    async def _forward(self, call: Call, session: str | None) -> Response:
        answer = None
        for name in self._sessions(call, session):
            parts = self._replicas.options(stream=True, session_id=name).answer.remote(call)
            try:
                head: Head = await anext(parts)
            except StopAsyncIteration:
                continue
            except RayError:
                raise ApiError(_LOST, status=503) from None
            except asyncio.CancelledError:
                parts.cancel()
                raise
            answer = StreamingResponse(_until_cancelled(parts), *head)
            if head.status != 404 or not call.path.startswith("/v1/responses"):
                break
        if answer is None:
            raise ApiError(_LOST, status=503)
        return answer

    async def _metrics(self, headers: dict[str, str]) -> Response:
        """Those of all replicas, with a label for each."""
        families: dict[str, Metric] = {}
        asked = self._replicas.broadcast("metrics", headers)
        for result in await asked.results_async(return_exceptions=True):
            if isinstance(result, BaseException):
                continue
            label = {"replica": result[0]}
            for family in text_string_to_metric_families(result[1]):
                own, family.samples = family.samples, []
                joined = families.setdefault(family.name, family)
                joined.samples += [each._replace(labels=each.labels | label) for each in own]
        registry: Any = SimpleNamespace(collect=families.values)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


async def _until_cancelled(parts: Any) -> AsyncIterator[bytes]:
    try:
        async for chunk in parts:
            yield chunk
    finally:
        parts.cancel()
