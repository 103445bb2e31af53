"""What /v1/responses and /v1/messages have in common."""

from collections.abc import Sequence

from fulmen.llm import Completion, Delta
from fulmen.llm.grammar import json_rule
from fulmen.llm.results import Part
from fulmen.server.choices import Extras
from fulmen.server.dialogue import Json
from fulmen.server.errors import blaming, shown
from fulmen.server.fields import Fields
from fulmen.server.options import Delivery, Order, read_sampling
from fulmen.server.served import log

_MOST_LOGGED = 256
_logged: set[str] = set()


def ignore_others(fields: Fields, kind: str = "") -> None:
    """These clients add fields with each release, and a refusal would lock them out. `kind` names
    the object, as its path may have an index."""
    for name in fields.others():
        text = shown(f"{kind}.{name}" if kind else fields.path(name))
        if text not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(text)
            log.warning("Ignoring the unknown field %s", text)


def optional(fields: Fields, name: str) -> Fields:
    """An object that may be absent."""
    return Fields(fields.get(name, dict) or {}, fields.path(name))


def read_options(fields: Fields) -> tuple[Json, Delivery]:
    """The arguments of SamplingParams, for one completion without log-probabilities."""
    fields.only_defaults({"prompt_logprobs": None})
    delivery = Delivery(fields.flag("stream"), False, False, Extras(False, False, False))
    return read_sampling(fields, 1), delivery


def schema_answer(given: Fields, schema: Json | None = None) -> tuple[str, str]:
    """A Dialogue's `answer`: `schema`, or else the one that is given."""
    param = given.path("schema")
    with blaming(param):
        return json_rule(schema or given.need("schema", dict), param), param


class PartAnswer:
    """An `Answer` whose stream opens, fills and closes one part of the reply after another."""

    def __init__(self, order: Order, completions: Sequence[Completion]) -> None:
        self._order = order
        (self._completion,) = completions
        self._part: Part | None = None
        self._index = -1

    def events(self, deltas: list[tuple[int, Delta]]) -> str:
        events = ""
        for _, delta in deltas:
            for part, text in delta.pieces:
                if part is not self._part:
                    events += self._go_to(part)
                events += self._piece(text)
        return events

    def _go_to(self, part: Part | None) -> str:
        events = self._close(self._part) if self._part else ""
        self._part, self._index = part, self._index + 1
        return events + self._open(part) if part else events

    def _open(self, part: Part) -> str:
        raise NotImplementedError

    def _piece(self, text: str) -> str:
        """This runs for every token, so `_open` encodes the rest of its event beforehand."""
        raise NotImplementedError

    def _close(self, part: Part) -> str:
        raise NotImplementedError
