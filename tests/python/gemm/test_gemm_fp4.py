"""Weights in 4 bits: the rounding, and `linear` with them."""

import math

import pytest
import torch
from accuracy import assert_equal
from cases import each
from products import FLOATS, FP8, relative_error

import fulmen
from fulmen import QuantizedWeight

BLOCKS = {"mxfp4": 32, "nvfp4": 16}
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
formats = pytest.mark.parametrize("format", BLOCKS)


def random_codes(target, format, *shape):
    """Every code, under scales with which sums of small integers are exact."""
    *rows, k = shape
    values = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    exponents = torch.randint(-2, 2, (*rows, k // BLOCKS[format]))
    blocks = (exponents + 127).byte() if format == "mxfp4" else (1.5 * exponents.exp2()).to(FP8)
    return QuantizedWeight(values, torch.randint(1, 3, rows).float(), blocks).to(target.device)


def test_the_even_element_lies_in_the_low_half():
    values = torch.tensor([[0x21, 0xF9] + [0] * 14], dtype=torch.uint8)
    weight = QuantizedWeight(values, torch.tensor([3.0]), torch.tensor([[128]], dtype=torch.uint8))
    assert (weight.format, weight.shape) == ("mxfp4", (1, 32))
    assert weight.dequantize()[0, :5].tolist() == [3, 6, -3, -36, 0]


@formats
@each("source", FLOATS)
def test_each_value_is_rounded_to_the_nearest_that_its_scales_allow(target, format, source):
    sizes = torch.logspace(-3, 2, 37)[:, None] * torch.logspace(-1, 0, 1056)
    weight = (torch.randn(37, 1056) * sizes).to(source)
    quantized = fulmen.quantize(weight.to(target.device), format).to("cpu")
    assert (quantized.format, quantized.shape) == (format, weight.shape)

    ones = quantized._replace(values=torch.full_like(quantized.values, 0x22))
    steps = ones.dequantize().double()
    exact = weight.double().abs() / steps
    nearest = (exact[..., None] - SIZES).abs().amin(-1)
    assert ((quantized.dequantize() - weight.double()).abs() / steps <= nearest + 1e-5).all()
    largest = exact.unflatten(1, (-1, BLOCKS[format])).amax(-1)
    least, most = (3.5, 7) if format == "mxfp4" else (6 * 16 / 17, 6 * 16 / 15)
    assert least <= largest.min() <= largest.max() <= most


@formats
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(target, format):
    weight = torch.zeros(3, 64, device=target.device)
    weight[1, 3], weight[2, 40] = math.nan, math.inf
    back = fulmen.quantize(weight, format).dequantize()
    assert_equal("product's weight", back[0], weight[0])
    assert back[1, 3].isnan()
    assert not back[2, 40].isfinite()


@formats
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 32),
        (3, 70, 96),
        (16, 33, 2080),
        (17, 64, 4096),
        (150, 131, 1056),
        (2, 9, 64),
        (8, 70, 8352),
        (16, 300, 2880),
        (150, 131, 1088),
        (230, 8200, 320),
        (3400, 40, 96),
    ],
    ids=str,
)
def test_products_of_small_integers_are_exact(target, dtype, format, sizes):
    m, n, k = sizes
    weight = random_codes(target, format, n, k)
    x = torch.randint(-2, 3, (m, k), device=target.device).to(dtype)
    out = fulmen.linear(x, weight, out_dtype=torch.float32, backend=target.backend)
    assert_equal("product", out, (x.double() @ weight.dequantize(torch.float64).T).float())


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("exponent", [-100, 33])
def test_mxfp4_s_scales_are_exact_over_their_stated_range(target, m, exponent):
    weight = random_codes(target, "mxfp4", 24, 128)
    weight.block_scales.fill_(127 + exponent)
    x = (torch.randint(-2, 3, (m, 128), device=target.device) * 2.0**20).bfloat16()
    out = fulmen.linear(x, weight, out_dtype=torch.float32, backend=target.backend)
    assert_equal("product", out, (x.double() @ weight.dequantize(torch.float64).T).float())


