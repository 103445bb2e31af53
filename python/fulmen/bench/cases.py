"""A row to be measured, and the named sets that rows are chosen from."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fulmen.bench.records import FULMEN, AnyShape

ShapeT = TypeVar("ShapeT", bound=AnyShape)


@dataclass(frozen=True)
class Case(Generic[ShapeT]):
    """One row to measure."""

    suite: str
    shape: ShapeT
    backward: bool
    device: str
    contenders: tuple[str, ...]


@dataclass(frozen=True)
class Suite(Generic[ShapeT]):
    """Shapes that share their peers, their unit and a summary."""

    about: str
    shapes: Sequence[ShapeT]
    peers: tuple[str, ...]
    device: str = "cuda"


@dataclass(frozen=True)
class Catalogue(Generic[ShapeT]):
    """A benchmark's suites, and how it reads a shape that is in none of them."""

    about: str
    suites: Mapping[str, Suite[ShapeT]]
    example: str
    # (text, device) to a shape, the name of its kind and its peers. Raises ValueError.
    parse: Callable[[str, str], tuple[ShapeT, str, tuple[str, ...]]]

    def select(
        self, names: Sequence[str] | None, texts: Sequence[str], device: str
    ) -> list[Case[ShapeT]]:
        """The named suites and the given shapes; with neither, every suite for the device."""
        runnable = [name for name, suite in self.suites.items() if suite.device in (device, "cpu")]
        if names is None:
            names = [] if texts else [n for n in runnable if self.suites[n].device == device]
        elif "all" in names:
            names = runnable
        if stranded := [name for name in names if name not in runnable]:
            choices = " and ".join(runnable)
            raise ValueError(f"the {stranded[0]} suite needs a GPU; on the CPU there are {choices}")
        named = [
            Case(name, shape, False, self.suites[name].device, (FULMEN, *self.suites[name].peers))
            for name in names
            for shape in self.suites[name].shapes
        ]
        given = [
            Case(f"custom {kind}", shape, False, device, (FULMEN, *peers))
            for shape, kind, peers in (self.parse(text, device) for text in texts)
        ]
        return named + sorted(given, key=lambda case: case.suite)


def spread_lengths(count: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Lengths spread geometrically, in no order."""
    lengths = [round(shortest * (longest / shortest) ** (i / (count - 1))) for i in range(count)]
    random.Random(0).shuffle(lengths)
    return tuple(lengths)
