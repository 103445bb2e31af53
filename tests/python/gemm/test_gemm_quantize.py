"""Quantised weights, and `linear` with them."""

import math

import pytest
import torch
from accuracy import assert_all, assert_equal, assert_within
from cases import each
from products import FLOATS, FP8, INT8, LAYOUTS, assert_accurate

import fulmen

FORMATS = {"fp8": (FP8, 448), "int8": (INT8, 127)}
formats = pytest.mark.parametrize("format", FORMATS)


def uneven_rows(target, rows, columns, dtype):
    sizes = torch.logspace(-3, 2, rows, device=target.device)[:, None]
    return (torch.randn(rows, columns, device=target.device) * sizes).to(dtype)


@formats
@each("source", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (37, 131), (300, 4096), (66000, 3)], ids=str)
def test_each_value_is_rounded_to_the_nearest(target, format, source, shape):
    stored, limit = FORMATS[format]
    weight = uneven_rows(target, *shape, source)
    quantized = fulmen.quantize(weight, format)
    assert (quantized.format, quantized.shape, quantized.values.dtype) == (format, shape, stored)
    largest = weight.double().abs().amax(1)
    torch.testing.assert_close(quantized.scales, (largest / limit).float(), rtol=1e-6, atol=0)

    exact = weight.double() / quantized.scales.double()[:, None]
    step = 1 if format == "int8" else exact.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    # The quotient is rounded to float32 first.
    allowed = step / 2 + exact.abs() * 2**-21
    assert_within("product's values", quantized.values.float(), exact, allowed)


@formats
def test_values_that_fit_come_back_exactly(target, format):
    stored, limit = FORMATS[format]
    codes = torch.arange(256, device=target.device).to(torch.uint8).view(stored).float()
    weight = torch.stack([codes, -codes]).nan_to_num().clamp(-limit, limit) / 4
    assert_equal("product's weight", fulmen.quantize(weight, format).dequantize(), weight)


@formats
def test_rows_of_zeros(target, format):
    weight = target.randn(5, 256)
    weight[1::2] = 0
    quantized = fulmen.quantize(weight, format)
    assert_all("scales", quantized.scales[1::2], 1)
    assert_all("weight", quantized.dequantize()[1::2], 0)
    assert_all("product", fulmen.linear(target.randn(3, 256), quantized)[:, 1::2], 0)


@formats
def test_empty_weights(target, format):
    assert fulmen.quantize(target.randn(0, 8), format).dequantize().shape == (0, 8)
    assert fulmen.quantize(target.randn(3, 0), format).scales.tolist() == [1, 1, 1]


@formats
def test_extreme_rows(cpu, format):
    weight = torch.tensor([[1e-38, 0], [3e38, -1e38], [math.nan, 1], [math.inf, 1]])
    back = fulmen.quantize(weight, format).dequantize()
    torch.testing.assert_close(back[:2], weight[:2], rtol=0.07, atol=1.2e-38)
    assert back[2:, 0].isnan().all()


@formats
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(target, format, layout):
    weight = target.randn(37, 131)
    placed = fulmen.quantize(LAYOUTS[layout](weight), format)
    assert placed.values.is_contiguous()
    assert_equal("weight", placed.dequantize(), fulmen.quantize(weight, format).dequantize())


@formats
@pytest.mark.parametrize("m", [1, 20, 150])
def test_linear(target, dtype, format, m):
    x, bias, residual = (target.randn(*s, dtype=dtype) for s in [(m, 1040), (272,), (m, 136)])
    weight = fulmen.quantize(target.randn(272, 1040, dtype=dtype) / 32, format)
    b, scale = weight.values.T, weight.scales
    out = fulmen.linear(x, weight, backend=target.backend)
    assert out.dtype == dtype
    assert_accurate(out, x, b, b_scale=scale)
    out = fulmen.linear(x, weight, bias, activation="swiglu", residual=residual)
    assert_accurate(out, x, b, b_scale=scale, bias=bias, activation="swiglu", c=residual, beta=1)


@formats
@pytest.mark.parametrize("m", [1, 256])
def test_linear_reads_every_code(target, format, m):
    stored, _ = FORMATS[format]
    codes = torch.arange(256, device=target.device).to(torch.uint8).view(stored).float()
    values = torch.stack([codes.nan_to_num().roll(shift) for shift in range(256)]).to(stored)
    weight = fulmen.QuantizedWeight(values, target.full((256,), 0.5, torch.float32))
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.eye(m, 256, dtype=dtype, device=target.device)
        assert_equal("product", fulmen.linear(x, weight), weight.dequantize(dtype).T[:m])


def test_a_weight_moves_between_devices_and_has_no_gradient(target):
    weight = fulmen.quantize(torch.nn.Parameter(target.randn(8, 16)), "fp8")
    assert not weight.scales.requires_grad
    assert not weight.values.requires_grad
    assert_equal("weight", weight.to("cpu").dequantize(), weight.dequantize().cpu())
