"""Kinds of input that have broken other libraries' paged attention."""

import contextlib
import math

import cases
import pytest
import torch
from accuracy import assert_all, assert_equal, assert_rounded
from cases import HIGHEST, LOWEST, causal_and_not, each
from paged import (
    FP8,
    MIXED,
    Cache,
    PagedCase,
    append,
    assert_attention,
    assert_same_bits,
    attend,
    bits,
    check_append,
    check_attention,
    each_cache_dtype,
)


def refused_on_the_cpu(target, message):
    """A GPU's values can't be seen without a wait: there the call only has to stay in bounds."""
    return contextlib.nullcontext() if target.on_gpu else pytest.raises(ValueError, match=message)


def fence_pools(cache, margin=4):
    """The cache with its pools inside larger buffers, and a function that checks the margins."""
    buffers = [
        torch.nn.functional.pad(bits(pool), (0, 0) * 3 + (margin, margin), value=0x5A)
        for pool in cache[:2]
    ]

    def check():
        for buffer in buffers:
            assert (torch.cat([buffer[:margin], buffer[-margin:]]) == 0x5A).all()

    pools = (buffer[margin:-margin].view(cache.k_pages.dtype) for buffer in buffers)
    return Cache(*pools, *cache[2:]), check


@pytest.mark.parametrize("new", [1, 13])
@each_cache_dtype
@causal_and_not
def test_nan_in_unused_slots_is_as_zeros_there(target, new, fp8, causal):
    q, cache, options = PagedCase(new, (13, 14), page_size=4, fp8=fp8).for_attention(target)
    assert cache.v_pages.float().isnan().any()
    out, lse = check_attention(target, q, cache, causal=causal, **options)
    zeroed = cache.with_pools(lambda pool: pool.float().nan_to_num(0).to(pool.dtype))
    expected = attend(target, q, zeroed, causal=causal, **options)
    assert_equal("out", out, expected[0])
    assert_equal("lse", lse, expected[1])


@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_a_bad_sequence_does_not_reach_its_neighbours(target, filler):
    q, cache, options = PagedCase((3, 70, 1), (13, 150, 141)).for_attention(target)
    expected, _ = attend(target, q, cache, **options)
    q[3:73] = filler
    for pool in cache[:2]:
        pool[cache.page_table[1, :10].long()] = filler
    out, _ = attend(target, q, cache, **options)
    assert_equal("out", out[[0, 1, 2, 73]], expected[[0, 1, 2, 73]])


def test_rows_before_every_key_are_empty(target, dtype):
    q, cache, options = PagedCase(3, (0, 1, 40)).for_attention(target, dtype)
    out, lse = check_attention(target, q, cache, **options)
    assert_all("out", out[:2, :2], 0)
    assert_all("lse", lse[:2, :, :2], -math.inf)


def test_rows_outside_all_sequences_are_zero(target):
    q, cache, options = MIXED.but(spare=(3, 140)).for_attention(target)
    q[:3] = q[-140:] = math.nan
    out, lse = check_attention(target, q, cache, **options)
    assert_all("out", out[-140:], 0)
    assert_all("lse", lse[:, :3], -math.inf)


ZERO_SIZES = {
    "batch": PagedCase(1, ()),
    "rows": PagedCase(0, (5, 20)),
    "packed": PagedCase((), (), spare=(0, 4)),
    "all_idle": PagedCase((0, 0), (0, 20)),
}


@each("case", ZERO_SIZES)
def test_zero_sizes(target, case):
    q, cache, options = case.for_attention(target)
    check_attention(target, q, cache, **options)
    tokens, cache, options = case.for_append(target)
    check_append(target, *tokens, cache, **options)


def test_no_pages_at_all(target):
    q, cache, _ = PagedCase(1, (0, 0)).for_attention(target)
    cache = cache.with_pools(lambda pool: pool[:0])._replace(page_table=cache.page_table[:, :0])
    check_attention(target, q, cache)


@pytest.mark.parametrize("length", [1, 3000])
def test_huge_equal_scores(target, length):
    x = target.full((length, 2, 64), 133120)
    out, _ = attend(target, x[None, :1], Cache.holding(target, x, x, [length], 16))
    assert_equal("out", out, x[None, :1])


@pytest.mark.parametrize("length", [2, 3000])
def test_very_negative_scores_give_the_mean(target, length):
    q, k = target.full((1, 1, 2, 128), 32), target.full((length, 2, 128), -32)
    v = target.randn_like(k)
    out, _ = attend(target, q, Cache.holding(target, k, v, [length], 16))
    assert_rounded("out", out, v.double().mean(0).view_as(q))


@each_cache_dtype
def test_equal_weights_do_not_drift_over_a_long_context(target, dtype, fp8):
    q = target.full((1, 1, 2, 64), 0, dtype)
    page = target.full((1, 16, 1, 64), 1, dtype).to(FP8 if fp8 else dtype)
    cache = (page, page, target.full((1, 8192), 0, torch.int32), target.ints([131072]))
    assert_rounded("out", attend(target, q, cache)[0], torch.ones_like(q))


