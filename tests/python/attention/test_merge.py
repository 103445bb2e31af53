"""merge_attention combines results over disjoint keys."""

import math

import cases
import pytest
import reference
import torch
from accuracy import Expected, assert_all, assert_equal, assert_rounded
from cases import Case, each

import fulmen


def check(partials):
    __tracebackhide__ = True
    out, lse = fulmen.merge_attention(*partials)
    exact_out, exact_lse = reference.merge(*(x.double() for x in partials))
    assert_rounded("out", out, exact_out)
    assert_rounded("lse", lse, exact_lse)
    return out


@each("shape", cases.MERGE_SHAPES)
def test_matches_the_formula(target, dtype, shape):
    assert check(cases.partials(target, shape, dtype, dtype)).dtype == dtype


@each("dtypes", cases.MERGE_DTYPES)
def test_float32_or_different_dtypes_give_float32(target, dtypes):
    assert check(cases.partials(target, (2, 37, 3, 64), *dtypes)).dtype == torch.float32


@each("layout", cases.LAYOUTS)
def test_layouts(target, layout):
    out_a, lse_a, out_b, lse_b = cases.partials(target, (2, 37, 3, 64))
    check([layout(out_a), lse_a.contiguous(), out_b, cases.spaced(lse_b, -1)])


def test_far_apart_lses(target):
    out_a, lse_a, out_b, lse_b = cases.partials(target, (2, 37, 3, 64))
    check([out_a, 1e4 * lse_a, out_b, 1e4 * lse_b])


def test_merging_nothing_gives_nothing(target):
    out_a, lse_a, out_b, lse_b = cases.partials(target, (2, 37, 3, 64))
    out, lse = fulmen.merge_attention(out_a, lse_a.fill_(-math.inf), out_b, lse_b.fill_(-math.inf))
    assert_all("out", out, 0)
    assert_all("lse", lse, -math.inf)


@pytest.mark.parametrize("empty_first", [True, False])
def test_an_empty_side_is_ignored_whatever_it_holds(target, empty_first):
    out_a, lse_a, out_b, lse_b = cases.partials(target, (2, 37, 3, 64))
    full, empty = (out_a, lse_a), (out_b.fill_(math.nan), lse_b.fill_(-math.inf))
    out, lse = fulmen.merge_attention(*(empty + full if empty_first else full + empty))
    assert_equal("out", out, out_a)
    assert_equal("lse", lse, lse_a)


@each("window", {"causal": (None, 0), "window": (150, 20), "full": (None, None)})
def test_shards_of_keys_merge_into_the_whole(target, window):
    (q, k, v), _ = Case(400, 400, heads=4, kv_heads=2).build(target)
    options = {"window": window, "out_dtype": torch.float32, "return_lse": True}
    merged = None
    for start in range(0, 400, 50):
        keys = slice(start, start + 50)
        part = target.attention(q, k[:, keys], v[:, keys], q_offset=-start, **options)
        merged = fulmen.merge_attention(*merged, *part) if merged else part
    Expected(q, k, v, window=window).check(out=merged[0], lse=merged[1])
