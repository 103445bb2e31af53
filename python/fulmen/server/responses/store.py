"""Keeps responses in memory, for `previous_response_id`."""

import threading
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from fulmen.server.errors import ApiError, shown

MOST_BYTES = 2**28
_OVERHEAD = 512


class Stored(NamedTuple):
    """As JSON, whose size is known."""

    history: str
    """The input items, with those of the responses before it."""
    response: str

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response) + _OVERHEAD


class ResponseStore:
    """Each API key has an equal share, so none can read or push out another's responses. Those
    that were used longest ago go first."""

    def __init__(self, key_count: int) -> None:
        self._share = MOST_BYTES // max(key_count, 1)
        self._entries: dict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: dict[str, int] = defaultdict(int)
        self._lock = threading.Lock()

    def put(self, caller: str, response_id: str, stored: Stored) -> None:
        if stored.size > self._share:
            return
        with self._lock:
            self._drop(caller, response_id)
            self._entries[caller][response_id] = stored
            self._sizes[caller] += stored.size
            while self._sizes[caller] > self._share:
                self._drop(caller, next(iter(self._entries[caller])))

    def get(self, caller: str, response_id: str, param: str) -> Stored:
        with self._lock:
            if (stored := self._entries[caller].get(response_id)) is None:
                message = f"{param}: there is no response {shown(response_id)}. It was not stored,"
                message += " or has made room for newer ones; send the whole conversation"
                raise ApiError(message, param, status=404, code="previous_response_not_found")
            self._entries[caller].move_to_end(response_id)
            return stored

    def delete(self, caller: str, response_id: str) -> None:
        with self._lock:
            self._drop(caller, response_id)

    def _drop(self, caller: str, response_id: str) -> None:
        if stored := self._entries[caller].pop(response_id, None):
            self._sizes[caller] -= stored.size
