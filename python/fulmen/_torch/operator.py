"""An operator under `torch.ops.fulmen`: its schema, and its kernels for each dispatch key.

This is the only place where arguments stand in an order.
"""

import gc
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

from fulmen._torch.options import REQUIRED, Scalars, Tensors

if TYPE_CHECKING:
    from fulmen._torch.operation import Operation

_LIBRARY = torch.library.Library("fulmen", "DEF")
# A counter copies the formulas when it is made, and the first call under it may be what imports us.
_EARLIER_COUNTERS = [x for x in gc.get_referrers(FlopCounterMode) if type(x) is FlopCounterMode]


def _any_requires_grad_in_python(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


# torch's own is faster, but 2.6 lacks it.
_any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad_in_python)


class Operator:
    """Takes the operation's arguments in `released`, and then those in `added`."""

    def __init__(
        self,
        operation: "Operation",
        name: str,
        released: list[str],
        added: list[str],
        results: list[str],
    ) -> None:
        self.operation, self.results = operation, results
        arguments = operation.arguments
        added = sorted(added, key=lambda x: arguments[x].default is not REQUIRED)
        self.places = [
            (arguments[x].is_tensor, arguments[x].key or x, arguments[x].default)
            for x in (*released, *added)
        ]
        self.keys = dict.fromkeys(key for _, key, _ in self.places)

        declarations = [f"{arguments[x].type} {x}" for x in released]
        for x in added:
            default = "" if arguments[x].default is REQUIRED else f"={arguments[x].default!r}"
            declarations.append(f"{arguments[x].type} {x}{default}")
        _LIBRARY.define(
            f"{name}({', '.join(declarations)}) -> ({', '.join(['Tensor'] * len(results))})",
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        packet = getattr(torch.ops.fulmen, name)
        self.overload = packet.default
        _LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(f"fulmen::{name}", self._fake_kernel, lib=_LIBRARY)
        if operation.autocast_keys:
            _LIBRARY.impl(name, self._autocast_kernel, "AutocastCPU")
            _LIBRARY.impl(name, self._autocast_kernel, "AutocastCUDA")
        if flops := operation.flops:
            register_flop_formula(packet, get_raw=True)(lambda *x, **_: flops(*self._by_name(x)))
            for counter in _EARLIER_COUNTERS:
                counter.flop_registry.setdefault(packet, flop_registry[packet])

    def in_order(self, tensors: Tensors, scalars: Scalars) -> tuple[Any, ...]:
        """A call's arguments as the overload takes them."""
        return tuple(
            [
                (tensors if is_tensor else scalars).get(key, default)
                for is_tensor, key, default in self.places
            ]
        )

    def __call__(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        results = self.overload(*self.in_order(tensors, scalars))
        if len(self.results) <= 1:
            return dict.fromkeys(self.results, results)
        return {name: results[i] for i, name in enumerate(self.results)}

    def _by_name(self, values: tuple[Any, ...]) -> tuple[Tensors, Scalars]:
        """The dispatcher leaves out the last arguments while they have their defaults."""
        tensors: Tensors = {}
        scalars: Scalars = {}
        for (is_tensor, key, _), value in zip(self.places, values, strict=False):
            if value is not None:
                (tensors if is_tensor else scalars)[key] = value
        return tensors, scalars

    def _returned(self, results: Tensors, like: Tensor) -> Any:
        """An operator can't return None, so a result that was not wanted is empty."""
        values = [results[x] if x in results else like.new_empty(0) for x in self.results]
        return values[0] if len(values) == 1 else tuple(values) or None

    def _kernel(self, *values: Any) -> Any:
        return self._returned(self.operation.launch(*self._by_name(values)), values[0])

    def _fake_kernel(self, *values: Any) -> Any:
        tensors, scalars = self._by_name(values)
        if len({tensor.is_meta for tensor in tensors.values()}) > 1:
            return self._kernel(*values)  # Which refuses them, rather than return garbage.
        return self._returned(self.operation.allocate(tensors, scalars), values[0])

    def _autograd_kernel(self, *values: Any) -> Any:
        # torch.library.register_autograd would drop forward-mode tangents without a word. Only a
        # single-level function can run inside a kernel under torch.func's transforms.
        if not self.operation.detaches:
            if forward_ad._current_level >= 0:
                self.operation.refuse_tangents(self._by_name(values)[0])
            if torch.is_grad_enabled() and _any_requires_grad(*values):
                with enable_single_level_autograd_function():
                    results = self.operation.record(self._inside_node, *self._by_name(values))
                return self._returned(results, values[0])
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*values)

    def _inside_node(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        with torch._C._AutoDispatchBelowAutograd():
            if not torch._C._are_functorch_transforms_active():
                return self(tensors, scalars)
            # Each level of nested transforms runs the autograd kernel in turn. A node's forward
            # has both kinds of differentiation off, which would hide the call from the outer ones.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                return self(tensors, scalars)

    def _autocast_kernel(self, *values: Any) -> Any:
        # torch.library.register_autocast would fix one dtype, and would cast every tensor.
        tensors, scalars = self._by_name(values)
        tensors = self.operation.autocast(tensors)
        with torch._C._DisableAutocast():
            return self.overload(*self.in_order(tensors, scalars))
