"""Decode steps with many rows for each key/value head: drafts, large groups, latent attention."""

import pytest
import torch
from cases import each
from paged import PagedCase, check_attention, each_cache_dtype


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize(("new", "group"), [(1, 16), (3, 7), (8, 4), (5, 8), (4, 16), (7, 16)])
@each_cache_dtype
def test_drafts_and_large_groups(target, dtype, dim, new, group, fp8):
    case = PagedCase(new, (2500, 0, 2, 257, 64), heads=2 * group, dim=dim, fp8=fp8)
    # A narrow table gets the short decode kernel.
    q, cache, options = case.but(room=2**16).for_attention(target, dtype)
    check_attention(target, q, cache, **options)
    slopes, sinks = (target.randn(2 * group, dtype=torch.float32).abs() / 8 for _ in range(2))
    check_attention(target, q, cache, **options, alibi_slopes=slopes, sinks=sinks)
    q, cache, options = case.but(page_size=5).for_attention(target, dtype)
    check_attention(target, q, cache, **options, window=(300, 0), softcap=20.0)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [9, 300, 1900])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("new", "group"), [(1, 6), (8, 4), (5, 7), ((7, 0, 2), 3)], ids=str)
@each_cache_dtype
def test_drafts_over_a_short_cache(target, dtype, length, dim, new, group, fp8):
    lengths = (length,) if isinstance(new, int) else (length, 4, 70)
    case = PagedCase(new, lengths, heads=2 * group, dim=dim, fp8=fp8)
    q, cache, options = case.for_attention(target, dtype)
    check_attention(target, q, cache, **options)
    check_attention(target, q, cache, **options, window=(100, 0), softcap=20.0)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_drafts_outside_the_range_of_float16(target, size):
    q, cache, options = PagedCase(8, (300, 70), dim=128, fp8=True).for_attention(target)
    check_attention(target, q * size, cache, scale=0.1 / size, **options)


@pytest.mark.gpu
@each("new", {"prefill": (1, 3, 201, 0, 1), "drafts": (1,) * 5, "uneven": (2, 3, 4, 0, 1)})
def test_a_large_fp8_batch_that_mixes_decode_steps_and_prefill(target, new):
    lengths = (3000, 700, 260, 9, 1)
    case = PagedCase(new, lengths, heads=32, dim=128, fp8=True, room=2**16)
    q, cache, options = case.for_attention(target)
    check_attention(target, q, cache, **options)


@pytest.mark.gpu
@each(
    "case",
    {
        "decode": PagedCase(1, (1, 63, 64, 0, 2100), heads=128),
        "drafts": PagedCase(3, (2, 700), heads=20, page_size=64),
        "prefill": PagedCase((1, 90, 0), (900, 130, 5), heads=16, page_size=8),
        "odd_pages": PagedCase(1, (300, 77), heads=32, page_size=5),
    },
)
@each("options", {"plain": {}, "window": {"window": (100, 0)}, "softcap": {"softcap": 20.0}})
def test_values_that_start_their_keys(target, dtype, case, options):
    q, cache, more = case.but(kv_heads=1, dim=576).for_attention(target, dtype)
    check_attention(target, q, cache._replace(v_pages=cache.k_pages[..., :512]), **options, **more)
