"""Bounds what the open requests hold together. Past a limit, the next one gets a 429."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from fulmen.server.errors import ApiError
from fulmen.server.settings import Settings

Take = Callable[[str, int], None]
"""Counts some of "requests", "bytes" or "tokens" against their limit, until the request ends."""

# Large requests can't crowd out those that take no more than this.
_SMALL = {"requests": 0, "bytes": 2**16, "tokens": 2**12}


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._limits = {
            "requests": settings.max_num_queued_reqs,
            "bytes": settings.max_num_queued_bytes,
            "tokens": settings.max_num_queued_tokens,
        }
        self._held: Counter[str] = Counter()

    @property
    def open_requests(self) -> int:
        return self._held["requests"]

    @contextlib.contextmanager
    def request(self) -> Iterator[Take]:
        own: Counter[str] = Counter()

        def take(kind: str, count: int) -> None:
            others, wanted = self._held[kind] - own[kind], own[kind] + count
            if others and wanted > _SMALL[kind] and others + wanted > self._limits[kind]:
                message = f"the server has {others} {kind} open, and its limit is"
                message += f" {self._limits[kind]}; try again"
                raise ApiError(message, status=429, code="queue_full")
            own[kind] += count
            self._held[kind] += count

        take("requests", 1)
        try:
            yield take
        finally:
            self._held.subtract(own)
