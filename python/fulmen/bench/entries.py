"""Sets up and times each contender of a row. Whatever goes wrong becomes its status."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fulmen.bench import timing
from fulmen.bench.attention.contenders import refusal
from fulmen.bench.cases import Method
from fulmen.bench.check import WrongResultError
from fulmen.bench.records import Result, describe, first_line, is_peer


class Entry(NamedTuple):
    result: Result
    # None if there is nothing to time.
    entrant: timing.Entrant | None = None
    # How many times one call of the entrant does the result's work.
    repeats: int = 1


def set_up(name: str, result: Result, prepare: Callable[[], tuple[timing.Call, int]]) -> Entry:
    """`prepare` checks the contender, and returns the call to time and its repeats."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            call, repeats = prepare()
            cautions = (str(w.message) for w in warned if issubclass(w.category, UserWarning))
            result.note = first_line(next(cautions, ""))
            entrant = timing.Entrant(call, result.work * repeats, peer=is_peer(name))
            return Entry(result, entrant, repeats)
        except WrongResultError as error:
            result.status, result.note = "wrong", str(error)
        except Exception as error:
            reason = refusal(error, warned)
            result.status = "refused" if reason else "failed"
            result.note = first_line(reason) if reason else describe(error)
    return Entry(result)


def time_entries(entries: Sequence[Entry], clock: timing.Clock, method: Method) -> None:
    """Times the entries afresh, and writes what was found to their results."""
    entered = [(entry, entry.entrant) for entry in entries if entry.entrant is not None]
    for _, entrant in entered:
        entrant.samples = []
    timing.take_turns([entrant for _, entrant in entered], clock, method)
    for (result, _, repeats), entrant in entered:
        result.samples = [seconds / repeats for seconds in entrant.samples]
        if entrant.failure is not None:
            result.status, result.note = "failed", describe(entrant.failure)


def fastest(entries: Sequence[Entry], clock: timing.Clock, method: Method) -> Entry:
    """The fastest of one contender's layouts. Its note says so if another layout failed."""
    if len(entries) == 1:
        return entries[0]
    time_entries(entries, clock, method)
    working = [entry for entry in entries if entry.result.status == "ok"]
    if not working:
        return Entry(entries[0].result)
    best = min(working, key=lambda entry: entry.result.seconds)
    for other, _, _ in entries:
        if other.status in ("wrong", "failed") and not best.result.note:
            best.result.note = f"but as {other.layout}, {other.status}: {other.note}"
    return best
