"""Steps the engine on a thread of its own, and hands each step's updates to the event loop.

That thread only steps and fills grammar masks. Text, stop strings and HTTP are the loop's work,
which it does while the next step runs.
"""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator

from fulmen import _core
from fulmen.server.errors import ApiError, blaming
from fulmen.server.intake import Accepted
from fulmen.server.job import Job
from fulmen.server.metrics import Metrics
from fulmen.server.served import Served

# The engine waits for the loop once it is this far ahead, which bounds the loop's pauses.
_MOST_STEPS_AHEAD = 32


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *given: object) -> None:
    """Calls back on the loop, unless it has closed: a load or a step can outlast a shutdown."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *given)


class EngineThread:
    """`on_fault` is called on the loop if the engine can't go on."""

    def __init__(
        self,
        served: Served,
        metrics: Metrics,
        loop: asyncio.AbstractEventLoop,
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self._llm = served.llm
        self._dispatcher = served.dispatcher
        self._metrics = metrics
        self._most_logprobs = served.settings.max_answer_logprobs
        self._on_fault = on_fault
        self._loop = loop
        self._jobs: set[Job] = set()
        self._refusal: ApiError | None = None

        self._batches: queue.Queue[list[_core.Update]] = queue.Queue(_MOST_STEPS_AHEAD)
        self._changed = threading.Event()
        self._step_began: float | None = None

    def run(self) -> None:
        """The engine's thread. It returns after `stop`, or a fault."""
        try:
            while True:
                self._changed.clear()
                if self._refusal is not None:
                    return
                self._step_began = time.monotonic()
                updates = self._dispatcher.step()
                self._step_began = None
                if updates:
                    self._batches.put(updates)
                    post(self._loop, self._route)
                elif not any(self._llm.stats()[:2]):  # None running, and none waiting.
                    self._changed.wait()
        except Exception as error:
            post(self._loop, self._on_fault, error)

    def seconds_in_step(self) -> float:
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def stop(self, error: ApiError) -> None:
        """Fails the open jobs, and those to come."""
        self._refusal = self._refusal or error
        self._changed.set()
        for job in self._jobs:
            if job.unfinished:
                job.fail(error)

    def abort(self, error: ApiError) -> None:
        """Fails the open jobs. They leave the engine at once, even if a client isn't reading."""
        for job in self._jobs:
            if job.unfinished:
                job.fail(error)
            for request in job.requests:
                self._dispatcher.cancel(request)

    @contextlib.contextmanager
    def job_for(self, accepted: Accepted, arrival: float) -> Iterator[Job]:
        """Leaving it cancels whatever has not finished. If one prompt is refused, none runs."""
        if self._refusal is not None:
            raise self._refusal
        order, prepared = accepted
        job = Job(order, arrival, self._metrics, self._most_logprobs)
        try:
            for i, prompt in enumerate(order.prompts):
                name = order.name_of_prompt(i)
                listener = functools.partial(job.receive, i * order.params.n)
                with blaming(name, order.field_names | {"prompt": name}):
                    request = self._dispatcher.submit(prompt, prepared, listener=listener)
                job.requests.append(request)
            self._jobs.add(job)
            self._changed.set()
            yield job
        finally:
            if job in self._jobs and job.unfinished:
                self._metrics.finished.labels("abort").inc(job.unfinished)
                self._changed.set()
            self._jobs.discard(job)
            while job.requests:  # They refer back to the job.
                self._dispatcher.cancel(job.requests.pop())

    def _route(self) -> None:
        """If the loop has fallen behind, each client gets several steps' tokens in one write."""
        try:
            for _ in range(self._batches.qsize()):
                self._dispatcher.route(self._batches.get_nowait())
        except Exception as error:  # Tokens are lost, and no request may go on with a gap.
            self._on_fault(error)
