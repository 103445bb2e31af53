"""A row to be measured, and the named sets that rows are chosen from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Generic, NamedTuple, TypeVar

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


class Method(NamedTuple):
    """How a row is timed."""

    # Bursts for each contender.
    rounds: int = 3
    # Shorter bursts and rests, and less searching for a peer's best layout.
    quick: bool = False
    # Attention tries every peer and layout on every shape, whatever similar shapes have shown.
    thorough: bool = False


class Sample(NamedTuple):
    """Which shapes a random suite has. A smaller size gives the first of a larger one's."""

    seed: int = 0
    size: int = 100

    def draw(self, one: Callable[[Random], ShapeT]) -> list[ShapeT]:
        rng = Random(self.seed)
        return [one(rng) for _ in range(self.size)]


@dataclass(frozen=True)
class Suite(Generic[ShapeT]):
    """Shapes that share their peers, their unit and a summary."""

    about: str
    # The shapes, or how to draw one.
    source: Sequence[ShapeT] | Callable[[Random], ShapeT]
    peers: tuple[str, ...]
    device: str = "cuda"

    def shapes(self, sample: Sample) -> Sequence[ShapeT]:
        return sample.draw(self.source) if callable(self.source) else self.source


@dataclass(frozen=True)
class Catalogue(Generic[ShapeT]):
    """A benchmark's suites, and how it reads a shape that is in none of them."""

    about: str
    suites: Mapping[str, Suite[ShapeT]]
    example: str
    # (text, device) to a shape, the name of its kind and its peers. Raises ValueError.
    parse: Callable[[str, str], tuple[ShapeT, str, tuple[str, ...]]]

    def select(
        self, names: Sequence[str] | None, texts: Sequence[str], device: str, sample: Sample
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
            for shape in self.suites[name].shapes(sample)
        ]
        given = [
            Case(f"custom {kind}", shape, False, device, (FULMEN, *peers))
            for shape, kind, peers in (self.parse(text, device) for text in texts)
        ]
        return named + sorted(given, key=lambda case: case.suite)
