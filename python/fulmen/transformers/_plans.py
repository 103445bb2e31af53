"""The ways to run a Rule, each called with q, k and v as [B, S, H, D], and the choice among them.

All but `Dense` need no mask tensor. Choosing looks at the padding, and so waits for the GPU, but a
plan then serves every layer.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fulmen._torch.attention import attention
from fulmen._torch.row_pool import RowPool, row_pool
from fulmen.transformers._rule import Rule

Window = tuple[int | None, int | None]


def attend(
    q: Tensor, k: Tensor, v: Tensor, window: Window = (None, None), **options: Any
) -> Tensor:
    """`attention`, with a right bound of 0 given as `causal`."""
    causal = window[1] == 0
    window = (window[0], None) if causal else window
    out: Tensor = attention(q, k, v, causal=causal, window=window, **options)
    return out


class Plain(NamedTuple):
    """No key in reach is padding, and each row of the batch is one sequence."""

    window: Window
    offset: int | Tensor | None

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        return attend(q, k, v, self.window, q_offset=self.offset, **options)


class Spans(NamedTuple):
    """The batch as one packed tensor, in which each sequence's real keys are adjacent.

    Between every two sequences lies one with no queries, which takes the padding. So nothing moves.
    """

    window: Window
    cu_seqlens_q: Tensor
    key_entries: Tensor
    """The entry of the batch that each of cu_seqlens_k lies in."""
    key_tokens: Tensor
    """Where it lies in that entry."""
    offsets: Tensor

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        pool = _packed_keys(k, v)
        out = attend(
            q.flatten(0, 1),
            pool.k,
            pool.v,
            self.window,
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_k=self.key_tokens + self.key_entries * pool.batch_step,
            q_offset=self.offsets,
            **options,
        )
        return out.view(*q.shape[:2], *out.shape[1:])


class Compacted(NamedTuple):
    """Padding lies between real keys, so the real tokens are first gathered at the left."""

    spans: Spans
    key_order: Tensor
    query_order: Tensor | None
    real_queries: Tensor | None

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        entries = torch.arange(len(q), device=q.device)[:, None]
        k, v = k[entries, self.key_order], v[entries, self.key_order]
        if self.query_order is None or self.real_queries is None:
            return self.spans.run(q, k, v, options)
        out = self.spans.run(q[entries, self.query_order], k, v, options)
        out = torch.empty_like(out).index_put_((entries, self.query_order), out)
        # Padded queries were moved behind the real ones, from where they saw their future.
        return out.masked_fill(~self.real_queries[..., None, None], 0)


class Dense(NamedTuple):
    """A boolean mask, [B or 1, 1, Sq, Sk]."""

    mask: Tensor

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        return attend(q, k, v, mask=self.mask, **options)


Plan = Plain | Spans | Compacted | Dense


def choose_plan(rule: Rule) -> Plan:
    plain = Plain(rule.window, rule.offset)
    if (rule.real is None and rule.starts is None) or 0 in (rule.batch, rule.q_len, rule.k_len):
        return plain
    positions = rule.positions()
    in_reach = rule.in_window(positions[:, 0], positions[:, -1]).expand(rule.batch, -1)
    real = in_reach if rule.real is None else in_reach & rule.real
    spans, has_holes = _spans(rule, real)
    if rule.real is None:
        return spans
    unpadded, holes = torch.stack([(real == in_reach).all(), has_holes]).tolist()
    if unpadded and rule.starts is None:
        return plain
    if not holes:
        return spans
    # A window counts padding too, so closing the holes would change what it covers.
    windowed = any(bound is not None and bound < rule.k_len for bound in _side_bounds(rule))
    if rule.starts is not None or (windowed and rule.q_len > 1):
        return Dense(rule.dense())
    return _compacted(rule, real)


def _side_bounds(rule: Rule) -> tuple[int | None, ...]:
    return rule.window[:1] if rule.causal else rule.window


def _spans(rule: Rule, real: Tensor) -> tuple[Spans, Tensor]:
    """Also says whether any sequence's real keys are not adjacent, which makes the spans wrong."""
    if rule.starts is None:
        entry = torch.arange(rule.batch, device=rule.device)
        token = torch.zeros_like(entry)
    else:
        entry, token = F.pad(rule.starts[:, 1:], (1, 0), value=True).nonzero().unbind(1)
    q_bounds = F.pad(entry * rule.q_len + token, (0, 1), value=rule.batch * rule.q_len)
    k_bounds = F.pad(entry * rule.k_len + token, (0, 1), value=rule.batch * rule.k_len)

    real_before = F.pad(real.flatten().cumsum(0), (1, 0))
    at_bounds = real_before[k_bounds]
    count = at_bounds.diff()
    first = torch.searchsorted(real_before, at_bounds[:-1] + 1) - 1
    end = torch.searchsorted(real_before, at_bounds[1:])
    has_holes = ((count > 0) & (end - first != count)).any()
    first = torch.where(count > 0, first - entry * rule.k_len, token)

    offset = rule.offset[entry] if isinstance(rule.offset, Tensor) else rule.offset
    offsets = offset + token - first
    spans = Spans(
        rule.window,
        cu_seqlens_q=_interleave(q_bounds[:-1], q_bounds[1:]),
        key_entries=_interleave(entry, entry),
        key_tokens=_interleave(first, first + count),
        offsets=_interleave(offsets, offsets)[:-1],
    )
    return spans, has_holes


def _interleave(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b], 1).flatten().int()


def _compacted(rule: Rule, real: Tensor) -> Compacted:
    at_the_left, key_order = real.sort(dim=1, descending=True, stable=True)
    if not rule.causal or rule.q_len == 1:
        spans, _ = _spans(rule._replace(window=(None, None)), at_the_left)
        return Compacted(spans, key_order, None, None)
    queries = real.gather(1, rule.positions().expand(rule.batch, -1))
    earlier = real.sum(1) - queries.sum(1)
    spans, _ = _spans(rule._replace(window=(None, 0), offset=earlier), at_the_left)
    return Compacted(
        spans, key_order, queries.argsort(dim=1, descending=True, stable=True), queries
    )


def _packed_keys(k: Tensor, v: Tensor) -> RowPool:
    """[rows, H, D]. Caches keep their heads first, which flattening would have to copy."""
    # A pool of such a cache has H times its rows, so it must not be cast, padded or differentiated.
    device = k.device.type
    cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != k.dtype
    padded = k.is_cuda and k.shape[-1] % 8 != 0
    differentiated = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    if not (cast or padded or differentiated):
        pool = row_pool(k, v)
        if pool is not None and pool.token_step == 1 and pool.batch_step >= k.shape[1]:
            return pool
    return RowPool(k.flatten(0, 1), v.flatten(0, 1), k.shape[1], 1)
