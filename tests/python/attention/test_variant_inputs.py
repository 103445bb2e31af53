"""Wide heads, values with a head dim of their own, and FP8 inputs."""

import math

import cases
import paged
import pytest
import torch
from accuracy import Expected, assert_all, assert_equal, assert_within
from cases import Case, each
from variants import dropout_options, random_mask, score_options

import fulmen

DIMS = {f"{d}_{dv}": (d, dv) for d, dv in [(192, 128), (32, 100), (7, 1), (257, 257), (512, 512)]}


@each("dims", DIMS)
@each(
    "case",
    {
        "batched": Case(60, 270, batch=1, kv_heads=1),
        "packed": Case((50, 3), (20, 70), causal=True, spare=(1, 2)),
    },
)
def test_head_dims(target, dtype, dims, case):
    (q, k, _), options = case.but(dim=dims[0]).build(target, dtype)
    target.check_all(q, k, target.randn(*k.shape[:-1], dims[1], dtype=dtype), **options)


def test_wide_results_merge(target):
    (q, k, v), _ = Case(20, 60, dim=512).build(target)
    options = {"return_lse": True, "out_dtype": torch.float32}
    a, b = (target.attention(q, k[:, at], v[:, at], **options) for at in (slice(25), slice(25, 60)))
    out, lse = fulmen.merge_attention(*a, *b)
    Expected(q, k, v).check(out=out, lse=lse)


@each("dims", {"576_512": (576, 512), "192_128": (192, 128), "20_90": (20, 90)})
@each(
    "case",
    {
        "decode": paged.PagedCase(1, (17, 1300)),
        "mixed_fp8": paged.PagedCase((1, 40), (600, 50), fp8=True),
    },
)
@each("invariant", {"fast": False, "invariant": True})
def test_paged_head_dims(target, dims, case, invariant):
    q, cache, options = case.but(dim=max(dims)).for_attention(target)
    cache = cache._replace(
        k_pages=cache.k_pages[..., : dims[0]], v_pages=cache.v_pages[..., : dims[1]]
    )
    paged.check_attention(target, q[..., : dims[0]], cache, **options, batch_invariant=invariant)


def test_append_with_a_value_dim_of_its_own(target):
    (k, v), cache, options = paged.SMALL.but(dim=576).for_append(target, rotary_dim=64)
    cache = cache._replace(v_pages=cache.v_pages[..., :512].contiguous())
    paged.check_append(target, k, v[..., :512], cache, **options)
    with pytest.raises(ValueError, match="append_kv: v_pages has head dim 512; expected 64"):
        paged.append(target, k, v[..., :64], cache, **options)


def dequantized(values, scales):
    return values.double() * scales[..., None, :, None]


def check_fp8(target, inputs, **options):
    __tracebackhide__ = True
    pairs = [fulmen.quantize_heads(x) for x in inputs]
    scales = {f"{name}_scale": scale for name, (_, scale) in zip("qkv", pairs, strict=True)}
    out, lse = target.attention(*(x for x, _ in pairs), return_lse=True, **scales, **options)
    assert out.dtype == options.get("out_dtype", torch.bfloat16)
    exact = Expected(*(dequantized(*pair) for pair in pairs), **options).exact
    for name, actual in (("out", out), ("lse", lse)):
        error, size = (
            x.nan_to_num(math.nan, 0, 0).norm() for x in (actual - exact[name], exact[name])
        )
        # The rule allows 4%, but the CPU rounds nothing except the output.
        assert error <= (0.04 if target.on_gpu else 2**-8) * size, f"{name}: {error / size:.2%}"


def uneven(inputs):
    """Gives each head another magnitude."""
    return [x * torch.linspace(0.3, 2, x.shape[-2], device=x.device)[:, None] for x in inputs]


@each(
    "case",
    {
        "full": cases.SMALL.but(causal=False, dim=128),
        "causal": cases.SMALL.but(dim=37),
        "packed": Case((5, 90), (70, 90), heads=4, kv_heads=2),
    },
)
@each("extra", {"bfloat16": {}, "float32": {"out_dtype": torch.float32}})
def test_fp8(target, case, extra):
    inputs, options = case.build(target)
    check_fp8(target, uneven(inputs), **options, **extra)


