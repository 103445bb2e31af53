"""What the answers of /v1/responses and /v1/messages have in common."""

from collections.abc import Sequence

from fulmen.llm import Completion, Delta
from fulmen.llm.results import Part
from fulmen.server.order import Order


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
