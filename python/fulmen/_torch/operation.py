"""An operation as Python sees it: a declaration, from which every way to run it follows.

A public function calls `parse`, and then the operation. That launches it in C++, perhaps inside an
autograd node; or, if anything may be watching, calls one of its operators through the dispatcher.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import increment_version

from fulmen import _core
from fulmen._arguments import refuse
from fulmen._torch import released
from fulmen._torch.eager import DISPATCH, LAUNCH, route_of
from fulmen._torch.operator import Operator
from fulmen._torch.options import Argument, Options, Scalars, Tensors

Run = Callable[[Tensors, Scalars], Tensors]
Gradients = Callable[[Tensors, Scalars, Collection[str]], Tensors]

OPERATIONS: dict[str, "Operation"] = {}
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Result(NamedTuple):
    new: Callable[[Tensors, Scalars], Any]
    """Allocates it, also from fake tensors, or returns None if it is not wanted. It lets shapes
    that don't fit pass, for C++ to refuse."""
    axes: str = ""
    saved: bool = False
    """Whether the backward pass reads it."""


@dataclass(eq=False)
class Operation:
    """Creating one registers its operators. It runs the binding's function of the same name."""

    name: str
    inputs: Mapping[str, Argument]
    results: dict[str, Result]
    options: Options = field(default_factory=Options)
    gradients: Gradients | None = None
    """Takes the saved tensors with "dR" for each result R that has a gradient, the scalars, and the
    inputs that need one. Returns "dX" for each such input X."""
    backward_of: str = ""
    """For a backward operation, whose results can't be differentiated: the forward one's name."""
    check_gradients: Callable[[Tensors], None] | None = None
    """Raises for a call that has no gradients although its operation has."""
    advice: str = ""
    """Ends the error for a gradient of an operation that has none."""
    detaches: bool = False
    """Its results are constants, whatever its inputs require."""
    flops: Callable[[Tensors, Scalars], int] | None = None
    shardable: Callable[[Tensors, Scalars], str] | None = None
    """The letters of the axes along which a call may be split among ranks, the best first."""
    for_shard: Callable[[Tensors, Scalars, Mapping[str, tuple[int, int]]], None] | None = None
    """Adapts one rank's call. It gets (index, count) of the shard for each letter that is split."""
    kernel: Callable[[Tensors, Scalars, Tensors], None] | None = None
    """Runs in the place of the binding's function."""
    backward: Callable[..., Any] | None = None
    """The autograd node's, for a shortcut past `backward_of_any`."""

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self
        self.arguments = {**self.inputs, **self.options.arguments}
        self.tensors = {x.key or name: x for name, x in self.arguments.items() if x.is_tensor}
        self.written = [key for key, x in self.tensors.items() if x.is_written]
        self.unsaved = [key for key, x in (self.tensors | self.results).items() if not x.saved]
        self.autocast_keys = [key for key, x in self.tensors.items() if x.autocast]
        self.keywords = self.options.keywords
        methods = {"backward": staticmethod(self.backward)} if self.backward else {}
        self.node: Any = type(self.name.title().replace("_", ""), (_Node,), methods)
        self.operators: list[Operator] = []
        operators = released.OPERATORS.get(self.name, {self.name: released.Released("")})
        for name, (arguments, results) in operators.items():
            listed, is_last = arguments.split(), len(self.operators) == len(operators) - 1
            added = [x for x in self.arguments if is_last and x not in listed]
            self.operators.append(Operator(self, name, listed, added, [*self.results][:results]))

    def parse(self, given: Mapping[str, object], tensors: Tensors) -> Scalars:
        """Adds the tensors among the options to `tensors`, and returns the scalars."""
        scalars: Scalars = {}
        for name, value in given.items():
            keyword = self.keywords.get(name)
            if keyword is None:
                raise TypeError(f"{self.name}() got an unexpected keyword argument {name!r}")
            if type(value) is keyword.scalar:
                scalars[name] = value
            elif value is None and keyword.takes_none:
                continue
            elif keyword.takes_tensor and isinstance(value, Tensor):
                tensors[name] = value
            elif keyword.split is not None:
                keyword.split(self.name, value, tensors, scalars)
            else:
                scalars[name] = keyword.convert(self.name, value)
        return scalars

    def __call__(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        """All results, by name."""
        return self._run(route_of(tensors), tensors, scalars)

    def out(self, tensors: Tensors, scalars: Scalars) -> Tensor:
        """The result "out". The others are not computed, where that can be helped."""
        route = route_of(tensors)
        if route != LAUNCH:
            return self._run(route, tensors, scalars)["out"]
        if _is_any_autocast_enabled():
            tensors = self.autocast(tensors)
        out: Tensor = self.results["out"].new(tensors, scalars)
        getattr(_core, self.name)(tensors, scalars, {"out": out})
        return out

    def _run(self, route: int, tensors: Tensors, scalars: Scalars) -> Tensors:
        if route == DISPATCH:
            return self._dispatch(tensors, scalars)
        if _is_any_autocast_enabled():
            tensors = self.autocast(tensors)
        if route == LAUNCH or self.detaches:
            return self.launch(tensors, scalars)
        return self.record(self.launch, tensors, scalars)

    def _dispatch(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        distributed = False
        for key, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                refuse(self.name, key, "a torch.Tensor", tensor)
            distributed = distributed or hasattr(type(tensor), "redistribute")
        if distributed:
            from fulmen._torch import sharding  # torch takes a second to import DTensor.

            return sharding.run(self, tensors, scalars)
        return self.operator_for(tensors, scalars)(tensors, scalars)

    def operator_for(self, tensors: Tensors, scalars: Scalars) -> Operator:
        """The first that has all of these arguments."""
        for operator in self.operators[:-1]:
            for key in (*tensors, *scalars):
                if key not in operator.keys:
                    break
            else:
                return operator
        return self.operators[-1]

    def autocast(self, tensors: Tensors) -> Tensors:
        cast = {**tensors}
        for key in self.autocast_keys:
            tensor = tensors[key]
            device = "cuda" if tensor.is_cuda else "cpu"
            if tensor.dtype in _AUTOCAST_DTYPES and torch.is_autocast_enabled(device):
                cast[key] = tensor.to(torch.get_autocast_dtype(device))
        return cast

    def allocate(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        results = {}
        for name, result in self.results.items():
            if (tensor := result.new(tensors, scalars)) is not None:
                results[name] = tensor
        return results

    def launch(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        """Runs it in C++, unseen by autograd."""
        results = self.allocate(tensors, scalars)
        (self.kernel or getattr(_core, self.name))(tensors, scalars, results)
        if self.written:
            increment_version([tensors[key] for key in self.written if key in tensors])
        return results

    def record(self, run: Run, tensors: Tensors, scalars: Scalars) -> Tensors:
        """Calls `run` inside an autograd node.

        A gradient that doesn't exist is refused here and not in the backward pass: a pool keeps no
        history, so one that should reach k and v through it would be dropped without a word.
        """
        for key, tensor in tensors.items():
            if not tensor.requires_grad or self.backward_of:
                continue
            if self.gradients is None:
                self._refuse_gradient(
                    key, "requires one. Call it under torch.no_grad() or torch.inference_mode()"
                )
            if not self.tensors[key].gradient:
                raise NotImplementedError(
                    f"fulmen.{self.name} has no gradient for {key}, but {key} requires one. "
                    "Detach it"
                )
        if self.check_gradients:
            self.check_gradients(tensors)
        names: list[str] = []
        results = self.node.apply((self, run, tensors, scalars, names), *tensors.values())
        return dict(zip(names, results))  # noqa: B905 (a keyword costs time)

    def refuse_tangents(self, tensors: Tensors) -> None:
        for key, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is None:
                continue
            if self.gradients is None and not self.backward_of:
                self._refuse_gradient(key, "has a forward-mode tangent. Detach it")
            raise NotImplementedError(
                f"fulmen.{self.name} does not support forward-mode automatic differentiation; use "
                "reverse mode"
            )

    def _refuse_gradient(self, key: str, reason: str) -> NoReturn:
        message = f"fulmen.{self.name} has no gradient, but {key} {reason}{self.advice}"
        raise NotImplementedError(message)


class _Node(_SingleLevelFunction):
    """Each operation has a subclass, for the name that autograd shows."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Operation, Run, Tensors, Scalars, list[str]], *_: Tensor
    ) -> Any:
        """Returns the results, and adds their names to the call's list."""
        operation, run, tensors, scalars, names = call
        results = run(tensors, scalars)
        names += results
        saved = {**tensors, **results}
        for key in operation.unsaved:
            saved.pop(key, None)
        ctx.save_for_backward(*saved.values())
        ctx.call = (operation, [*tensors], [*saved], names, scalars)
        ctx.set_materialize_grads(False)
        return (*results.values(),)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return backward_of_any(ctx, ctx.saved_tensors, incoming)


def backward_of_any(ctx: Any, unpacked: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> Any:
    """Takes the node's saved tensors, which checkpointing unpacks only once."""
    operation, inputs, saved, results, scalars = ctx.call
    if operation.backward_of:
        # Without this node, a second derivative would silently lack the operation's share.
        raise NotImplementedError(
            f"fulmen.{operation.backward_of} has no second derivative: its gradients can't be "
            "differentiated again"
        )
    tensors = dict(zip(saved, unpacked))  # noqa: B905
    for name, gradient in zip(results, incoming):  # noqa: B905
        if gradient is not None:
            tensors["d" + name] = gradient
    if len(tensors) == len(saved):
        return (None,) * (1 + len(inputs))
    wanted = [*compress(inputs, ctx.needs_input_grad[1:])]
    if _is_any_autocast_enabled():  # The saved tensors already have the forward pass's dtype.
        with torch._C._DisableAutocast():
            gradients = operation.gradients(tensors, scalars, wanted)
    else:
        gradients = operation.gradients(tensors, scalars, wanted)
    return None, *[gradients["d" + x] if x in wanted else None for x in inputs]
