"""The server's life: listen, load, serve, and then drain or fail."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fulmen.llm.command import load
from fulmen.server.app import Api
from fulmen.server.engine_thread import EngineThread, post
from fulmen.server.errors import ApiError
from fulmen.server.intake import Intake
from fulmen.server.served import Served, log
from fulmen.server.settings import Launch

# After a step, the engine's thread waits this long at most for the event loop to yield the GIL.
_SWITCH_SECONDS = 0.0002
_WATCH_SECONDS = 0.25
_FLUSH_SECONDS = 2
_BACKLOG = 4096
_WORKERS = 4  # For large answers. They share the GIL with the loop.


class _Stalls:
    """Drops the clients that have stopped reading. Watching from outside costs a write nothing."""

    def __init__(self, server: web.Server, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # Bytes, and since when.

    def check(self) -> None:
        now, before = time.monotonic(), self._unsent
        self._unsent = {}
        for connection in self._server.connections:
            transport = connection.transport
            if transport is None or not (size := transport.get_write_buffer_size()):
                continue
            last_size, since = before.get(transport, (0, now))
            if size == last_size and now - since > self._timeout:
                transport.abort()
            else:
                self._unsent[transport] = (size, since if size == last_size else now)


class _Server:
    def __init__(self, launch: Launch) -> None:
        self._settings, self._model, self._options = launch
        self._api = Api(self._settings)
        self._engine: EngineThread | None = None
        self._signals = 0
        self._fault: BaseException | None = None
        self._ending = asyncio.Event()
        self._thread: threading.Thread | None = None

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_WORKERS, "fulmen-worker"))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)
        runner = web.AppRunner(
            self._api.application(),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=self._settings.client_timeout,  # It runs until the headers are whole.
            shutdown_timeout=_FLUSH_SECONDS,
        )
        await runner.setup()
        try:
            await self._listen(runner)
            self._thread = threading.Thread(
                target=self._run_engine, args=[loop], name="fulmen-engine", daemon=True
            )
            self._thread.start()
            assert runner.server is not None
            watch = asyncio.create_task(self._watch(runner.server))
            await self._ending.wait()
            await self._drain(runner.server)
            watch.cancel()
        finally:
            await runner.cleanup()
        if self._fault is not None and self._engine is None:
            raise self._fault
        return 0 if self._fault is None else 1

    def close(self) -> bool:
        """Frees the model, unless its thread is still busy with it."""
        if self._engine is None or self._thread is None:
            return False
        self._thread.join(_FLUSH_SECONDS)
        if self._thread.is_alive():
            return False
        self._api.served.llm.close()
        return True

    async def _listen(self, runner: web.AppRunner) -> None:
        settings = self._settings
        if settings.uds:
            await web.UnixSite(runner, settings.uds, backlog=_BACKLOG).start()
            log.info("Listening on %s", settings.uds)
        else:
            await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
            host, port = runner.addresses[0][:2]
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def _run_engine(self, loop: asyncio.AbstractEventLoop) -> None:
        """The thread that loads the model is the one that steps it."""
        try:
            served = Served(load(self._model, self._options), self._settings)
        except Exception as error:
            post(loop, self._on_fault, error)
            return
        gc.collect()
        gc.freeze()  # Full collections then skip the libraries' objects, and pause far less.
        self._api.metrics.watch(served.llm)
        engine = EngineThread(served, self._api.metrics, loop, self._on_fault)
        post(loop, self._open, served, engine)
        engine.run()

    def _open(self, served: Served, engine: EngineThread) -> None:
        self._api.served, self._api.intake = served, Intake(served)
        self._api.engine = self._engine = engine
        if not self._ending.is_set():
            self._api.unavailable = None
            log.info("Serving %s", ", ".join(self._settings.served_model_name))

    def _on_signal(self) -> None:
        self._signals += 1
        self._api.unavailable = "the server is shutting down"
        self._ending.set()

    def _on_fault(self, error: BaseException) -> None:
        if self._fault is not None:
            return
        self._fault = error
        self._api.unavailable = "the engine has failed"
        if self._engine is not None:
            log.error("fulmen: error: the engine failed: %s: %s", type(error).__name__, error)
            self._engine.stop(ApiError("the engine has failed", status=500, code="engine_failed"))
        self._ending.set()

    async def _watch(self, server: web.Server) -> None:
        stalls = _Stalls(server, self._settings.client_timeout)
        limit = self._settings.step_timeout
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            stalls.check()
            if self._engine is not None and (failure := self._api.served.llm.failure):
                self._on_fault(RuntimeError(failure))
            if self._engine is not None and self._engine.seconds_in_step() > limit:
                self._on_fault(TimeoutError(f"a step has run past --step-timeout, {limit:g} s"))

    async def _drain(self, server: web.Server) -> None:
        """Waits for the open requests and their last bytes, unless a second signal comes."""

        def is_busy() -> bool:
            transports = (connection.transport for connection in server.connections)
            unsent = any(each and each.get_write_buffer_size() for each in transports)
            return self._api.admission.open_requests > 0 or unsent

        if self._fault is None:
            log.info("Shutting down; open requests: %d", self._api.admission.open_requests)
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while is_busy() and time.monotonic() < deadline and self._signals < 2 and not self._fault:
            await asyncio.sleep(0.01)
        if self._engine is not None:
            self._engine.stop(ApiError("the server shut down", status=503, code="shutting_down"))


def _is_not_bad_http(record: logging.LogRecord) -> bool:
    """A client that doesn't speak HTTP gets a 400. Its bytes stay out of the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _set_up_process() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("aiohttp.server").addFilter(_is_not_bad_http)
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The usual soft limit, 1,024 files, is less than the queue has connections.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def serve(launch: Launch) -> int:
    """Runs until a signal or a fault, and returns the exit status. It takes over the process."""
    _set_up_process()
    server = _Server(launch)
    status = asyncio.run(server.run())
    if status != 0 or not server.close():
        # A load or a step is still under way, or freeing memory would wait for a broken GPU.
        sys.stderr.flush()
        os._exit(status)
    return status
