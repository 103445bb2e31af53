"""append_kv rotates, quantises and writes the new tokens, and nothing else."""

import math

import cases
import pytest
import torch
from accuracy import Expected, assert_equal
from cases import each
from paged import (
    FP8,
    MIXED,
    SCALES,
    SMALL,
    Cache,
    PagedCase,
    append,
    assert_same_bits,
    attend,
    check_append,
    each_batch,
    each_cache_dtype,
    rotary_tables,
    rotate,
)

both_pairings = each("interleaved", {"halves": False, "interleaved": True})


def check(target, case, dtype=torch.bfloat16, rotary_dim=0, with_q=True, **more):
    __tracebackhide__ = True
    tokens, cache, options = case.for_append(target, dtype, rotary_dim, with_q)
    check_append(target, *tokens, cache, **options, **more)


@each_batch
@each_cache_dtype
def test_batches(target, dtype, case, fp8):
    check(target, case.but(fp8=fp8), dtype, rotary_dim=64)


@each("rotary_dim", {"plain": 0, "rotary": 32})
@each("with_q", {"with_q": True, "without_q": False})
def test_q_and_the_rotation_are_each_optional(target, rotary_dim, with_q):
    check(target, MIXED.but(spare=(2, 5)), rotary_dim=rotary_dim, with_q=with_q)


def test_a_plain_append_copies_the_bits(target, dtype):
    (k, v), cache, options = PagedCase(40, (40,)).for_append(target, dtype)
    k[0, 3, 1, :3] = torch.tensor([math.inf, -0.0, 2**-20])
    assert_same_bits("q", append(target, k, v, cache, **options), options["q"])
    for name, stored, given in zip("kv", cache.read(), (k, v), strict=True):
        assert_same_bits(name, stored, given[0])


@pytest.mark.parametrize(
    ("dim", "rotary_dim"), [(2, 2), (33, 32), (64, 2), (80, 20), (96, 24), (128, 128), (256, 64)]
)
@both_pairings
@each_cache_dtype
def test_whole_and_partial_rotations(target, dim, rotary_dim, interleaved, fp8, fences):
    case = PagedCase((1, 40, 3), (300, 47, 3), dim=dim, fp8=fp8)
    check(target, case, torch.float16, rotary_dim, interleaved=interleaved)
    fences()


@pytest.mark.parametrize("table_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_tables_of_16_bits_that_are_halves_of_one_tensor(target, table_dtype):
    tokens, cache, options = SMALL.for_append(target, rotary_dim=16)
    both = torch.cat([options["cos"], options["sin"]], dim=1).to(table_dtype)
    options["cos"], options["sin"] = both.chunk(2, dim=1)
    check_append(target, *tokens, cache, **options)


@pytest.mark.parametrize("page_size", [1, 3, 17, 256, 1024])
def test_page_sizes(target, page_size):
    check(target, MIXED.but(page_size=page_size), rotary_dim=64)


@pytest.mark.parametrize("scales", SCALES)
@each_cache_dtype
def test_scales(target, scales, fp8):
    check(target, SMALL.but(scales=scales, fp8=fp8), rotary_dim=8)


def test_fp8_rounds_every_float16_to_nearest_even_and_saturates(target):
    every = torch.arange(-(2**15), 2**15, device=target.device).short().view(torch.float16)
    x = every.view(1, 256, 2, 128)
    cache = Cache.unwritten(target, [256], 16, 2, 128, FP8)
    append(target, x, x, cache)
    expected = x[0].clamp(-448, 448).to(FP8).float()
    for stored in cache.read():
        assert_equal("pages", stored.float().nan_to_num(math.inf), expected.nan_to_num(math.inf))


@each("layout", cases.LAYOUTS)
@each_cache_dtype
def test_layouts(target, layout, fp8):
    tokens, cache, options = SMALL.but(dim=64, fp8=fp8).for_append(target, rotary_dim=32)
    options["q"] = layout(options["q"])
    check_append(target, *map(layout, tokens), cache.with_pools(layout), **options)


def test_slices_of_a_packed_qkv_into_one_pool(target):
    _, cache, options = MIXED.for_append(target, rotary_dim=64)
    qkv = MIXED.tokens(target, 8, torch.bfloat16)
    before = qkv.clone()
    options["q"], k, v = qkv.split([4, 2, 2], dim=1)
    pools = torch.stack(cache[:2], dim=2).unbind(2)
    check_append(target, k, v, Cache(*pools, *cache[2:]), **options)
    assert_same_bits("qkv", qkv, before)


@both_pairings
def test_prefill_then_decode_is_causal_attention(target, dtype, interleaved):
    total = 90
    (q, k, v), _ = cases.Case(total, total, batch=1, heads=4, kv_heads=2).build(target, dtype)
    rotary = rotary_tables(target, total, 32) | {"interleaved": interleaved}
    cache = Cache.unwritten(target, [total], 16, 2, 64, dtype)
    cache.lengths.zero_()
    outputs = []
    for q_new, k_new, v_new in zip(
        *(x.split([50, 30] + [1] * 10, 1) for x in (q, k, v)), strict=True
    ):
        cache.lengths.add_(q_new.shape[1])
        rotated = append(target, k_new, v_new, cache, q=q_new, **rotary)
        outputs.append(attend(target, rotated, cache)[0])
    position = torch.arange(total, device=target.device)
    q, k = (rotate(x[0], position, **rotary).to(dtype)[None] for x in (q, k))
    Expected(q, k, v, causal=True).check(out=torch.cat(outputs, dim=1))
