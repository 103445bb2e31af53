"""The routes, and the guards that stand before them."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

import fulmen
from fulmen.server.body import parse_object, read_body
from fulmen.server.engine_thread import EngineThread
from fulmen.server.errors import ApiError, shown
from fulmen.server.fields import Fields
from fulmen.server.metrics import Metrics
from fulmen.server.options import Order
from fulmen.server.routes import CONVERTING, GENERATING, Reader, error_body
from fulmen.server.sending import json_response, stream_response, whole_response
from fulmen.server.served import Served, log
from fulmen.server.settings import Settings

T = TypeVar("T")

# A small request is read on the event loop, which is quicker than going to a worker and back.
_SMALL_BODY = 4096
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tools")
_GRAMMAR_WORKERS = 4
_CLIENT_GONE = 499  # As nginx logs it.
_ERROR_HEADERS = {401: ("WWW-Authenticate", "Bearer"), 429: ("Retry-After", "1")}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


async def _run(work: Callable[[], T], *, is_slow: bool) -> T:
    return await asyncio.to_thread(work) if is_slow else work()


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    response = json_response(error_body(request.path, error), error.status)
    if header := _ERROR_HEADERS.get(error.status):
        response.headers.add(*header)
    return response


class Api:
    served: Served
    engine: EngineThread

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.unavailable: str | None = "the model is still loading"
        """Why requests get a 503. `served` and `engine` are set before this is cleared."""
        self.open_requests = 0
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        # Their own, so that slow grammars hold up no request that has none.
        self._grammar_workers = ThreadPoolExecutor(_GRAMMAR_WORKERS, "fulmen-grammar")

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        app = web.Application(middlewares=[guard], client_max_size=self.settings.max_body_bytes)
        app.add_routes(
            [
                *(web.post(p, partial(self._generate, read)) for p, read in GENERATING.items()),
                *(web.post(p, partial(self._convert, read)) for p, read in CONVERTING.items()),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/version", self._version),
            ]
        )
        return app

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, gives every error OpenAI's shape, and counts the response."""
        start, status = time.perf_counter(), _CLIENT_GONE
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        try:
            response = await self._answer(request, handler, route)
            status = response.status
            return response
        finally:
            self.metrics.responses.labels(route, status).inc()
            if self.settings.enable_log_requests:
                took = (time.perf_counter() - start) * 1e3
                log.info("%s %s %d %.0f ms", request.remote, shown(request.path), status, took)

    async def _answer(
        self, request: web.Request, handler: Handler, route: str
    ) -> web.StreamResponse:
        try:
            if route != "/health":
                self._check_key(request)
            if self.unavailable and route != "/metrics":
                raise ApiError(self.unavailable, status=503)
            return await handler(request)
        except ApiError as error:
            return _error_response(request, error)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {shown(request.path)}"
            response = _error_response(request, ApiError(message, status=error.status))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:
            return web.Response(status=_CLIENT_GONE)
        except Exception:
            if request.writer.output_size:  # aiohttp logs it, and breaks the connection.
                raise
            log.exception("A request to %s failed", route)
            failure = ApiError("the server failed; its log says why", status=500)
            return _error_response(request, failure)

    def _check_key(self, request: web.Request) -> None:
        if not self.settings.api_key:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = _bytes(given.strip())
        is_known = any(hmac.compare_digest(token, _bytes(key)) for key in self.settings.api_key)
        if scheme.lower() != "bearer" or not is_known:
            message = "the API key is missing or wrong; expected Authorization: Bearer KEY"
            raise ApiError(message, status=401, code="invalid_api_key")

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        """Comes before the body is read, so that the limit also bounds the bodies in memory."""
        if self.open_requests >= (limit := self.settings.max_num_queued_reqs):
            message = f"the server has {limit} requests open, which is its limit; try again"
            raise ApiError(message, status=429, code="queue_full")
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    async def _read(self, request: web.Request, read: Reader[T]) -> T:
        body = await read_body(request, self.settings)
        is_large = len(body) > _SMALL_BODY
        values = await _run(lambda: parse_object(body), is_slow=is_large)
        work = partial(read, Fields(values), self.served)
        if any(values.get(name) for name in _GRAMMAR_FIELDS):
            return await asyncio.get_running_loop().run_in_executor(self._grammar_workers, work)
        return await _run(work, is_slow=is_large)

    async def _generate(self, read: Reader[Order], request: web.Request) -> web.StreamResponse:
        """When its client goes, aiohttp cancels it, and leaving the job frees the pages."""
        arrival = time.perf_counter()
        with self._admitted():
            order = await self._read(request, read)
            with self.engine.job_for(order, arrival) as job:
                if order.delivery.stream:
                    return await stream_response(request, order, job)
                await job.take()
                completions = job.completions
            is_slow = order.params.logprobs is not None or order.params.prompt_logprobs is not None
            return await _run(lambda: whole_response(order, completions), is_slow=is_slow)

    async def _convert(self, read: Reader[object], request: web.Request) -> web.Response:
        with self._admitted():
            return await self._read(request, lambda *given: json_response(read(*given)))

    def _card(self, name: str) -> dict[str, object]:
        info = self.served.llm.info
        card = {"id": name, "object": "model", "created": self.served.created, "owned_by": "fulmen"}
        return card | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}

    async def _models(self, _request: web.Request) -> web.Response:
        cards = [self._card(name) for name in self.settings.served_model_name]
        return json_response({"object": "list", "data": cards})

    async def _model(self, request: web.Request) -> web.Response:
        return json_response(self._card(self.served.check_name(request.match_info["name"])))

    async def _health(self, _request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _version(self, _request: web.Request) -> web.Response:
        return json_response({"version": fulmen.__version__})

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self.metrics.registry), headers={"Content-Type": kind})