@formats
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize(
    ("lead", "blocks"), [((), 7), ((5,), 12), ((2, 40), 12), ((2, 3, 2), 5)], ids=str
)
def test_the_epilogue_and_any_leading_axes(target, dtype, format, activation, lead, blocks):
    k = blocks * BLOCKS[format]
    weight = fulmen.quantize(target.randn(52, k) / k**0.5, format)
    x = target.randn(*lead, 2 * k, dtype=dtype)[..., :k]
    x = x[:, :-1] if len(lead) == 2 else x
    bias = target.randn(52, dtype=dtype)
    exact = x.double() @ weight.dequantize(torch.float64).T + bias
    if activation == "swiglu":
        exact = torch.nn.functional.silu(exact[..., :26]) * exact[..., 26:]
    elif activation:
        exact = torch.nn.functional.gelu(exact)
    residual = target.randn(*exact.shape, dtype=dtype)
    options = {"activation": activation, "residual": residual, "backend": target.backend}
    out = fulmen.linear(x, weight, bias, **options)
    assert relative_error(out, exact + residual) < (1e-5 if dtype == torch.float32 else 0.005)


@formats
def test_a_row_s_bits_can_ignore_the_others(target, format):
    weight = fulmen.quantize(target.randn(40, 4160), format)
    x = target.randn(100, 4160, dtype=torch.float16)
    options = {"batch_invariant": True, "out_dtype": torch.float32, "backend": target.backend}
    whole = fulmen.linear(x, weight, **options)
    for rows in (slice(0, 1), slice(30, 45), slice(61, 100)):
        assert_equal("product", fulmen.linear(x[rows], weight, **options), whole[rows])


@pytest.mark.parametrize("format", ["nvfp4", "blocks"])
def test_x_has_a_gradient_and_the_call_compiles(cpu, format, fresh_compiler):
    weight = fulmen.quantize(torch.randn(24, 160), "fp8" if format == "blocks" else format)
    if format == "blocks":
        weight = weight._replace(scales=torch.rand(24, 2))
    x = torch.randn(5, 160, requires_grad=True)
    compiled = torch.compile(fulmen.linear, fullgraph=True, backend="aot_eager")
    out = compiled(x, weight)
    assert relative_error(out, x.double() @ weight.dequantize(torch.float64).T) < 1e-5
    out.sum().backward()
    assert relative_error(x.grad, weight.dequantize(torch.float64).sum(0).expand(5, -1)) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: w._replace(block_scales=None), TypeError, "uint8 and no block_scales"),
        (lambda w: w._replace(values=w.values.view(torch.int8)), TypeError, "expected uint8"),
        (lambda w: w._replace(block_scales=w.block_scales.float()), TypeError, "has dtype float32"),
        (
            lambda w: w._replace(block_scales=w.block_scales[:, :1]),
            ValueError,
            r"expected \[6, 2\]",
        ),
        (lambda w: w._replace(scales=w.scales[:5]), ValueError, r"expected \[6\]"),
        (lambda w: w._replace(values=w.values[:, :20]), ValueError, "K = 40; expected a multiple"),
        (lambda w: w._replace(values=w.values.T.contiguous().T), ValueError, "stride 6 along K"),
    ],
)
def test_tensors_that_make_no_weight_are_refused(change, error, message):
    weight = change(fulmen.quantize(torch.randn(6, 64), "mxfp4"))
    with pytest.raises(error, match=f"linear: .*{message}"):
        fulmen.linear(torch.randn(2, 64), weight)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="K = 48; expected a multiple of 32 for mxfp4"):
        fulmen.quantize(torch.randn(2, 48), "mxfp4")
    with pytest.raises(ValueError, match=r"weight has shape \[2, 48\]; expected the same K"):
        fulmen.linear(torch.randn(3, 24), fulmen.quantize(torch.randn(2, 48), "nvfp4"))


@pytest.mark.parametrize("stored", [torch.bool, torch.uint8])
def test_other_bytes_are_not_taken_for_8_bit_factors(stored):
    x, other = torch.randn(4, 4), torch.ones(4, 4, dtype=stored)
    for a, b in ((other, other), (x, other)):
        with pytest.raises(TypeError, match=f"has dtype {str(stored).removeprefix('torch.')}"):
            fulmen.gemm(a, b)
