"""Integer weights in groups: the rounding, and the products with them."""

import io
import math

import pytest
import torch
from accuracy import assert_equal
from cases import each
from products import FLOATS, relative_error

import fulmen
from fulmen import QuantizedWeight

formats = pytest.mark.parametrize("format", ["int4", "int8"])


def words_of(scales, zeros):
    return scales.view(torch.int32) | zeros.int() & 255


def random_codes(target, format, group, *shape):
    """Every value and zero point, under scales with which 16 bits hold each weight."""
    *rows, k = shape
    groups = (*rows, k // (group or k))
    scales = torch.randint(-2, 1, groups).exp2() * (2 * torch.randint(2, groups) - 1)
    if format == "int4":
        values, zeros = torch.randint(256, (*rows, k // 2)).byte(), torch.randint(16, groups)
    else:
        values, zeros = torch.randint(-128, 128, shape).char(), torch.randint(-128, 128, groups)
    weight = QuantizedWeight(values, torch.randint(1, 3, rows).float(), words_of(scales, zeros))
    return weight.to(target.device)


def test_what_the_tensors_stand_for():
    words = words_of(torch.tensor([[0.5]]), torch.tensor([[3]]))
    nibbles = torch.tensor([[0x21, 0xF9] + [0] * 14], dtype=torch.uint8)
    weight = QuantizedWeight(nibbles, torch.tensor([4.0]), words)
    assert (weight.format, weight.shape, weight.group_size) == ("int4", (1, 32), 32)
    assert weight.dequantize()[0, :5].tolist() == [-4, -2, 12, 24, -6]
    words = words_of(torch.tensor([[2.0]]), torch.tensor([[-100]]))
    weight = QuantizedWeight(torch.tensor([[-128, 127] * 32]).char(), torch.ones(1), words)
    assert (weight.format, weight.shape, weight.group_size) == ("int8", (1, 64), 64)
    assert weight.dequantize()[0, :2].tolist() == [-56, 454]


@formats
@each("source", FLOATS)
@pytest.mark.parametrize("group", [32, 128, -1])
def test_each_group_s_steps_span_its_range(target, format, source, group):
    sizes = torch.logspace(-2, 2, 37)[:, None] * torch.logspace(-1, 0, 4224)
    weight = ((torch.randn(37, 4224) + torch.linspace(-5, 5, 37)[:, None]) * sizes).to(source)
    quantized = fulmen.quantize(weight.to(target.device), format, group_size=group).to("cpu")
    size = 4224 if group == -1 else group
    assert (quantized.format, quantized.shape, quantized.group_size) == (format, (37, 4224), size)

    groups = weight.double().unflatten(1, (-1, size))
    span = groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    steps = (quantized.block_scales & ~255).view(torch.float32)
    ratios = steps * (15 if format == "int4" else 255) / span
    assert 1 - 1e-6 <= ratios.min() <= ratios.max() <= 1 + 2**-7
    errors = (quantized.dequantize().unflatten(1, (-1, size)) - groups).abs().amax(-1)
    assert (errors / steps).max() <= 0.5 + 1e-4


@formats
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(target, format):
    weight = target.randn(4, 64, dtype=torch.float32)
    weight[0], weight[1, 3], weight[2, 40], weight[3, ::2] = 0, math.nan, -math.inf, 0
    back = fulmen.quantize(weight, format, 32).dequantize()
    assert not back[weight == 0].any()
    assert back.isfinite().view(8, 32).all(1).tolist() == [1, 1, 0, 1, 1, 0, 1, 1]


@formats
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 32, 32),
        (3, 70, 96, None),
        (2, 9, 192, 64),
        (8, 70, 8352, 32),
        (16, 300, 2880, 64),
        (17, 64, 4096, 128),
        (35, 33, 2080, None),
        (60, 131, 1280, 256),
        (150, 131, 1056, 32),
        (1100, 72, 416, 32),
        (230, 8200, 288, 32),
        (3400, 40, 96, 32),
    ],
    ids=str,
)
def test_products_of_small_integers_are_exact(target, dtype, format, sizes, fences):
    m, n, k, group = sizes
    weight = random_codes(target, format, group, n, k)
    x = torch.randint(-2, 3, (m, k), device=target.device).to(dtype)
    out = fulmen.linear(x, weight, out_dtype=torch.float32, backend=target.backend)
    assert_equal("product", out, (x.double() @ weight.dequantize(torch.float64).T).float())
    fences()


@formats
@pytest.mark.parametrize("counts", [[1, 0, 3], [9, 0, 20, 11], [150, 0, 70]], ids=str)
def test_grouped_products_are_exact(target, dtype, format, counts):
    weight = random_codes(target, format, 64, len(counts), 136, 320)
    a = torch.randint(-2, 3, (sum(counts) + 2, 320), device=target.device).to(dtype)
    ends = target.ints(counts).cumsum(0).int()
    out = fulmen.grouped_gemm(a, weight, ends, out_dtype=torch.float32, backend=target.backend)
    parts = map(torch.mm, a[:-2].double().split(counts), weight.dequantize(torch.float64).mT)
    assert_equal("product", out, torch.cat([*parts, out.new_zeros(2, 136)]).float())


