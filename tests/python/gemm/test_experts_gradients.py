"""Training `grouped_gemm`, `mixture_of_experts` and `routed_experts`."""

import math

import pytest
import torch
from accuracy import assert_equal
from cases import each
from expert_layers import GPT_OSS, GROUPS, ends_of, grouped, integers, layer, numbers_of
from operators import opcheck
from products import check_gradients, gradients
from torch.nn.functional import gelu, silu

import fulmen

ACTIVATIONS = {
    "gelu": gelu,
    "swiglu": lambda x: silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "geglu": lambda x: gelu(x.chunk(2, 1)[0], approximate="tanh") * x.chunk(2, 1)[1],
}


@each("counts", GROUPS)
@each("layout", {"along K": lambda b: b, "along N": torch.Tensor.contiguous})
@each("sizes", {"small": (3, 5), "tiles": (136, 72)})
def test_grouped_gradients_are_exact_and_ignore_spare_rows(target, dtype, counts, layout, sizes):
    (n, k), rows = sizes, sum(counts) + 3
    a, dout = integers(target, dtype, rows, k), integers(target, dtype, rows, n)
    b = layout(integers(target, dtype, len(counts), n, k).mT)
    inputs = {"a": a, "b": b, "bias": integers(target, dtype, len(counts), n)}
    doubles = {name: x.double() for name, x in inputs.items()}
    expected = gradients(lambda **x: grouped(sizes=counts, **x), doubles, dout)
    a[-3:], dout[-3:] = math.nan, math.nan
    options = {"group_ends": ends_of(target, counts), "backend": target.backend}
    actual = gradients(lambda **x: fulmen.grouped_gemm(**x, **options), inputs, dout)
    for name, got, exact in zip(inputs, actual, expected, strict=True):
        assert_equal(f"product's d{name}", got, exact.to(dtype))
    assert actual[1].stride() == b.stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("format", [None, "int8", "nvfp4"])
def test_grouped_gradients_through_an_activation(target, dtype, activation, format):
    counts, weight = [9, 0, 70], target.randn(3, 48, 64, dtype=dtype) / 8
    inputs = {"a": target.randn(81, 64, dtype=dtype), "bias": target.randn(3, 48, dtype=dtype)}
    fixed = {"b": fulmen.quantize(weight, format)} if format else {}
    inputs |= {} if format else {"b": weight.mT}

    def formula(dtype, a, bias, b=None):
        b = fixed["b"].dequantize(dtype).mT if format else b
        return ACTIVATIONS[activation](grouped(a, b, counts, bias))

    options = {"activation": activation, "backend": target.backend, **fixed}
    ends = ends_of(target, counts)
    check_gradients(
        lambda **x: fulmen.grouped_gemm(**x, group_ends=ends, **options), formula, inputs, dtype
    )


def layer_inputs(target, dtype, tokens, experts, width=40, biases=True):
    shapes = {
        "x": (tokens, 64),
        "router_logits": (tokens, experts),
        "up": (experts, 2 * width, 64),
        "down": (experts, 64, width),
    }
    shapes |= {"up_bias": (experts, 2 * width), "down_bias": (experts, 64)} if biases else {}
    inputs = {name: target.randn(*shape, dtype=dtype) for name, shape in shapes.items()}
    return inputs | {"up": inputs["up"] / 8, "down": inputs["down"] / 6}


def formula_of(fixed, options):
    def formula(dtype, router_logits, **inputs):
        weights = {name: numbers_of(weight, dtype) for name, weight in fixed.items()}
        return layer(logits=router_logits, **inputs, **weights, **options)

    return formula


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width"), [(3, 16, 2, 40), (150, 5, 3, 264), (17, 3, 3, 5)]
)
def test_the_layers_gradients(target, dtype, tokens, experts, top_k, width, renormalize):
    inputs = layer_inputs(target, dtype, tokens, experts, width, biases=renormalize)
    options = {"top_k": top_k, "renormalize": renormalize}
    check_gradients(
        lambda **x: fulmen.mixture_of_experts(**x, **options, backend=target.backend),
        formula_of({}, options),
        inputs,
        dtype,
    )


@pytest.mark.parametrize("format", [None, "fp8", "mxfp4"])
def test_gpt_oss_s_gradients(target, format):
    inputs, options = layer_inputs(target, torch.float32, 50, 4, 32), {"top_k": 2, **GPT_OSS}
    fixed = {x: fulmen.quantize(inputs.pop(x), format) for x in ("up", "down") if format}
    check_gradients(
        lambda **x: fulmen.mixture_of_experts(**x, **fixed, **options, backend=target.backend),
        formula_of(fixed, options),
        inputs,
        torch.float32,
    )


def test_training_chooses_the_experts_that_inference_does(target):
    inputs = layer_inputs(target, torch.float32, 90, 7)
    inputs["router_logits"].round_()[:, 0] = -math.inf  # Ties, with zeros of both signs.
    options = {"top_k": 3, "backend": target.backend}
    expected = fulmen.mixture_of_experts(**inputs, **options)
    inputs["x"].requires_grad_()
    torch.testing.assert_close(fulmen.mixture_of_experts(**inputs, **options), expected)


