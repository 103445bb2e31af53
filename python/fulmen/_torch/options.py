"""An operation's options, each written once.

A table is a TypedDict whose items are `name: Annotated[type, Option(default, doc, ...)]`. From it
follow the function's signature and help, the type errors, the operator's schema, what autograd
saves and differentiates, and how DTensors are split. Shapes, dtypes and values are checked in C++.

A call travels as two dicts, its tensors and its scalars. What is absent has its default.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args

import torch
from torch import Tensor
from typing_extensions import get_type_hints

from fulmen._arguments import is_integer, refuse, to_integer

Tensors = dict[str, Tensor]
Scalars = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

REQUIRED: Any = inspect.Parameter.empty

# The type in a schema, and in an error.
_SCALAR_TYPES = {
    bool: ("bool", "a bool"),
    int: ("SymInt", "an int"),
    float: ("float", "a number"),
    str: ("str", "a str"),
    torch.dtype: ("ScalarType", "a torch.dtype"),
}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What torch's features need to know of a tensor."""

    axes: str = ""
    """A letter for each of its last axes, for `sharding`."""
    gradient: bool = False
    saved: bool = True
    """Whether the backward pass reads it."""
    autocast: bool = False


@dataclass(frozen=True, kw_only=True)
class Argument(Traits):
    """One argument of an operator."""

    type: str = "Tensor"
    default: Any = REQUIRED
    key: str = ""
    """Its name in a call's dicts, if that is not its name in the schema."""

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def is_written(self) -> bool:
        return "!" in self.type


def optional(type: str = "Tensor", **traits: Any) -> Argument:
    """An argument that may be None."""
    return Argument(type=f"{type}?", default=None, **traits)


@dataclass(frozen=True)
class Option(Traits):
    """One keyword of a public function."""

    default: Any
    doc: str
    parts: Mapping[str, Argument] = field(default_factory=dict)
    """For a type that no schema has: the arguments that stand for it."""
    split: Callable[[str, Any, Tensors, Scalars], None] | None = None
    """Given the operation's name and such a value, adds those arguments to a call."""


class _Keyword:
    """An option with its name and type."""

    def __init__(self, name: str, annotation: Any, option: Option) -> None:
        self.name, self.annotation, self.option = name, annotation, option
        members = get_args(annotation) or (annotation,)
        self.takes_none, self.takes_tensor = NoneType in members, Tensor in members
        self.scalar = next((x for x in members if x in (*_SCALAR_TYPES,)), None)
        self.split = option.split

    def arguments(self) -> dict[str, Argument]:
        name, option = self.name, self.option
        if option.split:
            return dict(option.parts)
        found = {}
        if self.takes_tensor:
            traits = {x: getattr(option, x) for x in Traits.__dataclass_fields__}
            found[f"{name}s" if self.scalar else name] = optional(key=name, **traits)
        if self.scalar:
            type = _SCALAR_TYPES[self.scalar][0] + "?" * self.takes_none
            found[name] = Argument(type=type, default=option.default)
        return found

    def convert(self, operation: str, value: object) -> object:
        """For a value whose type is not exactly the scalar's."""
        if self.scalar is float and isinstance(value, (int, float, Real, torch.SymFloat)):
            return float(value)
        if self.scalar is int and is_integer(value):
            return to_integer(value)
        if self.scalar is str and isinstance(value, str):
            return value
        allowed = [_SCALAR_TYPES[self.scalar][1]] if self.scalar else []
        allowed += ["a torch.Tensor"] * self.takes_tensor + ["None"] * self.takes_none
        refuse(operation, self.name, " or ".join(allowed), value)


class Options:
    """A table, ready for use."""

    def __init__(self, table: type | None = None) -> None:
        self.keywords: dict[str, _Keyword] = {}
        self.arguments: dict[str, Argument] = {}
        for name, hint in (get_type_hints(table, include_extras=True) if table else {}).items():
            if len(get_args(hint)) == 1:  # Required[Annotated[...]]
                (hint,) = get_args(hint)
            self.keywords[name] = _Keyword(name, *get_args(hint))
            self.arguments |= self.keywords[name].arguments()

    def spell_out(self, function: _Function) -> _Function:
        """Lists the options in the signature of a function that takes `**options`, and at the end
        of the arguments in its docstring."""
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = ""
        for name, keyword in self.keywords.items():
            default, annotation = keyword.option.default, keyword.annotation
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
            text = f"{name}: {keyword.option.doc}" + " Differentiable." * keyword.option.gradient
            lines += "\n" + textwrap.indent(
                textwrap.fill(text, 88, subsequent_indent="    "), "    "
            )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        doc = inspect.getdoc(function) or ""
        function.__doc__ = doc.replace("\n\nReturns:", f"{lines}\n\nReturns:")
        return function


Backend = Annotated[
    str | None, Option(None, 'Force "cpu", "sm80" or "sm90". By default the device decides.')
]
