"""What a model passes to its attention layers in place of a mask tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fulmen.transformers._plans import Plan, choose_plan
from fulmen.transformers._rule import Rule

_NOT_A_TENSOR = (
    'attn_implementation="fulmen": this model computes with the attention mask itself, outside '
    "transformers' attention interface. Call fulmen.transformers.patch(model) for CodeGen and "
    "GPT-J, and choose another implementation for any other model"
)


class Mask:
    """A rule and the plan that runs it. To transformers it looks like a finished 4-D mask.

    It is never None or a tensor: a model with attention code of its own would take None for no
    mask, or add bools to its scores, and lose causality without an error.
    """

    ndim = 4

    def __init__(self, rule: Rule, plan: Plan | None = None) -> None:
        self.rule = rule
        self.plan = choose_plan(rule) if plan is None else plan
        self.shape = (rule.batch, 1, rule.q_len, rule.k_len)
        self.opaque = plan is not None
        """Whether the plan holds more than the rule says."""
        self.positions_read = rule.starts is not None
        self.packed: Mask | None = None

    def for_positions(self, position_ids: object) -> "Mask":
        """Keeps apart the packed sequences, each of which starts at position 0.

        transformers looks for them only when there is neither a cache nor a padding mask, and
        models make a cache by default. The first layer's answer serves the others.
        """
        rule = self.rule
        if not self.positions_read and rule.q_len > 1 and rule.causal and rule.queries_are_keys:
            shapes = ((rule.batch, rule.q_len), (1, rule.q_len))
            if isinstance(position_ids, Tensor) and position_ids.shape in shapes:
                self.packed = _split_at_position_zero(self, position_ids)
                self.positions_read = True
        return self if self.packed is None else self.packed

    def contiguous(self) -> "Mask":
        return self

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """For models whose layers lie on several devices."""
        if isinstance(device, torch.dtype):
            raise TypeError(_NOT_A_TENSOR)
        device = torch.device(device)
        if device == self.rule.device:
            return self
        rule = _moved(self.rule, device)._replace(device=device)
        moved = Mask(rule, _moved(self.plan, device))
        moved.opaque = self.opaque
        return moved

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __and__ = __rand__ = _refuse
    __invert__ = __getitem__ = __eq__ = __ne__ = __lt__ = __gt__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} (it asked for .{name})")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _split_at_position_zero(mask: Mask, position_ids: Tensor) -> Mask | None:
    rule = mask.rule
    real = rule.real
    if real is None:
        real = torch.ones(rule.batch, rule.k_len, dtype=torch.bool, device=rule.device)
    starts = (position_ids.to(rule.device) == 0) & real & (real.cumsum(1) > 1)
    return Mask(rule._replace(starts=starts)) if starts.any() else None


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if hasattr(value, "_fields"):
        return value._make(_moved(field, device) for field in value)
    return value
