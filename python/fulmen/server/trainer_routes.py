"""The routes by which a trainer in another process pauses the engine and replaces its weights."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from aiohttp import web

from fulmen.llm.weights import memory_parts
from fulmen.server.body import parse_object, read_body
from fulmen.server.errors import ApiError, blaming
from fulmen.server.fields import Fields
from fulmen.server.intake import Accepted
from fulmen.server.job import Job
from fulmen.server.sending import json_response

if TYPE_CHECKING:
    from fulmen.server.app import Api

_DRAIN_SECONDS = 0.005
_SHUTDOWN_SECONDS = 0.25  # How soon a held request learns of one.


def _option(request: web.Request, name: str, *allowed: str) -> str:
    """From the query, as in vLLM. The first that is allowed is the default."""
    return Fields(dict(request.query)).one_of(name, allowed, allowed[0])


def _check_query(request: web.Request, *known: str) -> None:
    query = Fields(dict(request.query))
    query.pass_over(known)
    query.refuse_others()
    if request.body_exists and known:
        raise ApiError(f"there is a body; expected {' and '.join(known)} in the URL's query")


class TrainerRoutes:
    """They take no place in the server's queue, which the requests that they hold may fill."""

    def __init__(self, api: "Api") -> None:
        self._api = api
        self._is_paused = False
        self._admits = asyncio.Event()
        self._admits.set()
        self._one_at_a_time = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake_up),
            web.post("/update_weights", self._update_weights),
            web.post("/reset_prefix_cache", self._reset_prefix_cache),
            web.get("/is_paused", self._state),
            web.get("/is_sleeping", self._state),
        ]

    @contextlib.asynccontextmanager
    async def job_for(self, accepted: Accepted, arrival: float) -> AsyncIterator[Job]:
        """The engine's job, once no pause and no change is under way."""
        while not self._admits.is_set():
            if self._api.unavailable:
                raise ApiError(self._api.unavailable, status=503)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._admits.wait(), _SHUTDOWN_SECONDS)
        with contextlib.ExitStack() as stack:
            try:
                job = stack.enter_context(self._api.engine.job_for(accepted, arrival))
            except RuntimeError as error:  # It sleeps, or lacks weights.
                if not self._api.settings.enable_trainer_routes:
                    raise
                raise ApiError(str(error), status=503, code="engine_not_ready") from None
            yield job

    async def _state(self, _request: web.Request | None = None) -> web.Response:
        is_sleeping = self._api.served.llm.is_sleeping()
        return json_response({"is_paused": self._is_paused, "is_sleeping": is_sleeping})

    async def _change(self, work: Callable[[], None], mode: str = "wait") -> web.Response:
        """Runs `work` on an idle engine. It goes on to its end if the client leaves."""

        async def change() -> None:
            async with self._one_at_a_time:
                self._admits.clear()
                try:
                    if mode == "abort":
                        message = "the request was aborted by a trainer; send it again"
                        self._api.engine.abort(ApiError(message, status=503, code="aborted"))
                    while any(self._api.served.llm.stats()[:2]):
                        await asyncio.sleep(_DRAIN_SECONDS)
                    await asyncio.to_thread(work)
                except RuntimeError as error:
                    raise ApiError(str(error), status=503) from None
                finally:
                    if not self._is_paused:
                        self._admits.set()

        await asyncio.shield(change())
        return await self._state()

    async def _pause(self, request: web.Request) -> web.Response:
        _check_query(request, "mode", "clear_cache")
        mode = _option(request, "mode", "wait", "abort")
        clears = _option(request, "clear_cache", "true", "True", "false", "False").lower() == "true"

        def pause() -> None:
            self._is_paused = True
            if clears:
                self._api.served.llm.reset_prefix_cache()

        return await self._change(pause, mode)

    async def _resume(self, _request: web.Request) -> web.Response:
        async with self._one_at_a_time:
            self._is_paused = False
            self._admits.set()
        return await self._state()

    async def _sleep(self, request: web.Request) -> web.Response:
        _check_query(request, "level", "mode")
        level = int(_option(request, "level", "1", "2"))
        sleep = functools.partial(self._api.served.llm.sleep, level)
        return await self._change(sleep, _option(request, "mode", "wait", "abort"))

    async def _wake_up(self, request: web.Request) -> web.Response:
        _check_query(request, "tags")
        tags = request.query.getall("tags", [])
        with blaming("tags"):
            memory_parts(tags)
        return await self._change(functools.partial(self._api.served.llm.wake_up, tags))

    async def _update_weights(self, request: web.Request) -> web.Response:
        body = await read_body(request, self._api.settings, lambda _kind, _count: None)
        fields = Fields(parse_object(body))
        folder = fields.need("model_path", str)
        fields.refuse_others()
        with blaming("model_path"):
            return await self._change(lambda: self._api.served.llm.update_weights(folder))

    async def _reset_prefix_cache(self, _request: web.Request) -> web.Response:
        self._api.served.llm.reset_prefix_cache()
        return await self._state()
