"""The matrix products under autograd, autocast, torch.compile and CUDA graphs."""

import pytest
import torch
from accuracy import (
    assert_equal,
    assert_rounded,
    assert_within,
    largest_finite,
    rounding_step,
)
from cases import each
from operators import forbid_dispatch, opcheck
from products import ACTIVATIONS, FLOATS, SCALES, Product, check_gradients, reference

import fulmen

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def check_gemm_gradients(target, product):
    __tracebackhide__ = True
    a, b, options = product.build(target)
    arguments = {"a": a, "b": b, **options}
    names = [x for x in ("a", "b", "bias", "c") if x in arguments and arguments[x].itemsize > 1]
    inputs = {name: arguments.pop(name) for name in names}
    check_gradients(
        lambda **x: fulmen.gemm(**x, **arguments, backend=target.backend),
        lambda dtype, **x: reference(dtype=dtype, **x, **arguments),
        inputs,
        a.dtype,
    )


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_gradients(target, kind, activation):
    dtype = FLOATS[kind]
    product = Product(150, 80, 72, kind, alpha=-0.7, beta=0.3, bias=dtype, c=dtype)
    check_gemm_gradients(target, product.but(activation=activation))


VARIANTS = {
    "transposed": {"a_layout": "across_k", "b_layout": "across_k"},
    "odd_sizes": {"m": 7, "n": 37, "k": 51, "a_layout": "dense", "b_layout": "dense"},
    "wide_result": {"out_dtype": torch.float32, "bias": torch.float32},
    "batch": {"a_batch": (3,), "b_batch": (3,)},
    "shared_a": {"b_batch": (3,)},
    "shared_b": {"a_batch": (3,), "b_layout": "across_k"},
    "a_of_one": {"a_batch": (1,), "b_batch": (3,)},
    "b_of_one": {"a_batch": (3,), "b_batch": (1,)},
    "two_axes": {"a_batch": (2, 1), "b_batch": (3,)},
    **{
        f"scaled_by_{scale}": {"kind": "bf16_int8", "n": 144, "k": 136, "b_scale": scale}
        for scale in SCALES
    },
}


@each("changes", VARIANTS)
def test_gradients_of_variants(target, changes):
    product = Product(24, 40, 32, bias=torch.bfloat16, c=torch.bfloat16, beta=1.0)
    check_gemm_gradients(target, product.but(**changes))


@pytest.mark.parametrize("format", [None, "fp8", "int8"])
@pytest.mark.parametrize("rows", [(), (2, 9), (2, 3, 4)], ids=str)
def test_gradients_of_linear(target, dtype, format, rows):
    shapes = {"x": (*rows, 64), "weight": (96, 64), "bias": (96,), "residual": (48,)}
    inputs = {name: target.randn(*shape, dtype=dtype) / 3 for name, shape in shapes.items()}
    fixed = {"weight": fulmen.quantize(inputs.pop("weight"), format)} if format else {}

    def formula(dtype, x, bias, residual, weight=None):
        weight = fixed["weight"].dequantize() if format else weight
        options = {"bias": bias, "activation": "swiglu", "c": residual, "beta": 1}
        return reference(x, weight.T, dtype, **options)

    check_gradients(
        lambda **x: fulmen.linear(**x, **fixed, activation="swiglu"), formula, inputs, dtype
    )


def test_one_gradient_at_a_time_of_a_sum(target):
    a, b, options = Product(24, 40, 32, bias=torch.float32).build(target, whole=True)
    inputs = {"a": a, "b": b, "bias": options["bias"]}
    for name, tensor in inputs.items():
        leaf = tensor.detach().requires_grad_()
        (actual,) = torch.autograd.grad(fulmen.gemm(**inputs | {name: leaf}).sum(), leaf)
        (expected,) = torch.autograd.grad(reference(**inputs | {name: leaf}).sum(), leaf)
        assert_equal(f"product's d{name}", actual, expected)


def test_a_weights_gradient_has_its_layout(cpu):
    for weight in (cpu.randn(8, 16), cpu.randn(16, 8).T):
        out = fulmen.linear(cpu.randn(4, 16), weight.requires_grad_())
        assert torch.autograd.grad(out.sum(), weight)[0].stride() == weight.stride()


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_second_derivatives(cpu, activation):
    a, b, _ = Product(5, 8, 7, "fp32").build(cpu)

    def curvature(multiply):
        def slope(a):
            return torch.func.grad(lambda b: multiply(a, b, activation=activation).square().sum())(
                b
            )

        return torch.func.grad(lambda a: slope(a).square().sum())(a)

    expected = curvature(reference)
    allowed = rounding_step(torch.float32, largest_finite(expected))
    assert_within("product's curvature", curvature(fulmen.gemm), expected, allowed)


