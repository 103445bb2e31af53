"""The mask function: reads a Rule out of the predicate that transformers has composed.

The predicate is a tree of closures, and each is known by its code object. One that is not known is
evaluated as a dense mask, so that a new kind of mask costs speed and never correctness.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fulmen.transformers._mask import Mask
from fulmen.transformers._plans import Dense
from fulmen.transformers._rule import Rule

Predicate = Callable[..., Any]


def _known_predicates() -> dict[object, str]:
    known: dict[object, str] = {
        masking_utils.causal_mask_function.__code__: "causal",
        masking_utils.bidirectional_mask_function.__code__: "all",
        masking_utils.and_masks().__code__: "and",
    }
    for kind, name, arguments in (
        ("behind", "sliding_window_overlay", 1),
        ("around", "sliding_window_bidirectional_overlay", 1),
        ("packed", "packed_sequence_mask_function", 1),
        ("by position", "remap_positions_for_packed_sequence", 2),
    ):
        if make := getattr(masking_utils, name, None):
            known[make(*[None] * arguments).__code__] = kind
    return known


_KNOWN = _known_predicates()


def make_mask(attention_mask: Tensor | Mask | None = None, **others: Any) -> Mask:
    """Has the keywords of transformers' `sdpa_mask`."""
    # For a static cache `generate` makes the masks ahead, outside the step that it compiles.
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask: Mask = _new_mask(attention_mask, **others)
    return mask


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _new_mask(
    attention_mask: Tensor | None,
    batch_size: int,
    kv_length: int,
    kv_offset: int = 0,
    mask_function: Predicate = masking_utils.causal_mask_function,
    **others: Any,
) -> Mask:
    rule = _geometry(batch_size, kv_length, kv_offset, others)
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = padded[:, kv_offset : kv_offset + kv_length].bool()
        rule = rule._replace(real=real.expand(batch_size, -1))
    if (known := _narrowed(rule, mask_function)) is not None:
        return Mask(known)
    dense = masking_utils.sdpa_mask(
        batch_size=batch_size,
        kv_length=kv_length,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        **others | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
    )
    return Mask(rule, Dense(dense))


def _geometry(batch: int, k_len: int, k_offset: int, others: dict[str, Any]) -> Rule:
    device = torch.device(others.get("device", "cpu"))
    # The difference is a new tensor: a static cache advances its own before attention runs.
    offset = others.get("q_offset", 0) - k_offset
    if isinstance(offset, Tensor):
        offset = offset.to(device, torch.int32).expand(batch).contiguous()
    return Rule(batch, others["q_length"], k_len, device, offset=offset)


def _terms(predicate: Predicate) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Each part of a conjunction: its kind, and the values that it has captured."""
    code = getattr(predicate, "__code__", None)
    if code is None or code not in _KNOWN:
        yield None, {}
        return
    cells = (cell.cell_contents for cell in predicate.__closure__ or ())
    kind, captured = _KNOWN[code], dict(zip(code.co_freevars, cells, strict=True))
    yield kind, captured
    if kind == "and":
        for part in captured["mask_functions"]:
            yield from _terms(part)
    elif kind == "by position":
        # Within a packed sequence positions rise by one, so they are as far apart as indices.
        yield from _terms(captured["mask_function"])


def _narrowed(rule: Rule, predicate: Predicate) -> Rule | None:
    """The rule with the predicate's window and sequences, or None if they don't express it."""
    lefts, rights = [], []
    for kind, captured in _terms(predicate):
        if kind is None:
            return None
        if kind == "causal":
            rights.append(0)
        elif kind == "behind":
            lefts.append(captured["sliding_window"] - 1)
        elif kind == "around":
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif kind == "packed":
            numbers = captured["packed_sequence_mask"].to(rule.device)
            steps = numbers.diff(prepend=numbers[:, :1])
            fits = rule.queries_are_keys and steps.shape == (rule.batch, rule.q_len)
            if not fits or rule.starts is not None or (steps < 0).any():
                return None
            rule = rule._replace(starts=steps != 0)
    return rule._replace(window=(min(lefts, default=None), min(rights, default=None)))
