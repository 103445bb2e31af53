"""`grouped_gemm` and `mixture_of_experts`."""

import math

import pytest
import torch
from accuracy import assert_equal, rounding_step
from expert_layers import GPT_OSS, GROUPS, ends_of, grouped, integers, layer, numbers_of

import fulmen

FORMATS = ["plain", "fp8", "fp8 blocks", "int8", "mxfp4", "nvfp4", "int4"]


def in_format(weight, format):
    if format == "plain":
        return weight
    quantized = fulmen.quantize(weight, format.split()[0], 32 if format == "int4" else None)
    if format == "fp8 blocks":
        factors = 0.5 + torch.rand(*weight.shape[:2], math.ceil(weight.shape[2] / 128))
        return quantized._replace(scales=quantized.scales[..., None] * factors.to(weight.device))
    return quantized


def assert_accurate(out, compute):
    """The accuracy rule, where `compute(dtype)` is plain PyTorch."""
    exact = compute(torch.float64)
    theirs = (compute(out.dtype).double() - exact).abs().max()
    allowed = 2 * theirs + rounding_step(out.dtype, exact.abs().max().item())
    assert (out.double() - exact).abs().max() <= allowed


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("layout", ["along K", "along N"])
@pytest.mark.parametrize("sizes", [(3, 5), (70, 328), (33, 0)], ids=str)
def test_groups_of_any_size_are_exact_and_spare_rows_are_zeros(
    target, dtype, groups, layout, sizes, fences
):
    (n, k), counts = sizes, GROUPS[groups]
    a = integers(target, dtype, sum(counts) + 3, k)
    a[-3:] = math.nan
    b, bias = integers(target, dtype, len(counts), n, k).mT, integers(target, dtype, len(counts), n)
    b = b.contiguous() if layout == "along N" else b
    options = {"bias": bias, "out_dtype": torch.float32, "backend": target.backend}
    out = fulmen.grouped_gemm(a, b, ends_of(target, counts), **options)
    assert_equal("product", out, grouped(a.double(), b.double(), counts, bias).float())
    fences()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["along K", "along N"])
@pytest.mark.parametrize("n", [120, 1288, 2056])
@pytest.mark.parametrize(
    "counts",
    [[2500, 0, 64, 65, 128, 16, *range(0, 300, 7)], [2500, 0, 64, 65, 1030, 700, 1500]],
    ids=["small groups", "large groups"],
)
def test_more_tiles_than_the_gpu_has_room_for_are_exact(target, layout, n, counts, fences):
    a = integers(target, torch.float16, sum(counts) + 300, 200)
    b = integers(target, torch.float16, len(counts), n, 200).mT
    b = b.contiguous() if layout == "along N" else b
    bias = integers(target, torch.float16, len(counts), n)
    out = fulmen.grouped_gemm(a, b, ends_of(target, counts), bias=bias, backend=target.backend)
    assert_equal("product", out, grouped(a.double(), b.double(), counts, bias).half())
    fences()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("counts", "k"),
    [(GROUPS["uneven"], 288), (GROUPS["uneven"], 320), ([300, 0, 70], 576)],
    ids=str,
)
def test_groups_with_quantised_weights_and_swiglu(target, dtype, format, counts, k):
    a = target.randn(sum(counts) + 2, k, dtype=dtype)
    weight = in_format(target.randn(len(counts), 168, k, dtype=dtype) / 17, format)
    b = weight.mT if format == "plain" else weight

    def compute(in_dtype):
        gate, up = grouped(a.to(in_dtype), numbers_of(weight, in_dtype).mT, counts).chunk(2, 1)
        return torch.nn.functional.silu(gate) * up

    options = {"activation": "swiglu", "backend": target.backend}
    assert_accurate(fulmen.grouped_gemm(a, b, ends_of(target, counts), **options), compute)


def random_layer(target, dtype, tokens, experts, format="plain"):
    up = in_format(target.randn(experts, 320, 192, dtype=dtype) / 14, format)
    down = in_format(target.randn(experts, 192, 160, dtype=dtype) / 12, format)
    return (
        target.randn(tokens, 192, dtype=dtype),
        target.randn(tokens, experts, dtype=dtype),
        up,
        down,
    )


def check_layer(target, x, logits, up, down, **options):
    out = fulmen.mixture_of_experts(x, logits, up, down, backend=target.backend, **options)
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    assert_accurate(
        out, lambda d: layer(x.to(d), logits, numbers_of(up, d), numbers_of(down, d), **options)
    )


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1, 128, 8), (16, 8, 2), (17, 3, 3), (700, 40, 4), (9, 33, 32), (40, 300, 6)],
)
def test_the_layer_matches_pytorch(target, dtype, tokens, experts, top_k, renormalize):
    check_layer(
        target, *random_layer(target, dtype, tokens, experts), top_k=top_k, renormalize=renormalize
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [21, 150])
def test_gpt_oss_s_layer_in_every_format(target, dtype, format, tokens):
    biases = {
        "up_bias": target.randn(6, 320, dtype=dtype),
        "down_bias": target.randn(6, 192, dtype=dtype),
    }
    check_layer(
        target, *random_layer(target, dtype, tokens, 6, format), top_k=2, **biases, **GPT_OSS
    )


