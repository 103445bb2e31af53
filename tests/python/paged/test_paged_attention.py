"""paged_attention obeys the accuracy rule, over batches, pages and options."""

import math

import cases
import pytest
import torch
from accuracy import Expected
from cases import causal_and_not, each, each_head_dim
from paged import (
    DECODE,
    MIXED,
    SCALES,
    Cache,
    PagedCase,
    assert_same_bits,
    attend,
    bits,
    check_attention,
    each_batch,
    each_cache_dtype,
)

each_mode = each("invariant", {"default": False, "invariant": True})


def check(target, case, dtype=torch.bfloat16, **more):
    __tracebackhide__ = True
    q, cache, options = case.for_attention(target, dtype)
    return check_attention(target, q, cache, **options, **more)


@each_batch
@each_cache_dtype
@each_mode
def test_batches(target, dtype, case, fp8, invariant):
    check(target, case.but(fp8=fp8), dtype, batch_invariant=invariant)


@each_head_dim
@each_cache_dtype
@each("case", {"decode": DECODE, "mixed": MIXED})
def test_specialised_head_dims(target, case, dim, fp8):
    check(target, case.but(dim=dim, fp8=fp8))


@pytest.mark.parametrize("dim", [1, 7, 24, 33, 80, 129, 200, 255])
@each_cache_dtype
def test_other_head_dims_write_only_their_own(target, dim, fp8, fences):
    check(target, MIXED.but(dim=dim, fp8=fp8), torch.float16)
    fences()


@pytest.mark.parametrize("page_size", [1, 2, 3, 8, 17, 48, 64, 100, 256, 1024])
@each("case", {"decode": DECODE, "mixed": MIXED})
def test_page_sizes(target, case, page_size):
    check(target, case.but(page_size=page_size))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (7, 1), (32, 8), (16, 1), (71, 1)])
