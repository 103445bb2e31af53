"""dq, dk and dv obey the accuracy rule, over shapes, options and layouts."""

import cases
import pytest
import torch
from accuracy import GRADIENTS, Expected, assert_equal
from cases import Case, causal_and_not, each, each_head_dim, each_odd_head_dim, each_tile_shape
from strategies import for_all_problems

GROUPED = Case(150, 270, heads=4, kv_heads=2, causal=True)
both_modes = each("deterministic", {"default": False, "deterministic": True})


def check(target, case, dtype=torch.bfloat16, **more):
    __tracebackhide__ = True
    inputs, options = case.build(target, dtype)
    target.check_backward(*inputs, **options, **more)


@each_head_dim
@causal_and_not
def test_specialised_head_dims(target, dtype, dim, causal):
    check(target, Case(555, 700, dim=dim, causal=causal), dtype)


@each_odd_head_dim
def test_other_head_dims_write_only_their_own(target, dtype, dim, fences):
    check(target, GROUPED.but(dim=dim), dtype)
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
def test_options_when_deterministic(target, case):
    check(target, case.but(dim=128), deterministic=True)


@each("case", cases.OPTIONS)
def test_options_in_float32(cpu, case):
    check(cpu, case, torch.float32)


@each_head_dim
@both_modes
def test_packed_sequences_write_only_their_own(target, dim, deterministic, fences):
    case = cases.PACKED.but(dim=dim, window=(150, 0), spare=(0, 3))
    check(target, case, deterministic=deterministic)
    fences()


@pytest.mark.gpu
@each("case", cases.MANY_TILES)
@each_head_dim
def test_many_more_tiles_than_multiprocessors(target, case, dim):
    inputs, options = case.but(dim=dim).build(target)
    dout = target.randn_like(inputs[0])
    expected = Expected(*inputs, dout, **options)
    expected.check_gradients(target.gradients(*inputs, dout, **options))
    expected.check_gradients(target.gradients(*inputs, dout, deterministic=True, **options))


def test_hundreds_of_short_sequences(target):
    check(target, cases.MANY_SEQUENCES)


@each("case", {"keys": Case(130, 20_000, batch=1), "queries": Case(20_000, 130, batch=1)})
@both_modes
def test_long_sums(target, case, deterministic):
    check(target, case, deterministic=deterministic)


@each("profile", cases.PROFILES)
@each("mask", cases.PROFILE_MASKS)
def test_scores_that_climb_fall_and_jump(target, dtype, profile, mask):
    target.check_backward(*cases.profiled_scores(target, profile, 128, dtype), scale=1.0, **mask)


@each_head_dim
@each("case", {"dense": GROUPED, "packed": cases.PACKED.but(causal=True, spare=(2, 3))})
def test_gradient_of_the_lse(target, dim, case):
    inputs, options = case.but(dim=dim).build(target)
    target.check_backward(*inputs, dlse=8 * cases.random_lse(target, inputs[0]), **options)


@each_head_dim
@each("case", {"ungrouped": Case(150, 270), "grouped": GROUPED, "packed": cases.PACKED})
def test_float32_gradients_are_not_rounded(target, dim, case):
    inputs, options = case.but(dim=dim).build(target)
    options["out_dtype"] = torch.float32
    out, lse = target.attention(*inputs, return_lse=True, **options)
    dout = target.randn_like(inputs[0]).float()
    gradients = target.attention_backward(dout, *inputs, out, lse, **options)
    Expected(*inputs, dout, **options).check_gradients(gradients)
    for name, gradient in zip(GRADIENTS, gradients, strict=True):
        assert gradient.dtype == torch.float32, name
        assert (gradient != gradient.bfloat16()).any(), name


@each("layout", cases.LAYOUTS)
@each("case", {"dense": GROUPED, "packed": cases.PACKED.but(dim=128)})
def test_layouts(target, case, layout):
    inputs, options = case.build(target)
    out, lse = target.attention(*inputs, return_lse=True, **options)
    dout = target.randn_like(out)
    arguments = map(layout, (dout, *inputs, out))
    gradients = target.attention_backward(*arguments, cases.spaced(lse, -1), **options)
    Expected(*inputs, dout, **options).check_gradients(gradients)


@each("axis", cases.BROADCAST_AXES)
def test_broadcast_values_and_output_gradient(target, axis):
    (q, k, v), options = GROUPED.build(target)
    if axis in (0, 2):  # Along the other axes equal keys or values make dq cancel.
        k, v = cases.broadcast(k, axis), cases.broadcast(v, axis)
    target.check_backward(q, k, v, cases.broadcast(target.randn_like(q), axis), **options)


REPEATED = {
    "full": Case(1100, 1100, batch=3, heads=8),
    "grouped_causal": Case(1100, 1100, batch=3, heads=8, kv_heads=2, causal=True),
    "packed_window": Case(cases.MIXED, cases.MIXED, heads=6, kv_heads=2, window=(400, 50)),
}


@each_head_dim
@each("case", REPEATED)
def test_deterministic_runs_give_the_same_bits(target, dim, case):
    case = case if target.on_gpu else case.but(batch=1, heads=2, kv_heads=1)
    inputs, options = case.but(dim=dim).build(target)
    out, lse = target.attention(*inputs, return_lse=True, **options)
    arguments = (target.randn_like(out), *inputs, out, lse)
    # Rounding to 16 bits would hide most differences in the order of a sum.
    options |= {"deterministic": True, "out_dtype": torch.float32}
    first = target.attention_backward(*arguments, **options)
    for _ in range(5 if target.on_gpu else 1):
        again = target.attention_backward(*arguments, **options)
        for name, actual, expected in zip(GRADIENTS, again, first, strict=True):
            assert_equal(name, actual, expected)


def test_random_problems(target):
    def backward(problem):
        tensors, dlse, options = problem.build(target)
        target.check_backward(*tensors, dlse, **options)

    for_all_problems(target, backward)
