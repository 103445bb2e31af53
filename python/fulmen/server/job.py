"""One HTTP request's share of the engine. It lives on the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from fulmen.llm import Completion, Delta
from fulmen.llm.dispatch import Request
from fulmen.server.errors import ApiError
from fulmen.server.metrics import Metrics
from fulmen.server.order import Order


class _Completions(Sequence[Completion]):
    """Those of several requests with one n. Looking at one doesn't make the others."""

    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests

    def __len__(self) -> int:
        return sum(request.n for request in self._requests)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        place, own = divmod(index, self._requests[0].n)
        return self._requests[place].output(own).completion


class Job:
    """Collects deltas until its handler comes for them, so that a slow client delays no one."""

    def __init__(self, order: Order, arrival: float, metrics: Metrics, most_logprobs: int) -> None:
        self.requests: list[Request] = []
        self.unfinished = len(order.prompts) * order.params.n
        self.logprob_count = order.prompt_logprob_count
        self._most_logprobs = most_logprobs
        self._order = order
        self._arrival = arrival
        self._metrics = metrics
        self._last_times: list[float | None] = [None] * self.unfinished
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._failure: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def completions(self) -> Sequence[Completion]:
        return _Completions([*self.requests])

    def receive(self, first_index: int, delta: Delta) -> None:
        """`first_index` is the number of the first choice of the delta's prompt."""
        if self._failure:  # The deltas that were lost must leave no gap.
            return
        index = first_index + delta.completion.index
        now, last = time.perf_counter(), self._last_times[index]
        self._last_times[index] = now
        if last is None:
            self._metrics.first_token.observe(now - self._arrival)
            self._metrics.queue_time.observe(delta.completion.queue_seconds)
        else:
            self._metrics.inter_token.observe(now - last)

        if reason := delta.finish_reason:
            self.unfinished -= 1
            self._metrics.finished.labels(reason).inc()
            self._metrics.latency.observe(now - self._arrival)
        for entry in delta.logprobs or ():
            self.logprob_count += 1 + len(entry.top)
        if reason == "error":
            self.fail(self._error_of(delta.completion))
        elif self.logprob_count > self._most_logprobs:
            message = f"the answer grew past the limit of {self._most_logprobs} log-probabilities"
            self.fail(ApiError(message, self._order.field_names["logprobs"]))
        elif self._order.delivery.stream:
            self._deltas.append((index, delta))
            self._wake()
        elif self.unfinished == 0:
            self._wake()

    def fail(self, error: ApiError) -> None:
        self._failure = self._failure or error
        self._wake()

    async def take(self, most: int) -> list[tuple[int, Delta]]:
        """The next deltas, each with its choice's number. There are none once it has ended."""
        if self._deltas:
            await asyncio.sleep(0)  # A client that is catching up takes turns with the others.
        elif self.unfinished and not self._failure:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure and not self._deltas:
            raise self._failure
        return [self._deltas.popleft() for _ in range(min(most, len(self._deltas)))]

    def _error_of(self, completion: Completion) -> ApiError:
        if (grammar := self._order.grammar) and completion.stop_reason:
            return ApiError(f"{grammar.name}: {completion.stop_reason}", grammar.name)
        message = "no token could be chosen: the logits were not finite, or all were ruled out"
        return ApiError(message, status=500, code="no_token")

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