@formats
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("lead", [(), (2, 40), (2, 3, 2), (2, 600)], ids=str)
def test_the_epilogue_and_any_leading_axes_and_strides(target, dtype, format, activation, lead):
    weight = fulmen.quantize(target.randn(52, 384) / 20, format, 128)
    if len(lead) == 3:
        weight = weight._replace(block_scales=weight.block_scales.T.contiguous().T)
    x = target.randn(*lead, 768, dtype=dtype)[..., :384]
    x = x[:, :-1] if len(lead) == 2 else x
    bias = target.randn(52, dtype=dtype)
    exact = x.double() @ weight.dequantize(torch.float64).T + bias
    if activation:
        exact = torch.nn.functional.silu(exact[..., :26]) * exact[..., 26:]
    residual = target.randn(*exact.shape, dtype=dtype)
    options = {"activation": activation, "residual": residual, "backend": target.backend}
    out = fulmen.linear(x, weight, bias, **options)
    assert relative_error(out, exact + residual) < (1e-5 if dtype == torch.float32 else 0.005)


@formats
def test_a_row_s_bits_can_ignore_the_others(target, format):
    weight = fulmen.quantize(target.randn(40, 4160), format, 64)
    x = target.randn(1200, 4160, dtype=torch.float16)
    options = {"batch_invariant": True, "out_dtype": torch.float32, "backend": target.backend}
    whole = fulmen.linear(x, weight, **options)
    for rows in (slice(0, 1), slice(30, 44), slice(61, 100)):
        assert_equal("product", fulmen.linear(x[rows], weight, **options), whole[rows])


@formats
def test_it_compiles_with_a_gradient_for_x_and_can_be_saved(cpu, format, fresh_compiler):
    def product(x, weight):
        return fulmen.linear(x, fulmen.quantize(weight, format, 32))

    x, plain = torch.randn(5, 160, requires_grad=True), torch.randn(24, 160)
    torch.save(fulmen.quantize(plain, format, 32), file := io.BytesIO())
    exact = torch.load(io.BytesIO(file.getvalue())).dequantize(torch.float64)
    out = torch.compile(product, fullgraph=True, backend="aot_eager")(x, plain)
    assert relative_error(out, x.double() @ exact.T) < 1e-5
    out.sum().backward()
    assert relative_error(x.grad, exact.sum(0).expand(5, -1)) < 1e-5


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (2, 0, 128)], ids=str)
def test_empty_weights(shape):
    weight = fulmen.quantize(torch.ones(shape), "int4")
    assert weight.dequantize().shape == weight.shape == shape
    if len(shape) == 2:
        assert torch.equal(fulmen.linear(torch.ones(2, shape[1]), weight), torch.zeros(2, shape[0]))


@pytest.mark.parametrize(
    ("k", "arguments", "error", "message"),
    [
        (192, ["int4"], ValueError, r"K = 192; expected a multiple of 128 \(the group_size\)"),
        (192, ["int4", 96], ValueError, "group_size is 96; expected a power of two from 32 on"),
        (64, ["int8", 16], ValueError, "group_size is 16"),
        (64, ["int4", 0], ValueError, "group_size is 0"),
        (48, ["int4", -1], ValueError, "K = 48; expected a multiple of 32 for int4"),
        (64, ["fp8", 32], ValueError, 'group_size came with "fp8"'),
        (64, ["mxfp4", 32], ValueError, 'group_size came with "mxfp4"'),
        (64, ["int4", 32.0], TypeError, "group_size"),
    ],
)
def test_groups_that_do_not_fit_are_refused(k, arguments, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        fulmen.quantize(torch.randn(2, k), *arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: w._replace(values=w.values.float()), TypeError, "expected uint8"),
        (lambda w: w._replace(block_scales=w.block_scales[:, :2]), ValueError, "a power of two"),
        (lambda w: w._replace(block_scales=w.block_scales[:, :0]), ValueError, "a power of two"),
        (lambda w: w._replace(block_scales=w.block_scales[:5]), ValueError, r"expected \[6, 3\]"),
        (lambda w: w._replace(values=w.values[:, :20]), ValueError, "K = 40; expected a multiple"),
    ],
)
def test_tensors_that_make_no_weight_are_refused(change, error, message):
    weight = change(fulmen.quantize(torch.randn(6, 192), "int4", 64))
    with pytest.raises(error, match=f"linear: .*{message}"):
        fulmen.linear(torch.randn(2, 192), weight)