def test_ties_go_to_the_lower_experts_and_nan_stays_with_its_token(target):
    x, logits, up, down = random_layer(target, torch.float16, 90, 7)
    logits.zero_()[:, 0], logits[:, 1] = -math.inf, -0.0
    check_layer(target, x, logits, up, down, top_k=2)
    logits[4, 6], x[8, 0] = math.nan, math.nan
    out = fulmen.mixture_of_experts(x, logits, up, down, top_k=2, backend=target.backend)
    assert out.isnan().any(1).nonzero().flatten().tolist() == [4, 8]


@pytest.mark.parametrize("format", ["plain", "fp8", "mxfp4", "int4"])
def test_a_token_s_bits_can_ignore_the_others(target, format):
    x, logits, up, down = random_layer(target, torch.float16, 200, 4, format)
    options = {"top_k": 2, "batch_invariant": True, "backend": target.backend}
    whole = fulmen.mixture_of_experts(x, logits, up, down, **options)
    for rows in (slice(0, 0), slice(7, 8), slice(100, 130)):
        part = fulmen.mixture_of_experts(x[rows], logits[rows], up, down, **options)
        assert torch.equal(part, whole[rows])


@pytest.mark.gpu
def test_a_graph_follows_later_routes(target):
    x, logits, up, down = random_layer(target, torch.float16, 40, 8)

    def run():
        return fulmen.mixture_of_experts(x, logits, up, down, top_k=2, backend=target.backend)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    logits.normal_()
    graph.replay()
    assert torch.equal(out, run())


@pytest.mark.gpu
def test_bad_ends_on_the_gpu_reach_no_foreign_memory(target, fences):
    a, b = integers(target, torch.float16, 50, 32), integers(target, torch.float16, 4, 16, 32).mT
    out = fulmen.grouped_gemm(a, b, target.ints([-9, 30, 10, 2**31 - 1]), backend=target.backend)
    assert_equal("product", out, grouped(a, b, [0, 30, 0, 20]))
    fences()


def test_both_compile_and_pass_opcheck(cpu, fresh_compiler):
    x, logits, up, down = random_layer(cpu, torch.float32, 6, 3, "nvfp4")
    ends, b = cpu.ints([1, 1, 5]), torch.randn(3, 192, 8)

    def both(x):
        mixed = fulmen.mixture_of_experts(x, logits, up, down, top_k=2)
        return fulmen.grouped_gemm(mixed, b, ends), fulmen.grouped_gemm(mixed, up, ends)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x), both(x)))
    arguments = (x, b, None, ends, None, None, None, "swiglu", False, None)
    torch.library.opcheck(torch.ops.fulmen.grouped_gemm.default, arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_ends": [3, 2]}, ValueError, r"group_ends\[1\] is 2; expected 3 to 5"),
        ({"group_ends": [3, 6]}, ValueError, r"group_ends\[1\] is 6"),
        ({"group_ends": [5]}, ValueError, r"group_ends has shape \[1\]; expected \[2\]"),
        ({"b": torch.ones(2, 3, 4)}, ValueError, r"\[5, 4\] and b has shape \[2, 3, 4\]"),
        ({"b": torch.ones(4, 3)}, ValueError, r"expected 3 dimensions, \[E, K, N\]"),
        ({"b": torch.ones(2, 4, 3).half()}, TypeError, "b has dtype float16"),
        ({"bias": torch.ones(3)}, ValueError, r"bias has shape \[3\]; expected \[2, 3\]"),
        ({"activation": "swiglu"}, ValueError, "an even N"),
    ],
)
def test_bad_groups_are_refused(cpu, change, error, message):
    arguments = {"a": torch.ones(5, 4), "b": torch.ones(2, 4, 3), "group_ends": [2, 5]} | change
    with pytest.raises(error, match=f"grouped_gemm: .*{message}"):
        fulmen.grouped_gemm(**arguments | {"group_ends": cpu.ints(arguments["group_ends"])})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 4}, ValueError, "top_k is 4; expected 1 to 3"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_k": 1.0}, TypeError, "top_k"),
        ({"router_logits": torch.ones(5, 2)}, ValueError, r"router_logits .* expected \[5, 3\]"),
        ({"up": torch.ones(3, 13, 4)}, ValueError, r"up has shape \[3, 13, 4\]"),
        ({"down": torch.ones(3, 6, 4)}, ValueError, r"down has shape .* expected \[3, 4, 6\]"),
        ({"down_bias": torch.ones(3, 6)}, ValueError, r"down_bias .* expected \[3, 4\]"),
        ({"swiglu_limit": 0}, ValueError, "swiglu_limit is 0; expected a positive"),
        ({"gate_slope": math.nan}, ValueError, "gate_slope is nan"),
    ],
)
def test_bad_layers_are_refused(change, error, message):
    tensors = {"x": (5, 4), "router_logits": (5, 3), "up": (3, 12, 4), "down": (3, 4, 6)}
    arguments = {name: torch.ones(shape) for name, shape in tensors.items()} | {"top_k": 2}
    with pytest.raises(error, match=f"mixture_of_experts: .*{message}"):
        fulmen.mixture_of_experts(**arguments | change)
