"""Kinds of input that have broken other attention libraries."""

import math

import cases
import pytest
import torch
from accuracy import Expected, assert_all, assert_equal, assert_rounded
from cases import Case, causal_and_not, each, each_head_dim, each_tile_shape


def test_a_row_before_every_key_is_empty(target, dtype):
    inputs, options = Case(2, 1, causal=True).build(target, dtype)
    out, lse = target.check_forward(*inputs, **options)
    assert_all("out", out[:, :1], 0)
    assert_all("lse", lse[..., :1], -math.inf)


@each("case", {"dense": Case(130, 0), "packed": Case((3, 130), (0, 0))})
@causal_and_not
def test_no_keys(target, case, causal):
    inputs, options = case.but(causal=causal).build(target)
    out, lse = target.attention(*inputs, return_lse=True, **options)
    assert_all("out", out, 0)
    assert_all("lse", lse, -math.inf)


@pytest.mark.parametrize("length", [1, 300])
def test_huge_equal_scores(target, length):
    x = target.full((1, length, 2, 64), 133120)
    assert_equal("out", target.attention(x, x, x), x)


@pytest.mark.parametrize("k_len", [2, 300])
def test_very_negative_scores_give_the_mean(target, k_len):
    q, k = target.full((1, 1, 2, 128), 32), target.full((1, k_len, 2, 128), -32)
    v = target.randn_like(k)
    out, lse = target.attention(q, k, v, return_lse=True)
    assert_rounded("out", out, v.double().mean(1, keepdim=True))
    assert_rounded("lse", lse, torch.full_like(lse, math.log(k_len) - 1024 * 128**0.5))


def test_float16_scores_beyond_its_range(target):
    q = target.full((1, 140, 2, 64), 300, torch.float16)
    k, v = q.clone(), target.randn_like(q)
    k[:, 77] = 301
    assert_equal("out", target.attention(q, k, v), v[:, 77:78].expand_as(v))


def test_rows_past_the_last_offset_are_zero(target):
    lengths = (144, 288, 512)
    inputs, options = Case(lengths, lengths, spare=(0, 2)).build(target)
    for tensor in inputs:
        tensor[944:] = math.nan
    out, lse = target.check_forward(*inputs, **options)
    assert_all("out", out[944:], 0)
    assert_all("lse", lse[:, 944:], -math.inf)


@each("case", {"batch": Case(5, 7, batch=0), "rows": Case(0, 7), "packed": Case((), ())})
def test_zero_sizes_give_an_empty_result(target, case):
    inputs, options = case.build(target)
    target.check_forward(*inputs, **options)


def test_no_key_heads_is_an_error(target):
    q, k = target.randn(1, 4, 2, 64), target.randn(1, 4, 0, 64)
    with pytest.raises(ValueError, match="attention: k has 0 heads"):
        target.attention(q, k, k)


@each_head_dim
@causal_and_not
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_a_bad_sequence_does_not_reach_its_neighbours(target, dim, causal, filler):
    lengths = (13, 150, 141)
    inputs, options = Case(lengths, lengths, dim=dim, causal=causal).build(target)
    expected = Expected(*inputs, **options)
    bad = slice(13, 163)
    for tensor in inputs:
        tensor[bad] = filler
    out, lse = target.attention(*inputs, return_lse=True, **options)
    out[bad], lse[:, bad] = expected.exact["out"][bad], expected.exact["lse"][:, bad]
    expected.check(out=out, lse=lse)


def test_a_nan_query_stays_in_its_row(target):
    (q, k, v), options = Case(140, 300).build(target)
    expected = Expected(q, k, v, **options)
    q[1, 70, 0, 3] = math.nan
    out = target.attention(q, k, v, **options)
    assert out[1, 70, 0].isnan().all()
    out[1, 70, 0] = expected.exact["out"][1, 70, 0]
    expected.check(out=out)


@each("axis", {"batch": {"batch": 65536, "heads": 1}, "heads": {"batch": 1, "heads": 65536}})
def test_counts_beyond_the_grid_limits(target, axis):
    inputs, options = Case(2, 3, dim=8, **axis).build(target)
    target.check_forward(*inputs, **options)


