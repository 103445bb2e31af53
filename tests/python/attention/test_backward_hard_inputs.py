"""Kinds of input that have broken the backward pass of other attention libraries."""

import math

import cases
import numpy as np
import pytest
import torch
from accuracy import GRADIENTS, Expected, assert_all
from cases import Case, causal_and_not, each, each_head_dim, each_tile_shape


def test_an_empty_row_gives_no_gradient(target, dtype):
    inputs, options = Case(150, 100, causal=True).build(target, dtype)
    dlse = cases.random_lse(target, inputs[0])
    dq, _, _ = target.check_backward(*inputs, dlse=dlse, **options)
    assert_all("dq", dq[:, :50], 0)


@each(
    "case",
    {
        "no_keys": Case(130, 0),
        "no_queries": Case(0, 130),
        "no_query_heads": Case(5, 130, heads=0, kv_heads=2),
        "no_batch": Case(5, 7, batch=0),
        "packed_no_keys": Case((3, 130), (0, 0)),
        "packed_no_queries": Case((0, 0), (3, 130)),
    },
)
def test_zero_sizes_give_zero_gradients(target, case):
    inputs, options = case.build(target)
    gradients = target.gradients(*inputs, target.randn_like(inputs[0]), **options)
    for name, gradient, tensor in zip(GRADIENTS, gradients, inputs, strict=True):
        assert gradient.shape == tensor.shape
        assert_all(name, gradient, 0)


@pytest.mark.parametrize("length", [64, 100])
def test_low_lse(target, dtype, length):
    (q, k, v), _ = Case(length, length).build(target, dtype)
    q[..., 0], k[..., 0] = 30, -32  # Scaled by 1/8, the scores are near -120.
    target.check_backward(q, k, v)


def test_float32_rows_with_two_peaks(target):
    """A large scale magnifies the error of dP - delta, and such rows get no allowance for it."""
    for seed in range(20):
        random = np.random.default_rng(seed)
        arrays = [random.standard_normal((1, rows, 1, 4), np.float32) for rows in (40, 17, 17, 40)]
        tensors = [torch.tensor(array, device=target.device) for array in arrays]
        target.check_backward(*tensors, causal=True, scale=9.0)


def test_huge_equal_scores(target):
    x = target.full((1, 1, 2, 64), 133120)
    gradients = target.gradients(x, x, x, torch.ones_like(x))
    for name, gradient in zip(GRADIENTS, gradients, strict=True):
        assert gradient.isfinite().all(), name


@each_tile_shape
def test_one_key(target, dtype, dim):
    inputs, options = Case((76, 34, 146), (1, 1, 1), dim=dim, causal=True).build(target, dtype)
    target.check_backward(*inputs, **options)


def test_keys_without_queries(target):
    inputs, options = Case((0, 1), (1, 1)).build(target)
    _, dk, dv = target.check_backward(*inputs, **options)
    assert_all("dk", dk[:1], 0)
    assert_all("dv", dv[:1], 0)


@each_head_dim
def test_rows_past_the_last_offset_are_zero(target, dim):
    lengths = (144, 288, 512)
    inputs, options = Case(lengths, lengths, dim=dim, spare=(0, 2)).build(target)
    tensors = (*inputs, target.randn_like(inputs[0]))
    for tensor in tensors:
        tensor[944:] = math.nan
    for name, gradient in zip(GRADIENTS, target.check_backward(*tensors, **options), strict=True):
        assert_all(name, gradient[944:], 0)


@each_head_dim
@causal_and_not
def test_a_nan_sequence_does_not_reach_its_neighbours(target, dim, causal):
    lengths = (13, 150, 141)
    inputs, options = Case(lengths, lengths, dim=dim, causal=causal).build(target)
    tensors = (*inputs, target.randn_like(inputs[0]))
    expected = Expected(*tensors, **options)
    bad = slice(13, 163)
    for tensor in tensors:
        tensor[bad] = math.nan
    gradients = target.gradients(*tensors, **options)
    for name, gradient in zip(GRADIENTS, gradients, strict=True):
        gradient[bad] = expected.exact[name][bad]
    expected.check_gradients(gradients)


@each("axis", {"batch": {"batch": 65536, "heads": 1}, "heads": {"batch": 1, "heads": 65536}})
def test_counts_beyond_the_grid_limits(target, axis):
    inputs, options = Case(2, 3, dim=8, **axis).build(target)
    target.check_backward(*inputs, **options)