@each("case", {"decode": DECODE, "mixed": PagedCase((1, 5, 40), (300, 70, 140))})
def test_head_groups(target, case, heads, kv_heads):
    check(target, case.but(heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize("new", [2, 3, 5, 8, 16, 17, 33])
def test_speculative_tokens(target, new):
    check(target, PagedCase(new, (new, 130, 515), heads=8))


OPTIONS = {
    "not_causal": {"causal": False},
    "diagonal_only": {"window": (0, 0)},
    "window_inside_a_page": {"window": (5, None)},
    "window_of_one_tile": {"window": (127, 0)},
    "causal_overrides_right_window": {"window": (200, 50)},
    "both_windows": {"causal": False, "window": (70, 9)},
    "huge_window": {"causal": False, "window": (2**63 - 1, 2**63 - 1)},
    "scale_large": {"scale": 1.0},
    "scale_zero": {"scale": 0.0, "window": (150, 0)},
    "scale_negative": {"scale": -0.125},
}


@each("options", OPTIONS)
@each("case", {"decode": DECODE, "mixed": MIXED})
@each_mode
def test_options(target, case, options, invariant):
    check(target, case, batch_invariant=invariant, **options)


@pytest.mark.parametrize("scales", SCALES)
@each_cache_dtype
def test_scales(target, scales, fp8):
    check(target, MIXED.but(scales=scales, fp8=fp8))


def test_every_fp8_value_is_read_exactly(target, dtype):
    codes = torch.arange(256, device=target.device).to(torch.uint8)
    v = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn).view(1, 2, 128)
    cache = Cache.holding(target, v, v, [1], page_size=16)
    out, _ = attend(target, target.full((1, 1, 2, 128), 0, dtype), cache)
    assert torch.equal(out[0], v.to(dtype))


@each("lengths", {"alone": (20_000,), "beside_short_ones": (100, 9000, 3, 0, 2049)})
@each("options", {"all_keys": {}, "window": {"window": (4095, 0)}})
@each_cache_dtype
@each_mode
def test_long_sequences(target, lengths, options, fp8, invariant):
    case = PagedCase(2, lengths, kv_heads=1, fp8=fp8)
    check(target, case, batch_invariant=invariant, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("new", "heads", "kv_heads"), [(1, 8, 2), (1, 8, 1), (3, 2, 1), (1, 3, 3)])
@each_cache_dtype
@each("room", {"snug_table": 0, "wide_table": 2**18})
def test_batches_of_decode_steps_alone(target, dtype, dim, new, heads, kv_heads, fp8, room):
    """On the GPU, the table's width decides between kernels."""
    shape = {"dim": dim, "heads": heads, "kv_heads": kv_heads, "fp8": fp8, "room": room}
    check(target, PagedCase(new, (2500, 0, 2, 257, 64), page_size=16, **shape), dtype)
    lengths = (700, 9, *(0,) * 300) if room else (700, 9)
    check(target, PagedCase(new, lengths, page_size=5, **shape), dtype, window=(300, 0), scale=-0.1)


@pytest.mark.parametrize("length", [1, 64, 100, 300, 600, 1100, 2000, 8192])
def test_one_decode_step_alone(target, length):
    check(target, PagedCase(1, (length,), heads=32, kv_heads=8, dim=128))


@pytest.mark.parametrize("spare", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("length", [900, 3000])
def test_a_few_packed_decode_steps(target, spare, length):
    check(target, PagedCase((1, 0, 2), (length, 40, 130), spare=spare))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_queries_outside_the_range_of_float16(target, size):
    q, cache, options = PagedCase(1, (300, 70), dim=128, fp8=True).for_attention(target)
    check_attention(target, q * size, cache, scale=0.1 / size, **options)


def test_hundreds_of_short_sequences(target):
    check(target, PagedCase(cases.SHORT, tuple(3 * new + 1 for new in cases.SHORT), page_size=4))


@each("profile", cases.PROFILES)
@pytest.mark.parametrize("new", [1, 280])
def test_scores_that_climb_fall_and_jump(target, profile, new):
    q, k, v = cases.profiled_scores(target, profile, 64, torch.bfloat16)
    check_attention(target, q[:, -new:], Cache.holding(target, k[0], v[0], [800], 16), scale=1.0)


@causal_and_not
def test_a_dense_cache_is_one_page_for_each_sequence(target, causal):
    (q, k, v), _ = cases.Case(5, 300, batch=3, heads=4, kv_heads=2).build(target)
    table, lengths = target.ints([[0], [1], [2]]), target.ints([211] * 3)
    out, lse = attend(target, q, (k, v, table, lengths), causal=causal)
    Expected(q, k[:, :211], v[:, :211], causal=causal).check(out=out, lse=lse)


def test_sequences_may_share_pages(target):
    q, cache, options = PagedCase(2, (100, 70, 100)).for_attention(target)
    cache.page_table[1:, :4] = cache.page_table[0, :4]
    check_attention(target, q, cache, **options)


def test_pages_that_a_window_has_left_may_be_given_away(target):
    q, cache, _ = PagedCase(2, (300, 200)).for_attention(target)
    expected, _ = check_attention(target, q, cache, window=(40, 0))
    cache.v_pages[cache.page_table[1, :9].long()] = math.nan
    cache.page_table[0, :16] = -1
    assert_same_bits("out", attend(target, q, cache, window=(40, 0))[0], expected)


@each("layout", cases.LAYOUTS)
def test_query_layouts(target, layout):
    q, cache, options = PagedCase(5, (40, 200)).for_attention(target)
    check_attention(target, layout(q), cache, **options)


@each("layout", cases.LAYOUTS)
@each_cache_dtype
def test_pool_layouts(target, layout, fp8):
    q, cache, options = PagedCase((1, 70), (200, 90), fp8=fp8).for_attention(target)
    check_attention(target, q, cache.with_pools(layout), **options)


def test_keys_and_values_in_one_pool_and_strided_lists(target):
    q, cache, options = MIXED.for_attention(target)
    pool = torch.stack(cache[:2], dim=1)
    lengths, packing = (x.repeat_interleave(2)[::2] for x in (cache[3], options["cu_seqlens_q"]))
    table = cases.transposed(cache.page_table, 0, 1)
    check_attention(target, q, Cache(pool[:, 0], pool[:, 1], table, lengths), cu_seqlens_q=packing)


def test_every_run_gives_the_same_bits_and_changes_no_input(target):
    q, cache, options = MIXED.for_attention(target)
    before = cache.clone()
    out, _ = attend(target, q, cache, **options)
    for _ in range(3):
        assert_same_bits("out", attend(target, q, cache, **options)[0], out)
    assert all(map(torch.equal, map(bits, cache), map(bits, before)))