def test_gradients_that_do_not_exist_are_refused(cpu):
    a, b, options = Product(5, 8, 16, "fp8").scaled().build(cpu)
    with pytest.raises(NotImplementedError, match="but a requires one"):
        fulmen.gemm(a.detach().requires_grad_(), b, **options)
    options["b_scale"].requires_grad_()
    with pytest.raises(NotImplementedError, match="but b_scale requires one"):
        fulmen.gemm(a, b, **options)
    x = cpu.randn(4, 4)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(fulmen.linear, (x, x), (x, x))


def test_a_plain_call_skips_the_dispatcher(target, monkeypatch):
    forbid_dispatch(monkeypatch)
    x, weight, bias = target.randn(4, 16), target.randn(8, 16), target.randn(8)
    with torch.no_grad():
        out = fulmen.linear(x, torch.nn.Parameter(weight), torch.nn.Parameter(bias))
    assert_equal("product", out, fulmen.gemm(x, weight.T, bias=bias))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_the_float_factors_only(target, low):
    x, weight, bias = (target.randn(*s, dtype=torch.float32) for s in [(9, 32), (16, 32), (16,)])
    quantized = fulmen.quantize(weight, "fp8")
    expected = fulmen.linear(x.to(low), weight.to(low), bias)
    with torch.autocast(target.device, low):
        out = fulmen.linear(x, weight.requires_grad_(), bias)
        assert_equal("product", fulmen.gemm(x, weight.T, bias=bias), expected)
        from_fp8 = fulmen.linear(x, quantized)
        out.sum().backward()
    assert_equal("product", out, expected)
    assert_equal("product", from_fp8, fulmen.linear(x.to(low), quantized))
    assert weight.grad.dtype == torch.float32


def test_opcheck(cpu):
    a, b, bias, c = (cpu.randn(*s).requires_grad_() for s in [(2, 5, 16), (16, 8), (8,), (5, 4)])
    weight = fulmen.quantize(b.T, "int8")
    opcheck(fulmen.gemm, a, b, bias=bias, c=c, alpha=0.5, beta=2.0, activation="swiglu")
    opcheck(fulmen.gemm, weight.values, weight.values.T)
    opcheck(
        fulmen.linear, a, weight, bias, residual=c, activation="swiglu", out_dtype=torch.float32
    )
    opcheck(fulmen.quantize, b.detach(), "int8")


def feed_forward(x, up, down, bias):
    hidden = fulmen.linear(x, up, bias, activation="swiglu")
    return fulmen.gemm(hidden, down, c=x, alpha=0.5, beta=1)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)]
)
def test_compiles_once_for_all_sizes_with_gradients(cpu, backend):
    compiled = torch.compile(feed_forward, fullgraph=True, dynamic=True, backend=backend)
    weights = [cpu.randn(*shape).requires_grad_() for shape in [(48, 16), (24, 16), (48,)]]
    for step, rows in enumerate([(2, 5), (3, 70), (7, 9)]):
        inputs = (cpu.randn(*rows, 16).requires_grad_(), *weights)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outs = compiled(*inputs), feed_forward(*inputs)
        assert_equal("product", *outs)
        for pair in zip(*(torch.autograd.grad(out.sum(), inputs) for out in outs), strict=True):
            assert_rounded("product's gradient", *pair)


def test_compiles_quantised_weights_and_other_ranks(target):
    def layers(x, weight, ready):
        hidden = fulmen.linear(x, fulmen.quantize(weight, "fp8"), residual=x)
        scaled = fulmen.gemm(hidden, ready.values.T, b_scale=0.25)
        return scaled + fulmen.linear(hidden[0, 0, 0], ready)

    weight = target.randn(32, 32)
    inputs = target.randn(2, 3, 4, 32), weight, fulmen.quantize(weight, "int8")
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    assert_equal("product", compiled(*inputs), layers(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("a_layout", ["along_k", "shifted"])
def test_graph_replay(target, m, a_layout):
    a, b, _ = Product(m, 1024, 4096, a_layout=a_layout).build(target)

    def step():
        return fulmen.gemm(a, b), fulmen.linear(a, fulmen.quantize(b.T, "fp8"))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()
    for _ in range(2):
        a.copy_(target.randn_like(a))
        graph.replay()
        for out, expected in zip(outs, step(), strict=True):
            assert_equal("product", out, expected)


@pytest.mark.gpu
def test_runs_on_the_current_stream(target):
    a, b, _ = Product(8, 512, 4096).build(target)
    expected, late = fulmen.gemm(a, b), torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = fulmen.gemm(late.copy_(a), b)
    torch.cuda.synchronize()
    assert_equal("product", out, expected)
