"""Reads a window and packed sequences out of the predicate that transformers has composed.

The predicate is called on symbols, which torch.compile can follow as it can't a look into closures.
What is not understood is evaluated as a dense mask, so a new kind costs speed and not correctness.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

Window = tuple[int | None, int | None]


class Pattern(NamedTuple):
    window: Window
    """As `attention`'s. A right bound of 0 is causal."""
    sequences: Tensor | None
    """[B, S]: a query sees only keys that have its number."""


def read_pattern(predicate: Callable[..., Any]) -> Pattern | None:
    """None if the predicate says anything else."""
    try:
        with _Lookups():
            condition = predicate(_Index("batch"), _Symbol(), _Index("query"), _Index("key"))
    except (AttributeError, TypeError):
        return None
    if not isinstance(condition, _Condition) or len(condition.tables) > 1:
        return None
    # Within a packed sequence positions rise by one, so they are as far apart as indices.
    if condition.by_position and not condition.tables:
        return None
    left = min(condition.lefts) if condition.lefts else None
    right = min(condition.rights) if condition.rights else None
    return Pattern((left, right), condition.tables[0] if condition.tables else None)


class _Symbol:
    """A value that is not understood, nor is anything computed from it."""

    device = None

    def _unknown(self, *_: Any, **__: Any) -> Any:
        return _Symbol()

    __add__ = __sub__ = __floordiv__ = __abs__ = __and__ = __or__ = new_zeros = _unknown
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def to(self, *_: object) -> "_Symbol":
        return self


class _Lookups(TorchFunctionMode):
    """Lets the predicate index its tensors with symbols."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> _Symbol:
        if function == Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == 2:
            batch, token = args[1]
            if _is_bare(batch, "batch") and (_is_bare(token, "query") or _is_bare(token, "key")):
                return _Index(token.axis, args[0])
        return _Symbol()


class _Condition(_Symbol):
    """The key lies within every bound of the query, and has its number in every table."""

    def __init__(
        self,
        lefts: tuple[int, ...] = (),
        rights: tuple[int, ...] = (),
        tables: tuple[Tensor, ...] = (),
        by_position: bool = False,
    ) -> None:
        self.lefts, self.rights, self.tables, self.by_position = lefts, rights, tables, by_position

    def __and__(self, other: Any) -> _Symbol:
        if not isinstance(other, _Condition):
            return _Symbol()
        return _Condition(
            self.lefts + other.lefts,
            self.rights + other.rights,
            self.tables + other.tables,
            self.by_position or other.by_position,
        )


class _Index(_Symbol):
    """An index, or its entry in a table [B, S], less a constant."""

    def __init__(self, axis: str, table: Tensor | None = None, less: int = 0) -> None:
        self.axis, self.table, self.less = axis, table, less

    def new_ones(self, *_: object, **__: object) -> _Symbol:
        return _Condition()

    def __sub__(self, other: Any) -> _Symbol:
        if isinstance(other, int):
            return _Index(self.axis, self.table, self.less + other)
        if _is_pair(other, self) and self.less == 0:
            return _Index("query - key", self.table)
        return _Symbol()

    def __abs__(self) -> _Symbol:
        is_difference = self.axis == "query - key" and self.less == 0
        return _Index("distance", self.table) if is_difference else _Symbol()

    def __le__(self, other: Any) -> _Symbol:
        by_position = self.table is not None
        if self.axis == "distance" and self.less == 0 and isinstance(other, int) and other >= 0:
            return _Condition((other,), (other,), by_position=by_position)
        if _is_pair(self, other) and other.less == 0:
            return _Condition(rights=(0,), by_position=by_position)
        return _Symbol()

    def __gt__(self, other: Any) -> _Symbol:
        if _is_pair(self, other) and other.less > 0:
            return _Condition(lefts=(other.less - 1,), by_position=self.table is not None)
        return _Symbol()

    def __ge__(self, other: Any) -> _Symbol:
        if self.axis == "query" and self.less == 0 and isinstance(other, int) and other == 0:
            return _Condition(by_position=self.table is not None)
        return _Symbol()

    def __eq__(self, other: Any) -> Any:
        if self.table is not None and _is_pair(other, self) and self.less == 0:
            return _Condition(tables=(self.table,))
        return _Symbol()


def _is_bare(value: Any, axis: str) -> bool:
    if not isinstance(value, _Index):
        return False
    return value.axis == axis and value.table is None and value.less == 0


def _is_pair(key: Any, query: Any) -> bool:
    """Whether these are the key, and the query less any constant, in one table or in none."""
    if not (isinstance(key, _Index) and isinstance(query, _Index)):
        return False
    return (key.axis, query.axis, key.less) == ("key", "query", 0) and key.table is query.table