@pytest.mark.heavy
def test_a_large_batch_of_single_rows(target):
    # Padded to tiles of 128 rows, a workspace for these has more than 2^31 elements.
    inputs, _ = Case(1, 1, batch=8300, heads=16, dim=128).build(target)
    tensors = (*inputs, target.randn_like(inputs[0]))
    dlse = cases.random_lse(target, inputs[0])
    gradients = target.gradients(*tensors, dlse)
    for entries in (slice(0, 200), slice(4000, 4200), slice(8100, 8300)):
        expected = Expected(*(x[entries] for x in (*tensors, dlse)))
        expected.check_gradients([x[entries] for x in gradients])
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.heavy
def test_row_addresses_beyond_32_bits(target):
    target.check_backward(*cases.rows_far_apart(target, 4))


@pytest.mark.gpu
@pytest.mark.heavy
def test_gradients_beyond_32_bits(target):
    inputs, _ = Case(256, 16, batch=1, heads=16, dim=128).build(target)
    tensors = (*inputs, target.randn_like(inputs[0]))
    gradients = target.gradients(*(x.expand(4100, -1, -1, -1) for x in tensors))
    assert gradients[0].numel() > 2**31
    expected = Expected(*tensors)
    for entry in (0, 2048, 4095, 4096, 4099):
        expected.check_gradients([x[entry : entry + 1] for x in gradients])


def test_the_zero_stride_gradient_of_a_sum(target):
    inputs, options = cases.SMALL.build(target)
    out = target.attention(*(x.requires_grad_() for x in inputs), **options)
    gradients = torch.autograd.grad(out.sum(), inputs)
    Expected(*inputs, torch.ones_like(out), **options).check_gradients(gradients)


@pytest.mark.parametrize("which", range(3), ids=GRADIENTS)
def test_only_one_input_needs_a_gradient(target, which):
    inputs, options = cases.SMALL.build(target)
    dout = target.randn_like(inputs[0])
    inputs[which].requires_grad_()
    target.attention(*inputs, **options).backward(dout)
    Expected(*inputs, dout, **options).check(**{GRADIENTS[which]: inputs[which].grad})


def test_a_loss_on_the_lse_alone(target):
    inputs, options = cases.SMALL.build(target)
    out, lse = target.attention(*(x.requires_grad_() for x in inputs), return_lse=True, **options)
    gradients = torch.autograd.grad(lse.sum(), inputs)
    expected = Expected(*inputs, torch.zeros_like(out), torch.ones_like(lse), **options)
    expected.check_gradients(gradients)


@pytest.mark.gpu
@each("offsets", cases.GARBAGE_OFFSETS)
@each_tile_shape
def test_garbage_offsets_on_the_gpu_stay_in_bounds(target, offsets, dim, fences):
    inputs, options = Case((500,), (500,), heads=4, kv_heads=2, dim=dim).build(target)
    dout = target.randn_like(inputs[0])
    for garbage in cases.garbage_options(target, offsets):
        target.gradients(*inputs, dout, **garbage)
        target.gradients(*inputs, dout, deterministic=True, **garbage)
    fences()
    target.check_backward(*inputs, dout, **options)


@pytest.mark.gpu
def test_runs_on_the_current_stream(target):
    inputs, options = cases.PACKED.build(target)
    dout = target.randn_like(inputs[0])
    late_dout = torch.full_like(dout, math.nan)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # Loading a kernel and growing the allocator can each wait for the GPU, so do both first.
        target.gradients(*inputs, late_dout, **options)
        torch.cuda._sleep(50_000_000)
        late_dout.copy_(dout)
        gradients = target.gradients(*inputs, late_dout, **options)
    side.synchronize()
    Expected(*inputs, dout, **options).check_gradients(gradients)


@pytest.mark.gpu
@pytest.mark.heavy
@each("deterministic", {"default": False, "deterministic": True})
def test_memory_stays_linear_at_128k(target, deterministic):
    length, tail = 131072, 128
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tensors = [target.randn(1, length, 16, 256) for _ in range(4)]
    gradients = target.gradients(*tensors, causal=True, deterministic=deterministic)
    assert torch.cuda.max_memory_allocated() - before < 2 * 8 * tensors[0].nbytes

    # Only the last queries see the last keys, so those rows of one head can be checked alone.
    q, k, v, dout = (x[:, :, -1:] for x in tensors)
    expected = Expected(q[:, -tail:], k, v, dout[:, -tail:], causal=True)
    for results in (expected.exact, expected.plain):
        results.update(dk=results["dk"][:, -tail:], dv=results["dv"][:, -tail:])
    expected.check_gradients([x[:, -tail:, -1:] for x in gradients])


@pytest.mark.gpu
def test_grouped_heads_do_not_expand_the_keys(target):
    (q, k, v), _ = Case(128, 8192, batch=1, heads=64, kv_heads=2, dim=128).build(target)
    dout = target.randn_like(q)
    expanded_keys = 32 * k.nbytes
    assert target.extra_gpu_bytes(lambda: target.gradients(q, k, v, dout)) < expanded_keys