def test_fp8_with_everything(target):
    (q, k, v), options = cases.SMALL.build(target)
    options |= score_options(target, 4) | dropout_options(target)
    options |= {"mask": random_mask(target, 70, 90), "bias": target.randn(4, 1, 90)}
    check_fp8(target, uneven([q, k, v[..., :48]]), **options)


def test_fp8_over_a_long_context(target):
    q = target.full((1, 2, 1, 128), 0).to(paged.FP8)
    v = target.full((1, 1, 1, 128), 1).to(paged.FP8).expand(1, 131072, 1, 128)
    assert_all("out", target.attention(q, v, v), 1)


def test_scales_multiply_any_dtype_and_reach_the_gradients(target, dtype):
    (q, k, v), options = cases.SMALL.build(target, dtype)
    k_scale = torch.tensor([0.5, 4], device=target.device)
    options |= {"deterministic": True}
    scaled = (q * 2, k * k_scale[:, None].to(dtype), v * 4)
    scales = {"q_scale": 2, "k_scale": k_scale, "v_scale": target.full((), 4, torch.float32)}
    dq, dk, dv = target.gradients(q, k, v, q, **options, **scales)
    expected = Expected(*scaled, q, **options)
    expected.check(out=target.attention(q, k, v, **options, **scales))
    expected.check(dq=dq / 2, dk=dk / k_scale[:, None], dv=dv / 4)


def test_fp8_has_no_gradients(target):
    q, scale = fulmen.quantize_heads(target.randn(1, 4, 2, 16))
    for arguments in (
        {"v": q.clone().requires_grad_()},
        {"v": q, "sinks": scale[0].clone().requires_grad_()},
    ):
        with pytest.raises(NotImplementedError, match="no gradients for FP8 inputs"):
            target.attention(q, q, **arguments)
    out, lse = target.attention(q, q, q, return_lse=True)
    with pytest.raises(TypeError, match="attention_backward: q has dtype float8_e4m3fn"):
        target.attention_backward(out, q, q, q, out, lse)


@each("shape", {"batched": (2, 30, 3, 16), "packed": (30, 3, 16)})
def test_quantize_heads(target, dtype, shape):
    x = target.randn(*shape, dtype=dtype)
    x[..., 0, :] = 0
    x[..., 1, :] *= 300
    values, scales = fulmen.quantize_heads(x)
    assert (values.dtype, scales.dtype, scales.shape) == (
        paged.FP8,
        torch.float32,
        (*shape[:-3], 3),
    )
    assert_all("the largest values", values.float().abs().amax((-3, -1))[..., 1:], 448)
    assert_all("the zero head", values.float()[..., 0, :], 0)
    half_a_step = (x.double().abs() / 16).maximum(scales[..., None, :, None] / 2**10)
    assert_within("x", dequantized(values, scales), x, half_a_step * (1 + 1e-5))
    assert_equal("scales", fulmen.quantize_heads(x[..., :0, :, :])[1], torch.ones_like(scales))


@each("dims", {"64": (64, 64), "128": (128, 128), "256": (256, 256), "192_128": (192, 128)})
@each("mask", {"full": {}, "causal": {"causal": True}, "window": {"window": (1100, 7)}})
def test_fp8_over_many_blocks(target, dims, mask):
    (q, k, v), _ = Case(600, 2500, heads=4, kv_heads=2, dim=dims[0]).build(target)
    check_fp8(
        target, uneven([q, k, v[..., : dims[1]]]), **mask, **score_options(target, 4, ["sinks"])
    )


@each("case", {"causal": Case(2304, 2304, causal=True), "full": Case(640, 2200)})
@each("dims", {"512": (512, 512), "300_136": (300, 136), "72_400": (72, 400)})
@pytest.mark.gpu
def test_wide_heads_over_long_sequences(target, case, dims):
    (q, k, _), options = case.but(batch=1, heads=4, kv_heads=2, dim=dims[0]).build(target)
    target.check_all(q, k, target.randn(*k.shape[:-1], dims[1]), **options)


@each("dims", {"576_512": (576, 512), "128_64": (128, 64)})
@each("fp8", {"plain": False, "fp8": True})
def test_latent_attention_whose_values_start_its_keys(target, dims, fp8):
    case = paged.PagedCase(1, (17, 1300, 600), heads=128, kv_heads=1, dim=dims[0], fp8=fp8)
    q, cache, options = case.for_attention(target)
    cache = cache._replace(v_pages=cache.k_pages[..., : dims[1]])
    paged.check_attention(target, q, cache, **options)
