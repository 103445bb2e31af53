"""The output and the LSE obey the accuracy rule, over shapes and options."""

import cases
import pytest
import torch
from accuracy import Expected, assert_equal
from cases import Case, causal_and_not, each, each_head_dim, each_odd_head_dim, each_tile_shape
from strategies import for_all_problems

import fulmen


def check(target, case, dtype=torch.bfloat16, **more):
    __tracebackhide__ = True
    inputs, options = case.build(target, dtype)
    return target.check_forward(*inputs, **options, **more)


@each_head_dim
@causal_and_not
def test_specialised_head_dims(target, dtype, dim, causal):
    check(target, Case(555, 700, dim=dim, causal=causal), dtype)


@each_odd_head_dim
def test_other_head_dims_write_only_their_own(target, dtype, dim, fences):
    check(target, Case(200, 270, heads=4, kv_heads=2, dim=dim, causal=True), dtype)
    fences()


@each("case", cases.LENGTHS)
@causal_and_not
@each_tile_shape
def test_lengths(target, case, causal, dim):
    check(target, case.but(causal=causal, dim=dim))


@each("case", cases.OPTIONS)
@each_tile_shape
def test_options(target, case, dim):
    check(target, case.but(dim=dim), torch.float16 if dim == 64 else torch.bfloat16)


@each("case", cases.OPTIONS)
def test_options_in_float32(cpu, case):
    check(cpu, case, torch.float32)


@each_head_dim
def test_packed_sequences_write_only_their_own(target, dim, fences):
    check(target, cases.PACKED.but(dim=dim, window=(150, 0), spare=(0, 3)))
    fences()


@pytest.mark.gpu
@each("case", cases.MANY_TILES)
@each_head_dim
def test_many_more_tiles_than_multiprocessors(target, case, dim):
    check(target, case.but(dim=dim))


def test_hundreds_of_short_sequences(target):
    check(target, cases.MANY_SEQUENCES)


@causal_and_not
def test_long_rows(target, dtype, causal):
    check(target, Case(130, 20_000, batch=1, dim=128, causal=causal), dtype)


@each("profile", cases.PROFILES)
@each("mask", cases.PROFILE_MASKS)
@each_tile_shape
def test_scores_that_climb_fall_and_jump(target, dtype, profile, mask, dim):
    inputs = cases.profiled_scores(target, profile, dim, dtype)
    target.check_forward(*inputs, scale=1.0, **mask)


@each("profile", cases.PROFILES)
@pytest.mark.parametrize("scale", [-1.0, 64.0])
def test_jumps_under_a_negative_or_large_scale(target, dtype, profile, scale):
    target.check_forward(*cases.profiled_scores(target, profile, 128, dtype), scale=scale)


@each_head_dim
@each("case", {"dense": Case(200, 300, causal=True), "packed": cases.PACKED})
def test_float32_output_is_not_rounded(target, dim, case):
    out, _ = check(target, case.but(dim=dim), out_dtype=torch.float32)
    assert (out != out.bfloat16()).any()


@each_head_dim
def test_output_is_the_same_without_the_lse(target, dim):
    inputs, options = Case(200, 300, dim=dim, causal=True).build(target)
    out, _ = target.attention(*inputs, return_lse=True, **options)
    assert_equal("out", target.attention(*inputs, **options), out)


@each_head_dim
def test_every_run_gives_the_same_bits(target, dim):
    case = cases.MANY_TILES["packed"] if target.on_gpu else cases.PACKED
    inputs, options = case.but(dim=dim).build(target)
    first = target.attention(*inputs, return_lse=True, **options)
    for _ in range(3):
        out, lse = target.attention(*inputs, return_lse=True, **options)
        assert_equal("out", out, first[0])
        assert_equal("lse", lse, first[1])


def test_the_backend_follows_the_device(target):
    inputs, options = cases.SMALL.build(target)
    Expected(*inputs, **options).check(out=fulmen.attention(*inputs, **options))


def test_random_problems(target):
    def forward(problem):
        (q, k, v, _), _, options = problem.build(target)
        target.check_forward(q, k, v, **options)

    for_all_problems(target, forward)