def test_more_sequences_than_the_grid_limit(target):
    count = 65536 + 3
    q, k, v = (target.randn(count, 1, 1, 8) for _ in "qkv")
    cache = Cache.unwritten(target, [1] * count, 1, 1, 8, q.dtype)
    append(target, k, v, cache)
    assert_equal("out", attend(target, q, cache)[0], v)


def test_more_heads_than_the_grid_limit(target):
    case = PagedCase(1, (3,), page_size=2, heads=65536, kv_heads=65536, dim=8)
    tokens, cache, options = case.for_append(target)
    check_append(target, *tokens, cache, **options)
    check_attention(target, options["q"], cache)


@pytest.mark.heavy
@each_cache_dtype
def test_the_last_pages_of_a_pool_beyond_4_gib(target, fp8):
    case = PagedCase(40, (40,), dim=128, fp8=fp8)
    tokens, small, options = case.for_append(target, with_q=False)
    options.pop("cu_seqlens")
    count = len(small.k_pages)
    first = 2**32 // small.k_pages[0].nbytes + 1
    # The keys' last pages and the values' are different parts of one buffer.
    buffer = small.k_pages.new_empty((first + 2 * count, *small.k_pages.shape[1:]))
    large = Cache(buffer[:-count], buffer[count:], small.page_table[:, :3] + first, small.lengths)
    append(target, *tokens, large, **options)
    check_append(target, *tokens, small, **options)
    q = case.tokens(target, 4, torch.bfloat16)
    assert_attention(target, attend(target, q, large, **options), q, small, **options)


@each_cache_dtype
def test_a_full_cache_is_not_overrun(target, fp8):
    tokens, cache, options = PagedCase(1, (32, 32), fp8=fp8).for_append(target)
    # The entry after the first sequence's last is the second's first page.
    cache, check_fences = fence_pools(cache._replace(page_table=cache.page_table[:, :2].clone()))
    check_append(target, *tokens, cache, **options)
    before = cache.clone()
    cache.lengths[0] += 1
    with refused_on_the_cpu(target, r"^append_kv: lengths\[0\] is 33"):
        append(target, *tokens, cache, **options)
    check_fences()
    assert_same_bits("k_pages", cache.k_pages, before.k_pages)
    assert_same_bits("v_pages", cache.v_pages, before.v_pages)


def spoil(name, index, value):
    def change(cache):
        getattr(cache, name)[index] = value(cache) if callable(value) else value

    return name, change


GARBAGE = {
    "page_negative": spoil("page_table", (1, 2), -1),
    "page_just_past_the_end": spoil("page_table", (1, 2), lambda cache: len(cache.k_pages)),
    "page_highest": spoil("page_table", (1, 2), HIGHEST),
    "page_lowest": spoil("page_table", (1, 2), LOWEST),
    "length_negative": spoil("lengths", 1, -5),
    "length_highest": spoil("lengths", 1, HIGHEST),
    "length_lowest": spoil("lengths", 1, LOWEST),
}


@each("garbage", GARBAGE)
def test_bad_pages_and_lengths_reach_no_foreign_memory(target, garbage, fences):
    name, change = garbage
    tokens, cache, options = PagedCase(3, (20, 45)).for_append(target, rotary_dim=64)
    cache, check_fences = fence_pools(cache)
    change(cache)
    before = cache.clone()
    with refused_on_the_cpu(target, rf"^append_kv: {name}\[1"):
        append(target, *tokens, cache, **options)
    with refused_on_the_cpu(target, rf"^paged_attention: {name}\[1"):
        attend(target, options["q"], cache)
    check_fences()
    fences()
    if not target.on_gpu:
        assert_same_bits("k_pages", cache.k_pages, before.k_pages)


@each("offsets", cases.GARBAGE_OFFSETS)
def test_garbage_offsets_reach_no_foreign_memory(target, offsets, fences):
    tokens, cache, options = PagedCase((125,) * 4, (500,) * 4, dim=16).for_append(target)
    cache, check_fences = fence_pools(cache)
    with refused_on_the_cpu(target, r"^append_kv: cu_seqlens\[\d\] is "):
        append(target, *tokens, cache, **options | {"cu_seqlens": target.ints(offsets)})
    with refused_on_the_cpu(target, r"^paged_attention: cu_seqlens_q\[\d\] is "):
        attend(target, options["q"], cache, cu_seqlens_q=target.ints(offsets))
    check_fences()
    fences()


def replayable(target, step):
    """On a GPU, `step` captured in a graph; on the CPU, `step` itself."""
    step()
    if not target.on_gpu:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def test_a_replay_reads_the_new_lengths_and_pages(target):
    tokens, cache, options = PagedCase(1, (2000, 2000)).for_append(target, rotary_dim=64)

    def step():
        q = append(target, *tokens, cache, **options)
        return q, attend(target, q, cache)

    cache.lengths.fill_(16)
    replay = replayable(target, step)
    for lengths in ([2000, 17], [1, 1999]):
        cache.lengths.copy_(target.ints(lengths))
        cache.page_table.copy_(cache.page_table.flip(0))
        expected = cache.clone()
        check_append(target, *tokens, expected, **options)
        q, results = replay()
        assert_same_bits("k_pages", cache.k_pages, expected.k_pages)
        assert_attention(target, results, q, cache)
