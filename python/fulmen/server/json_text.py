"""Writes JSON. A long list can be made as it is written, and never be held whole."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Json = dict[str, Any]

_AT_ONCE = 256

# Its output is ASCII, so no character in a text can end an event's line.
encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


class _LazyList:
    def __init__(self, function: Callable[[Any], object], items: Sequence[object]) -> None:
        self._function = function
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return map(self._function, self._items)


def mapped(function: Callable[[Any], object], items: Sequence[object]) -> Iterable[object]:
    return list(map(function, items)) if len(items) <= _AT_ONCE else _LazyList(function, items)


def json_pieces(value: object) -> Iterator[str]:
    """Encoding holds the GIL, so the long lists that `mapped` gave an object go in slices."""
    if isinstance(value, _LazyList):
        items, lead = iter(value), "["
        while some := list(itertools.islice(items, _AT_ONCE)):
            yield lead + encode_json(some)[1:-1]
            lead = ","
        yield "]"
    elif isinstance(value, dict) and value:
        for i, (key, item) in enumerate(value.items()):
            yield f"{',' if i else '{'}{encode_json(key)}:"
            yield from json_pieces(item)
        yield "}"
    else:
        yield encode_json(value)
