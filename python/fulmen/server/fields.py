"""Takes typed fields out of a JSON object, with errors that give each one's path."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from fulmen.server.errors import ApiError, shown, unexpected

T = TypeVar("T")

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def typed(value: Any, kind: type[T], param: str) -> T:
    """JSON has one kind of number, so 2.0 is an integer and 2 is a float. true is neither."""
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    elif kind is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    if type(value) is not kind:
        raise unexpected(param, value, _KINDS[kind])
    return value


def token_ids(value: object, param: str) -> list[int]:
    items = typed(value, list, param)
    if set(map(type, items)) <= {int}:
        return items
    return [typed(item, int, f"{param}[{i}]") for i, item in enumerate(items)]


class Fields:
    """A field that is null counts as absent. `caller` stands for the API key of a whole body."""

    def __init__(self, value: object, path: str = "", *, caller: str = "") -> None:
        self.caller = caller
        self._values: dict[str, Any] = typed(value, dict, path)
        self._prefix = f"{path}." if path else ""
        self._known: set[str] = set()

    def path(self, name: str) -> str:
        return self._prefix + name

    def raw(self, name: str) -> Any:
        self._known.add(name)
        return self._values.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        return None if value is None else typed(value, kind, self.path(name))

    def need(self, name: str, kind: type[T]) -> T:
        return typed(self.raw(name), kind, self.path(name))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, bool)
        return default if value is None else value

    def one_of(self, name: str, allowed: Collection[str], default: str | None = None) -> str:
        value = self.raw(name)
        value = default if value is None else value
        if not isinstance(value, str) or value not in allowed:
            raise unexpected(self.path(name), value, " or ".join(map(shown, allowed)))
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.raw(name), self.path(name))

    def optional(self, name: str) -> "Fields":
        """An object that may be absent."""
        return Fields(self.get(name, dict) or {}, self.path(name))

    def each(self, name: str, most: int) -> "list[Fields]":
        """The objects in a list that may be absent."""
        items = self.at_most(name, self.get(name, list) or [], most)
        return [Fields(item, f"{self.path(name)}[{i}]") for i, item in enumerate(items)]

    def at_most(self, name: str, items: Any, most: int) -> Any:
        if len(items) > most:
            param = self.path(name)
            raise ApiError(f"{param} has {len(items)} entries; expected at most {most}", param)
        return items

    def pass_over(self, names: Collection[str]) -> None:
        self._known.update(names)

    def only_defaults(self, defaults: Mapping[str, object]) -> None:
        """For features that the server lacks, and that clients turn off by name."""
        for name, default in defaults.items():
            if self.raw(name) not in (None, default):
                raise ApiError(f"{self.path(name)} is not supported", self.path(name))

    def others(self) -> list[str]:
        """The fields that nothing has asked for."""
        return [
            k for k, value in self._values.items() if value is not None and k not in self._known
        ]

    def refuse_others(self) -> None:
        """A field that nothing has asked for would silently have no effect."""
        for name in self.others():
            param = self.path(name[:80])
            close = difflib.get_close_matches(name[:80], self._known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            message = f"{shown(param)} is not a known field{hint}"
            raise ApiError(message, param, code="unknown_parameter")
