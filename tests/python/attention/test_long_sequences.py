"""Long sequences get other GPU kernels: taller tiles, clusters, and dq summed beside dk and dv."""

import math

import pytest
import torch
from accuracy import GRADIENTS, Expected, assert_all, assert_equal
from cases import Case, causal_and_not, each, each_tile_shape
from variants import dropout_options

pytestmark = pytest.mark.gpu

LONG = {
    "dense": Case(1100, 2300, heads=13),
    "causal": Case(1300, 3333, batch=1, heads=23, causal=True),
    "paired_rows": Case(1530, 6200, batch=1, heads=12),
    "paired_rows_causal": Case(1400, 7100, batch=1, heads=3, causal=True),
    "paired_heads": Case(1100, 2800, heads=12, kv_heads=3, causal=True),
    "one_kv_head": Case(1100, 2100, batch=1, heads=6, kv_heads=1),
    "window": Case(2500, 5200, batch=1, window=(2100, 90)),
    "blind_rows": Case(5000, 2400, batch=1, causal=True, q_offset=-300),
    "offset_for_each": Case(1100, 2700, batch=3, causal=True, q_offset=(-400, 2600, 33)),
    "packed": Case((3100, 0, 65, 1900), (5000, 70, 0, 7000), causal=True, spare=(3, 130)),
    "negative_scale": Case(1100, 2700, batch=1, causal=True, scale=-0.3),
}


def check_both_passes(target, q, k, v, **options):
    dout = target.randn_like(q)
    expected = Expected(q, k, v, dout, **options)
    out, lse = target.attention(q, k, v, return_lse=True, **options)
    expected.check(out=out, lse=lse)
    expected.check_gradients(target.attention_backward(dout, q, k, v, out, lse, **options))


@each("case", LONG)
@each_tile_shape
def test_both_passes(target, case, dim):
    inputs, options = case.but(dim=dim).build(target)
    check_both_passes(target, *inputs, **options)


@each("case", {name: LONG[name] for name in ("dense", "paired_heads", "window", "packed")})
@pytest.mark.parametrize("dim", [24, 64, 128])
def test_dropout_in_both_passes(target, case, dim):
    inputs, options = case.but(dim=dim).build(target)
    target.check_all(*inputs, **options, **dropout_options(target))


@pytest.mark.parametrize("dim", [36, 64, 104, 128, 192])
def test_both_dtypes_and_padded_head_dims(target, dtype, dim):
    inputs, options = Case(1030, 2700, batch=1, kv_heads=1, dim=dim, causal=True).build(
        target, dtype
    )
    check_both_passes(target, *inputs, **options)
    target.check_all(*inputs, **options, **dropout_options(target))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("score", [-960, 4096])
def test_scores_far_from_zero(target, dim, score):
    (q, k, v), _ = Case(1030, 2100, batch=1, dim=dim).build(target)
    q[..., 0], k[..., 0] = score / 32, 32
    check_both_passes(target, q, k, v, scale=0.125)


@pytest.mark.parametrize("dim", [64, 128])
@causal_and_not
def test_nan_stays_in_its_own_sequence(target, dim, causal):
    case = Case((1500, 700, 1301), (3000, 2990, 3001), dim=dim, causal=causal, spare=(0, 9))
    (q, k, v), options = case.build(target)
    dout = target.randn_like(q)
    clean = target.attention(q, k, v, **options)
    _, clean_dk, clean_dv = target.gradients(q, k, v, dout, **options)
    for tensor, rows in [(x, slice(1500, 2200)) for x in (q, dout)] + [
        (x, slice(3000, 5990)) for x in (k, v)
    ]:
        tensor[rows] = tensor[-9:] = math.nan

    out = target.attention(q, k, v, **options)
    dq, dk, dv = gradients = target.gradients(q, k, v, dout, **options)
    for rows in (slice(1500), slice(2200, None)):
        assert_equal("out", out[rows], clean[rows])
        assert torch.isfinite(dq[rows]).all()
    for rows in (slice(3000), slice(5990, None)):
        assert_equal("dk", dk[rows], clean_dk[rows])
        assert_equal("dv", dv[rows], clean_dv[rows])
    for name, gradient in zip(GRADIENTS, gradients, strict=True):
        assert_all(name, gradient[-9:], 0)