def test_skipped_and_repeated_routes(target, dtype):
    inputs = layer_inputs(target, dtype, 60, 4)
    del inputs["router_logits"]
    ids = torch.randint(-1, 5, (60, 3), device=target.device)
    ids[0], ids[1, 0] = 4, 2**16 + 1
    routed = (ids >= 0) & (ids < 4)
    inputs["expert_weights"] = target.randn(60, 3, dtype=dtype).masked_fill(~routed, math.nan)

    def formula(dtype, x, expert_weights, up, down, up_bias, down_bias):
        each = ids.clamp(0, 3)
        sums = torch.einsum("tc,tjic->tji", x, up[each]) + up_bias[each]
        hidden = silu(sums[..., :40]) * sums[..., 40:]
        results = torch.einsum("tji,tjci->tjc", hidden, down[each]) + down_bias[each]
        return (results * expert_weights.where(routed, 0)[..., None]).sum(1)

    def function(**x):
        return fulmen.routed_experts(**x, expert_ids=ids, backend=target.backend)

    check_gradients(function, formula, inputs, dtype)
    assert not function(**inputs)[0].any()
    exact = formula(None, **{name: x.double() for name, x in inputs.items()})
    error, usual = ((x - exact).abs().max() for x in (function(**inputs), formula(None, **inputs)))
    assert error <= 2 * usual


def step(target, inputs, dout):
    options = {"top_k": 2, "backend": target.backend}
    return gradients(lambda **x: fulmen.mixture_of_experts(**x, **options), inputs, dout)


def test_gradients_have_the_same_bits_on_every_run(target):
    inputs, before = layer_inputs(target, torch.float16, 1500, 6), torch.get_num_threads()
    runs = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(step(target, inputs, inputs["x"]))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *runs))


def test_no_tokens_give_zero_gradients(target):
    inputs = layer_inputs(target, torch.float16, 0, 3)
    assert not any(x.any() for x in step(target, inputs, inputs["x"]))


def test_only_the_sums_before_swiglu_are_saved(cpu):
    inputs = layer_inputs(cpu, torch.bfloat16, 100, 4, biases=False)
    saved = {}

    def note(tensor):
        if not any(tensor is x for x in inputs.values()):
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    inputs["up"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        fulmen.mixture_of_experts(**inputs, top_k=2)
    assert 0 <= sum(saved.values()) - 200 * 80 * 2 <= 200 * 24


@pytest.mark.gpu
def test_a_graph_holds_a_training_step_so_it_never_waits(target):
    inputs = layer_inputs(target, torch.float16, 300, 8)
    step(target, inputs, inputs["x"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(target, inputs, inputs["x"])
    inputs["router_logits"].normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step(target, inputs, inputs["x"])))


def test_training_compiles_under_autocast_and_passes_opcheck(cpu, fresh_compiler):
    inputs, ends = layer_inputs(cpu, torch.float32, 9, 3), cpu.ints([2, 2, 8])

    def both(up, **rest):
        with torch.autocast("cpu"):
            mixed = fulmen.mixture_of_experts(up=up, **rest, top_k=2)
            return fulmen.grouped_gemm(mixed, up.mT, ends)

    compiled, dout = torch.compile(both, fullgraph=True, backend="aot_eager"), cpu.randn(9, 80)
    assert all(map(torch.equal, gradients(compiled, inputs, dout), gradients(both, inputs, dout)))
    opcheck(fulmen.mixture_of_experts, inputs.pop("x").requires_grad_(), **inputs, top_k=2)


def test_a_second_derivative_is_refused(cpu):
    inputs = layer_inputs(cpu, torch.float32, 5, 3)
    x = inputs.pop("x").requires_grad_()
    loss = fulmen.mixture_of_experts(x, **inputs, top_k=2).sum() + x.pow(3).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="routed_experts has no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": torch.ones(5, 2)}, TypeError, "expert_ids has dtype float32"),
        ({"expert_weights": torch.ones(5, 3)}, ValueError, r"\[5, 2\] and \[5, 3\]; expected"),
        ({"expert_weights": None}, TypeError, "expert_weights has type NoneType"),
        ({"down": torch.ones(3, 6, 4)}, ValueError, r"down has shape .* expected \[3, 4, 6\]"),
        ({"up_bias": torch.ones(3)}, ValueError, "up_bias has shape"),
        ({"swiglu_limit": 0}, ValueError, "swiglu_limit is 0; expected a positive"),
    ],
)
def test_bad_routes_are_refused(change, error, message):
    shapes = {"x": (5, 4), "expert_weights": (5, 2), "up": (3, 12, 4), "down": (3, 4, 6)}
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(error, match=f"^routed_experts: .*{message}"):
        fulmen.routed_experts(**arguments | {"expert_ids": torch.ones(5, 2).long()} | change)


@pytest.mark.parametrize(
    ("top_k", "experts", "message"), [(4, 3, "top_k is 4"), (2, 4, "router_logits has shape")]
)
def test_a_bad_router_is_refused_in_training(cpu, top_k, experts, message):
    inputs = layer_inputs(cpu, torch.float32, 5, 3)
    inputs["router_logits"] = torch.ones(5, experts, requires_grad=True)
    with pytest.raises(ValueError, match=f"^mixture_of_experts: {message}"):
        fulmen.mixture_of_experts(**inputs, top_k=top_k)
