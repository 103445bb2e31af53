"""One HTTP request's share of the engine. It lives on the event loop."""

import asyncio
import time

from fulmen.llm import Completion, Delta
from fulmen.llm.dispatch import Request
from fulmen.server.errors import ApiError
from fulmen.server.metrics import Metrics

_MOST_AT_ONCE = 256


class Job:
    """Collects deltas until its handler comes for them, so that a slow client delays no one."""

    def __init__(self, choice_count: int, streamed: bool, arrival: float, metrics: Metrics) -> None:
        self.requests: list[Request] = []
        self.unfinished = choice_count
        self._streamed = streamed
        self._arrival = arrival
        self._metrics = metrics
        self._last_times: list[float | None] = [None] * choice_count
        self._deltas: list[tuple[int, Delta]] = []
        self._failure: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def completions(self) -> list[Completion]:
        return [output.completion for request in self.requests for output in request.outputs]

    def receive(self, first_index: int, delta: Delta) -> None:
        """`first_index` is the number of the first choice of the delta's prompt."""
        index = first_index + delta.completion.index
        now, last = time.perf_counter(), self._last_times[index]
        self._last_times[index] = now
        if last is None:
            self._metrics.first_token.observe(now - self._arrival)
        else:
            self._metrics.inter_token.observe(now - last)

        if reason := delta.finish_reason:
            self.unfinished -= 1
            self._metrics.finished.labels(reason).inc()
            self._metrics.latency.observe(now - self._arrival)
        if reason == "error":
            message = "no token could be chosen: the logits were not finite, or all were ruled out"
            self.fail(ApiError(message, status=500, code="no_token"))
        elif self._streamed:
            self._deltas.append((index, delta))
            self._wake()
        elif self.unfinished == 0:
            self._wake()

    def fail(self, error: ApiError) -> None:
        self._failure = self._failure or error
        self._wake()

    async def take(self) -> list[tuple[int, Delta]]:
        """The next deltas, each with its choice's number. There are none once it has ended."""
        if self._deltas:
            await asyncio.sleep(0)  # A client that is catching up takes turns with the others.
        elif self.unfinished and not self._failure:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure and not self._deltas:
            raise self._failure
        deltas = self._deltas[:_MOST_AT_ONCE]
        del self._deltas[:_MOST_AT_ONCE]
        return deltas

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