def test_more_packed_sequences_than_the_grid_limit(target):
    inputs, _ = Case(2, 3, batch=65536, heads=1, dim=8).build(target)
    sequences = torch.arange(65537, dtype=torch.int32, device=target.device)
    packed = [x.flatten(0, 1) for x in inputs]
    out = target.attention(*packed, cu_seqlens_q=2 * sequences, cu_seqlens_k=3 * sequences)
    Expected(*inputs).check(out=out.view_as(inputs[0]))


@pytest.mark.heavy
def test_row_addresses_beyond_32_bits(target):
    target.check_forward(*cases.rows_far_apart(target, 3))


@pytest.mark.gpu
@pytest.mark.heavy
def test_output_beyond_32_bits(target):
    inputs, _ = Case(256, 16, batch=1, heads=16, dim=128).build(target)
    out, lse = target.attention(*(x.expand(4100, -1, -1, -1) for x in inputs), return_lse=True)
    assert out.numel() > 2**31
    expected = Expected(*inputs)
    for entry in (0, 2048, 4095, 4096, 4099):
        expected.check(out=out[entry : entry + 1], lse=lse[entry : entry + 1])


def test_a_models_sliding_window_counts_the_query_itself(target):
    width, length = 4, 10
    q = target.full((1, length, 1, 16), 0)
    v = torch.eye(length, 16, dtype=q.dtype, device=q.device).view_as(q)
    seen = target.attention(q, q, v, window=(width - 1, 0))[0, :, 0] > 0
    assert seen[7].nonzero().flatten().tolist() == [4, 5, 6, 7]
    assert seen.sum(-1).tolist() == [1, 2, 3, 4, 4, 4, 4, 4, 4, 4]


def test_equal_weights_do_not_drift_over_a_long_context(target, dtype):
    q, v = target.full((1, 2, 1, 64), 0, dtype), target.full((1, 131072, 1, 64), 1, dtype)
    assert_rounded("out", target.attention(q, v, v), torch.ones_like(q))


@pytest.mark.gpu
@each("offsets", cases.GARBAGE_OFFSETS)
@each_tile_shape
def test_garbage_offsets_on_the_gpu_stay_in_bounds(target, offsets, dim, fences):
    inputs, options = Case((500,), (500,), heads=4, kv_heads=2, dim=dim).build(target)
    for garbage in cases.garbage_options(target, offsets):
        target.attention(*inputs, return_lse=True, **garbage)
    fences()
    target.check_forward(*inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("exchange_api", [True, False])
def test_runs_on_the_current_stream(target, exchange_api, request):
    if not exchange_api:
        request.getfixturevalue("without_exchange_api")
    (q, k, v), options = cases.PACKED.build(target)
    expected = Expected(q, k, v, **options)
    late_q = torch.full_like(q, math.nan)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # Loading a kernel and growing the allocator can each wait for the GPU, so do both first.
        target.attention(late_q, k, v, **options)
        torch.cuda._sleep(50_000_000)
        late_q.copy_(q)
        out = target.attention(late_q, k, v, **options)
    side.synchronize()
    expected.check(out=out)


@pytest.mark.gpu
def test_runs_on_the_device_of_its_tensors(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs, options = cases.SMALL.build(target)
    target.check_forward(*(x.to("cuda:1") for x in inputs), **options)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@each("case", {"dense": Case(600, 2000, heads=40), "packed": Case((16, 584), (16, 1984), heads=40)})
def test_a_graph_replay_reads_the_new_values(target, case):
    inputs, options = case.but(causal=True, q_offset=(0, 0)).build(target)
    target.attention(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = target.attention(*inputs, return_lse=True, **options)
    for boundary in (16, 500, 0):
        inputs[0].normal_()
        options["q_offset"].copy_(target.ints([boundary, 1400 - boundary]))
        if "cu_seqlens_q" in options:
            options["cu_seqlens_q"][1], options["cu_seqlens_k"][1] = boundary, 3 * boundary
        graph.replay()
        Expected(*inputs, **options).check(out=out, lse=lse)
