"""Paged caches and problems over them, and the accuracy rule for both paged operations.

With an FP8 cache the error's norm is under 1% of the norm of the reference, which is computed from
the dequantised cache.
"""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from accuracy import Expected, assert_all, assert_within, largest_finite, rounding_step
from cases import HIGHEST, LOWEST, each

import fulmen

FP8 = torch.float8_e4m3fn
FP8_LIMIT = 448

each_cache_dtype = each("fp8", {"plain": False, "fp8": True})


def bits(tensor):
    """As integers, which compare equal even for NaN and which every torch operation accepts."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(name, actual, expected):
    __tracebackhide__ = True
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
    assert_within(f"the bits of {name}", bits(actual), bits(expected), 0)


def offsets(target, counts, first=0):
    return target.ints(list(itertools.accumulate(counts, initial=first)))


class Cache(NamedTuple):
    k_pages: torch.Tensor
    v_pages: torch.Tensor
    page_table: torch.Tensor
    lengths: torch.Tensor

    @staticmethod
    def unwritten(target, lengths, page_size, heads, dim, dtype):
        """Pages scattered at random and full of NaN, and garbage in the table's unused entries."""
        counts = target.ints([-(-length // page_size) for length in lengths])
        used, width = int(counts.sum()), max(counts.tolist(), default=0) + 2
        garbage = target.ints([-1, HIGHEST, LOWEST, used + 2])
        table = garbage[torch.randint(4, (len(lengths), width))]
        in_use = torch.arange(width, device=target.device) < counts[:, None]
        table[in_use] = torch.randperm(used + 2, device=target.device)[:used].int()
        shape = (used + 2, page_size, heads, dim * dtype.itemsize)
        pools = (target.full(shape, 0xFF, torch.uint8).view(dtype) for _ in "kv")
        return Cache(*pools, table, target.ints(lengths))

    @staticmethod
    def holding(target, k, v, lengths, page_size):
        """From packed keys and values, [sum(lengths), Hk, D]."""
        cache = Cache.unwritten(target, lengths, page_size, *k.shape[1:], k.dtype)
        slots = cache.slots()
        bits(cache.k_pages)[slots], bits(cache.v_pages)[slots] = bits(k), bits(v)
        return cache

    def positions(self, last=None):
        """The sequence and position of every token, or of each sequence's `last` tokens."""
        counts = (self.lengths if last is None else last).long()
        sequence = torch.repeat_interleave(counts)
        token = torch.arange(len(sequence), device=counts.device)
        return sequence, token + (self.lengths - counts.cumsum(0))[sequence]

    def slots(self, last=None):
        """The same tokens' index into a pool."""
        sequence, position = self.positions(last)
        page_size = self.k_pages.shape[1]
        return self.page_table[sequence, position // page_size].long(), position % page_size

    def read(self):
        """The stored keys and values, packed."""
        slots = self.slots()
        return [bits(pool)[slots].view(pool.dtype) for pool in self[:2]]

    def clone(self):
        return Cache(*(tensor.clone() for tensor in self))

    def with_pools(self, change):
        return self._replace(k_pages=change(self.k_pages), v_pages=change(self.v_pages))


SCALES = {
    "none": lambda target, heads, size: None,
    "number": lambda target, heads, size: size,
    "scalar_tensor": lambda target, heads, size: target.full((), size, torch.float32),
    "one_element": lambda target, heads, size: target.full((1,), size, torch.float32),
    "each_head": lambda target, heads, size: (
        size * torch.linspace(1, 3, 2 * heads, device=target.device)
    )[::2],
}


def factor(scale):
    """A cache's scale, ready to multiply [..., Hk, D]."""
    return scale.reshape(-1, 1) if isinstance(scale, torch.Tensor) else scale or 1


@dataclass(frozen=True)
class PagedCase:
    """`lengths` counts the `new` tokens. A tuple of those makes it packed, with `spare` rows."""

    new: int | tuple[int, ...]
    lengths: tuple[int, ...]
    page_size: int = 16
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    fp8: bool = False
    scales: str | None = None  # By default "each_head" for FP8, and otherwise "none".
    spare: tuple[int, int] = (0, 0)
    room: int = 0  # Positions that each row of the table has beyond what is needed.

    def but(self, **changes):
        return replace(self, **changes)

    def tokens(self, target, heads, dtype):
        if isinstance(self.new, int):
            return target.randn(len(self.lengths), self.new, heads, self.dim, dtype=dtype)
        return target.randn(sum(self.new) + sum(self.spare), heads, self.dim, dtype=dtype)

    def packing(self, target):
        return None if isinstance(self.new, int) else offsets(target, self.new, self.spare[0])

    def cache(self, target, dtype):
        """A cache that stands for random normal values, and its scales as options."""
        make_scale = SCALES[self.scales or ("each_head" if self.fp8 else "none")]
        scales = {
            "k_scale": make_scale(target, self.kv_heads, 0.03),
            "v_scale": make_scale(target, self.kv_heads, 0.07),
        }
        shape = (sum(self.lengths), self.kv_heads, self.dim)
        k, v = (
            (target.randn(*shape, dtype=torch.float32) / factor(scale)).to(
                FP8 if self.fp8 else dtype
            )
            for scale in scales.values()
        )
        cache = Cache.holding(target, k, v, self.lengths, self.page_size)
        table = torch.nn.functional.pad(cache.page_table, (0, self.room // self.page_size))
        return cache._replace(page_table=table), scales

    def for_attention(self, target, dtype=torch.bfloat16):
        """q, the cache and paged_attention's options."""
        cache, scales = self.cache(target, dtype)
        q = self.tokens(target, self.heads, dtype)
        return q, cache, scales | {"cu_seqlens_q": self.packing(target)}

    def for_append(self, target, dtype=torch.bfloat16, rotary_dim=0, with_q=True):
        """(k, v), the cache and append_kv's options."""
        cache, options = self.cache(target, dtype)
        options["cu_seqlens"] = self.packing(target)
        if with_q:
            options["q"] = self.tokens(target, self.heads, dtype)
        if rotary_dim:
            options |= rotary_tables(target, max(self.lengths, default=0), rotary_dim)
        return [self.tokens(target, self.kv_heads, dtype) for _ in "kv"], cache, options


DECODE = PagedCase(1, (1, 15, 16, 17, 700, 129))
# Decodes, speculative tokens, a fresh prompt, a chunk over a prefix, and idle sequences.
MIXED = PagedCase((1, 4, 150, 0, 1, 131, 0, 3), (600, 77, 150, 40, 1, 400, 0, 257))
SMALL = PagedCase(3, (20, 45), dim=16)
SMALL_PACKED = SMALL.but(new=(1, 9))
each_batch = each("case", {"decode": DECODE, "chunks": PagedCase(70, (70, 333)), "mixed": MIXED})


def named_arguments(target, operation):
    """A small call of "paged_attention" or "append_kv" that has every kind of tensor."""
    case = SMALL.but(scales="each_head")
    if operation == "append_kv":
        (k, v), cache, options = case.for_append(target, rotary_dim=8)
        return {"k": k, "v": v} | cache._asdict() | options
    q, cache, options = case.for_attention(target)
    return {"q": q} | cache._asdict() | options


def rotary_tables(target, positions, rotary_dim):
    angles = 3 * target.randn(positions, rotary_dim // 2, dtype=torch.float32)
    return {"cos": angles.cos(), "sin": angles.sin()}


def rotate(x, position, cos=None, sin=None, interleaved=False):
    """[T, heads, D] in float64."""
    x = x.double()
    if cos is None:
        return x
    half = cos.shape[1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = cos[position, None].double(), sin[position, None].double()
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def attend(target, q, cache, **options):
    """The output and the LSE."""
    return fulmen.paged_attention(q, *cache, return_lse=True, backend=target.backend, **options)


def append(target, k, v, cache, **options):
    return fulmen.append_kv(k, v, *cache, backend=target.backend, **options)


def as_packed(target, tokens, packing):
    """The offsets of packed tokens, or those that batched tokens have once flattened."""
    return offsets(target, [tokens.shape[1]] * len(tokens)) if packing is None else packing


def assert_attention(
    target, results, q, cache, *, cu_seqlens_q=None, k_scale=None, v_scale=None, **options
):
    __tracebackhide__ = True
    out, lse = results
    shape = (*q.shape[:-1], cache.v_pages.shape[-1])
    assert (out.shape, out.dtype, lse.dtype) == (shape, q.dtype, torch.float32)
    assert lse.shape == q[..., 0].mT.shape
    options.pop("batch_invariant", None)
    options.setdefault("causal", True)
    k, v = cache.read()
    expected = Expected(
        q.flatten(0, -3),
        k.double() * factor(k_scale),
        v.double() * factor(v_scale),
        cu_seqlens_q=as_packed(target, q, cu_seqlens_q),
        cu_seqlens_k=offsets(target, cache.lengths.tolist()),
        **options,
    )
    out, lse = out.flatten(0, -3), lse.mT.flatten(0, -2).mT
    if k.dtype != FP8:
        expected.check(out=out, lse=lse)
        return
    expected.check(lse=lse)
    error, size = (out - expected.exact["out"]).norm(), expected.exact["out"].norm()
    assert error <= 0.01 * size, f"the error's norm is {error / size:.2%} of the output's"


def check_attention(target, q, cache, **options):
    __tracebackhide__ = True
    results = attend(target, q, cache, **options)
    assert_attention(target, results, q, cache, **options)
    return results


def assert_nearest(name, actual, exact):
    """For a short formula in fp32 that is rounded once, to the nearest."""
    __tracebackhide__ = True
    slack = rounding_step(torch.float32, largest_finite(exact))
    assert_within(
        name, actual.double(), exact, rounding_step(actual.dtype, exact.abs()) / 2 + slack
    )


def check_append(
    target, k, v, cache, *, cu_seqlens=None, q=None, k_scale=None, v_scale=None, **rotary
):
    """Checks the new slots, that no other changed, and the rotated q."""
    __tracebackhide__ = True
    before = cache.clone()
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    q_out = append(target, k, v, cache, cu_seqlens=cu_seqlens, q=q, **scales, **rotary)

    packing = as_packed(target, k, cu_seqlens)
    rows = slice(int(packing[0]), int(packing[-1]))
    _, position = before.positions(packing.diff())
    slots = before.slots(packing.diff())
    exact = {
        "k_pages": rotate(k.flatten(0, -3)[rows], position, **rotary) / factor(k_scale),
        "v_pages": v.flatten(0, -3)[rows].double() / factor(v_scale),
    }
    for (name, values), pool, old in zip(exact.items(), cache[:2], before[:2], strict=True):
        written = bits(pool)[slots]
        if pool.dtype == FP8:
            values = values.clamp(-FP8_LIMIT, FP8_LIMIT)
        assert_nearest(name, written.view(pool.dtype), values)
        bits(old)[slots] = written
    for name, actual, expected in zip(Cache._fields, cache, before, strict=True):
        assert_same_bits(name, actual, expected)

    if q is None:
        assert q_out is None
        return
    assert (q_out.shape, q_out.dtype, q_out.is_contiguous()) == (q.shape, q.dtype, True)
    q_out = q_out.flatten(0, -3)
    assert_nearest("q", q_out[rows], rotate(q.flatten(0, -3)[rows], position, **rotary))
    assert_all("q's spare rows", torch.cat([q_out[: rows.start], q_out[rows.stop :]]), 0)
