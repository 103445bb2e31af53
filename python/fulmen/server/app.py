"""The routes, and the guards that stand before them."""

import asyncio
import time
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

import fulmen
from fulmen.server.admission import Admission
from fulmen.server.body import read_body
from fulmen.server.engine_thread import EngineThread
from fulmen.server.errors import ApiError, shown
from fulmen.server.fields import Fields
from fulmen.server.intake import Intake
from fulmen.server.keys import caller_of
from fulmen.server.metrics import Metrics
from fulmen.server.order import Order
from fulmen.server.routes import CONVERTING, GENERATING, LOOKUPS, Reader, error_body
from fulmen.server.sending import json_response, stream_response, whole_response
from fulmen.server.served import Served, log
from fulmen.server.settings import Settings
from fulmen.server.trainer_routes import TrainerRoutes

_CLIENT_GONE = 499  # As nginx logs it.
_ERROR_HEADERS = {401: ("WWW-Authenticate", "Bearer"), 429: ("Retry-After", "1")}


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    response = json_response(error_body(request.path, error), error.status)
    if header := _ERROR_HEADERS.get(error.status):
        response.headers.add(*header)
    return response


class Api:
    served: Served
    intake: Intake
    engine: EngineThread

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admission = Admission(settings)
        self.metrics = Metrics(settings.served_model_name[0], lambda: self.admission.open_requests)
        self._trainer = TrainerRoutes(self)
        self.unavailable: str | None = "the model is still loading"
        """Why requests get a 503. The three members above are set before this is cleared."""

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        app = web.Application(middlewares=[guard])
        app.add_routes(
            [
                *(web.post(p, partial(self._generate, read)) for p, read in GENERATING.items()),
                *(web.post(p, partial(self._convert, read)) for p, read in CONVERTING.items()),
                *(web.route(*at, partial(self._look_up, read)) for at, read in LOOKUPS.items()),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/version", self._version),
            ]
        )
        if self.settings.enable_trainer_routes:
            app.add_routes(self._trainer.routes())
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
                caller_of(request.headers, self.settings.api_key)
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

    async def _generate(self, read: Reader[Order], request: web.Request) -> web.StreamResponse:
        """When its client goes, aiohttp cancels it, and leaving the job frees the pages."""
        arrival, caller = time.perf_counter(), caller_of(request.headers, self.settings.api_key)
        with self.admission.request() as take:
            body = await read_body(request, self.settings, take)
            given_id = request.headers.get("X-Request-Id")
            accepted = await self.intake.accept(body, caller, read, given_id)
            del body
            order = accepted.order
            take("tokens", sum(map(len, order.prompts)))
            respond = stream_response if order.delivery.stream else whole_response
            async with self._trainer.job_for(accepted, arrival) as job:
                try:
                    return await respond(request, order, job)
                except asyncio.CancelledError:
                    await self.intake.take_turn()
                    raise

    async def _convert(self, read: Reader[object], request: web.Request) -> web.Response:
        caller = caller_of(request.headers, self.settings.api_key)
        with self.admission.request() as take:
            body = await read_body(request, self.settings, take)
            return await self.intake.read(body, caller, lambda *given: json_response(read(*given)))

    async def _look_up(self, read: Reader[object], request: web.Request) -> web.Response:
        caller = caller_of(request.headers, self.settings.api_key)
        fields = Fields({**request.query, **request.match_info}, caller=caller)
        return json_response(read(fields, self.served))

    def _card(self, name: str) -> dict[str, object]:
        info = self.served.llm.info
        card = {"id": name, "object": "model", "created": self.served.created, "owned_by": "fulmen"}
        if name in self.served.adapters:
            card["parent"] = self.settings.served_model_name[0]
        return card | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}

    async def _models(self, _request: web.Request) -> web.Response:
        cards = [self._card(name) for name in self.served.names]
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
