"""Products of every dtype, layout, size and epilogue."""

import pytest
import torch
from accuracy import assert_equal
from cases import each
from products import (
    ACTIVATIONS,
    FLOATS,
    KINDS,
    LAYOUTS,
    MAIN_KINDS,
    SCALES,
    Product,
    assert_accurate,
    assert_exact,
    reference,
)

import fulmen

every_kind = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)
both_weights = pytest.mark.parametrize("b_layout", ["along_k", "across_k"])
few_and_many_rows = pytest.mark.parametrize("m", [5, 150])


def wide(kind):
    """The dtype that holds the sums as they are."""
    return torch.int32 if kind == "int8" else torch.float32


@every_kind
@few_and_many_rows
def test_accuracy(target, kind, m):
    Product(m, 300, 1100, kind).scaled().check(target)


@every_kind
@few_and_many_rows
@both_weights
@pytest.mark.parametrize("a_layout", ["along_k", "across_k"])
def test_either_factor_transposed(target, kind, m, a_layout, b_layout):
    Product(m, 267, 333, kind, a_layout, b_layout, out_dtype=wide(kind)).check_exact(target)


@main_kinds
@pytest.mark.parametrize("layout", list(LAYOUTS)[2:])
def test_factors_that_tensor_cores_cannot_read(target, kind, layout):
    product = Product(45, 77, 131, kind, out_dtype=wide(kind))
    product.but(a_layout=layout).check_exact(target)
    product.but(b_layout=layout, m=3).check_exact(target)
    product.but(a_layout=layout, b_layout=layout, a_batch=(2,), b_batch=(2,)).check_exact(target)


@every_kind
@each("out_dtype", FLOATS)
def test_result_dtypes(target, kind, out_dtype):
    for m in (5, 150):
        Product(m, 264, 200, kind, out_dtype=out_dtype).check_exact(target)


def test_the_default_dtype_of_the_result(target):
    def dtype_of(product):
        a, b, options = product.build(target)
        return fulmen.gemm(a, b, **options).dtype

    for kind, (a_dtype, _) in KINDS.items():
        expected = {"fp8": torch.bfloat16, "int8": torch.int32}.get(kind, a_dtype)
        assert dtype_of(Product(2, 16, 32, kind)) == expected
    assert dtype_of(Product(2, 16, 32, "int8", b_scale="number")) == torch.bfloat16


@both_weights
@pytest.mark.parametrize("kind", ["bf16", "bf16_int8"])
def test_every_number_of_few_rows(target, kind, b_layout):
    n, k = (4096, 4096) if target.on_gpu else (70, 1100)
    a, b, _ = Product(130, n, k, kind, b_layout=b_layout).build(target, whole=True)
    expected = reference(a, b).float()
    for m in range(1, 131):
        out = fulmen.gemm(a[-m:], b, out_dtype=torch.float32, backend=target.backend)
        assert_equal(f"product of {m} rows", out, expected[-m:])


@main_kinds
@pytest.mark.parametrize("m", [1, 4])
def test_few_rows_of_a_weight_stored_as_k_by_n(target, kind, m):
    product = Product(m, 776, 3080, kind, b_layout="across_k", out_dtype=wide(kind))
    product.check_exact(target)
    product.but(out_dtype=torch.float32).scaled("row_blocks", "blocks").check_exact(target)


@pytest.mark.gpu
@main_kinds
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (264, 8200), (14344, 1040)])
def test_few_rows_of_large_weights(target, kind, n, k):
    for m in (1, 8, 13, 32, 57, 128):
        product = Product(m, n, k, kind, bias=torch.float32, c=torch.bfloat16, beta=1.0)
        product.but(out_dtype=torch.bfloat16).scaled().check_exact(target)
    Product(9, n, k, kind, activation="swiglu", bias=torch.bfloat16).scaled().check(target)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp16"])
@both_weights
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (264, 8200), (17424, 2056)])
def test_the_rows_of_a_large_decode_batch(target, kind, b_layout, n, k):
    for m in (129, 160, 161, 208, 209, 256, 257):
        product = Product(m, n, k, kind, b_layout=b_layout, out_dtype=torch.bfloat16)
        product.check_exact(target)
    product.but(m=200, bias=torch.float32, c=torch.bfloat16, beta=1.0).check_exact(target)
    product.but(m=200, activation="swiglu", bias=torch.bfloat16).check(target)


@main_kinds
@both_weights
@pytest.mark.parametrize("a_layout", ["along_k", "across_k"])
def test_many_tiles_with_ragged_edges(target, kind, a_layout, b_layout):
    # On a GPU, 21 x 15 tiles of 128 x 256: more than two for each multiprocessor.
    m, n, k = (2601, 3659, 715) if target.on_gpu else (401, 791, 270)
    Product(m, n, k, kind, a_layout, b_layout, out_dtype=wide(kind)).check_exact(target)


@pytest.mark.gpu
@main_kinds
def test_many_tiles_with_an_epilogue(target, kind):
    product = Product(2601, 3664, 715, kind, bias=torch.float32, c=torch.bfloat16, beta=-2.0)
    product = product.but(out_dtype=torch.bfloat16).scaled()
    product.check_exact(target)
    product.but(activation="swiglu").check(target)


@pytest.mark.gpu
@main_kinds
@pytest.mark.parametrize("shape", [(4096, 4096, 2048), (256, 256, 16384), (20000, 8, 64)], ids=str)
def test_large_dense_products(target, kind, shape):
    Product(*shape, kind, "dense", "dense").check_exact(target)


@pytest.mark.parametrize("m", [1, 7, 200])
@pytest.mark.parametrize("b_layout", ["dense", "dense_across_k"])
def test_a_vocabulary_of_50257(target, m, b_layout):
    Product(m, 50257, 768 if target.on_gpu else 16, b_layout=b_layout).check_exact(target)


@main_kinds
def test_tiny_sizes(target, kind):
    for shape in [(1, 1, 1), (1, 1, 300), (1, 300, 1), (300, 1, 1), (2, 3, 5), (130, 2, 17)]:
        for layout in ("along_k", "across_k", "dense"):
            Product(*shape, kind, layout, layout).check_exact(target)


# Shapes that fill no wave of any tile, so that a GPU splits K, pairs blocks or fits a tile to M.
BETWEEN_TILES = [(96, 2048, 1024), (320, 4096, 3080), (1100, 4096, 4104), (768, 768, 8200)]


@pytest.mark.gpu
@main_kinds
@pytest.mark.parametrize("shape", BETWEEN_TILES, ids=str)
def test_shapes_between_the_tiles(target, fences, kind, shape):
    product = Product(*shape, kind).scaled()
    product.check(target)
    product.but(bias=torch.float32, c=torch.bfloat16, beta=1.0, activation="geglu").check(target)
    product = Product(*shape, kind, out_dtype=wide(kind))
    for layouts in [("along_k", "along_k"), ("along_k", "across_k"), ("across_k", "across_k")]:
        product.but(a_layout=layouts[0], b_layout=layouts[1]).check_exact(target)
    fences()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", BETWEEN_TILES, ids=str)
def test_split_k_gives_the_same_bits_in_every_replay_of_a_graph(target, shape):
    a, b, options = Product(*shape, out_dtype=torch.float32).build(target)
    inputs = [a.clone(), -2 * a]
    expected = [fulmen.gemm(x, b, backend=target.backend, **options) for x in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(2):
            out = fulmen.gemm(a, b, backend=target.backend, **options)
    for turn in range(6):
        a.copy_(inputs[turn % 2])
        graph.replay()
        assert_equal("product", out, expected[turn % 2])


BATCHES = {
    "both": ((3,), (3,)),
    "only_a": ((3,), ()),
    "only_b": ((), (3,)),
    "a_of_one": ((1,), (3,)),
    "b_of_one": ((3,), (1,)),
    "two_axes": ((2, 3), (2, 3)),
    "two_axes_broadcast": ((2, 1), (3,)),
}


@each("batches", BATCHES)
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp16_int8"])
@pytest.mark.parametrize("m", [1, 5, 150])
def test_batches(target, batches, kind, m):
    product = Product(m, 136, 200, kind, c=torch.float32, beta=0.5, bias=torch.float16)
    product = product.but(a_batch=batches[0], b_batch=batches[1])
    product.scaled().check_exact(target)
    product.but(a_layout="across_k", b_layout="across_k").scaled("blocks").check_exact(target)


@pytest.mark.parametrize("kind", ["bf16", "fp32", "int8"])
def test_more_matrices_than_a_grid_has_rows(target, kind):
    Product(2, 8, 16, kind, "dense", "dense", (66000,), (66000,)).check_exact(target)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("a_scale", [None, *SCALES])
@pytest.mark.parametrize("b_scale", SCALES)
def test_scales(target, kind, a_scale, b_scale):
    for m in (5, 270):
        product = Product(m, 392, 450, kind, a_scale=a_scale, b_scale=b_scale)
        product.but(out_dtype=torch.float32).check_exact(target)
    product.but(activation="swiglu").check(target)


@pytest.mark.parametrize("kind", ["bf16_fp8", "fp16_int8", "fp32_int8"])
@pytest.mark.parametrize("b_scale", SCALES)
@both_weights
def test_scales_of_a_weight(target, kind, b_scale, b_layout):
    for m in (5, 150):
        product = Product(m, 392, 450, kind, b_layout=b_layout, b_scale=b_scale)
        product.but(out_dtype=torch.float32).check_exact(target)
    product.but(activation="swiglu").check(target)


@pytest.mark.parametrize("kind", ["bf16_fp8", "fp16_int8"])
@pytest.mark.parametrize("b_scale", SCALES)
@pytest.mark.parametrize("m", [1, 8, 9])
def test_the_rows_of_a_small_decode_batch_with_a_scaled_weight(target, kind, b_scale, m):
    product = Product(m, 138, 2832, kind, b_scale=b_scale, bias=torch.float32)
    product.but(c=torch.bfloat16, beta=1.0, out_dtype=torch.float32).check_exact(target)
    product.but(activation="swiglu").check(target)
    product.but(alpha=-0.5, activation="gelu").check(target)


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "fp32"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@few_and_many_rows
def test_activations(target, kind, activation, m):
    product = Product(m, 528, 200, kind, activation=activation).scaled()
    product.check(target)
    product.but(n=270, alpha=-2.5, bias=torch.float32, c=torch.float32, beta=0.3).check(target)
    product.but(b_layout="across_k", bias=torch.bfloat16).check(target)


@each("bias", FLOATS)
@each("c", FLOATS)
@few_and_many_rows
def test_alpha_bias_and_c(target, bias, c, m):
    for layout in LAYOUTS:
        product = Product(m, 264, 72, alpha=-0.5, beta=2.0, bias=bias, c=c, c_layout=layout)
        product.check_exact(target)


@pytest.mark.parametrize("shape", [(), (40,), (1, 40), (9, 1), (9, 40), (3, 1, 1)], ids=str)
def test_c_broadcasts(target, shape):
    a, b, _ = Product(9, 40, 32, a_batch=(3,)).build(target, whole=True)
    options = {"c": target.randn(*shape).round(), "beta": 1.0}
    assert_exact(fulmen.gemm(a, b, **options), a, b, **options)


@few_and_many_rows
def test_int8_is_exact_beyond_float32(target, m):
    a = torch.randint(100, 128, (m, 5008), device=target.device).to(torch.int8)
    b = torch.randint(-128, -100, (24, 5008), device=target.device).to(torch.int8).T
    out = fulmen.gemm(a, b, backend=target.backend)
    assert int(out.max()) < -(2**25)
    assert_exact(out, a, b, out_dtype=torch.int32)


@few_and_many_rows
def test_float32_keeps_its_bits_unless_tf32_is_allowed(target, m):
    a = target.randn(m, 64, dtype=torch.float32)
    assert_equal("product", fulmen.gemm(a, torch.eye(64, device=target.device)), a)


@pytest.mark.parametrize("kind", ["bf16", "fp16", "fp32"])
@both_weights
@pytest.mark.parametrize("rows", [(), (7,), (7, 1), (2, 70), (2, 3, 4)], ids=str)
def test_linear(target, kind, b_layout, rows):
    _, b, options = Product(1, 80, 72, kind, b_layout=b_layout, bias=FLOATS[kind]).build(target)
    x, residual = (target.randn(*rows, size, dtype=b.dtype) for size in (72, 40))
    out = fulmen.linear(x, b.T, backend=target.backend)
    assert (out.shape, out.dtype, out.is_contiguous()) == ((*rows, 80), x.dtype, True)
    assert_accurate(out.view(-1, 80), x.view(-1, 72), b)

    fused = {"bias": options["bias"], "activation": "swiglu"}
    out = fulmen.linear(x, b.T, residual=residual, **fused)
    assert_accurate(out.view(-1, 40), x.view(-1, 72), b, c=residual.view(-1, 40), beta=1, **fused)


@pytest.mark.parametrize("kind", ["bf16", "fp16_fp8", "bf16_int8"])
@pytest.mark.parametrize("layout", ["shifted", "strided", "dense_across_k"])
def test_linear_takes_any_strides(target, kind, layout):
    for changes in ({"a_layout": layout}, {"b_layout": layout}):
        a, b, _ = Product(21, 75, 131, kind, **changes).build(target, whole=True)
        assert_exact(fulmen.linear(a, b.T, backend=target.backend), a, b)


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "fp32"])
@both_weights
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_batch_invariance(target, kind, b_layout, activation):
    n, k = (2064, 4104) if target.on_gpu else (76, 4104)
    product = Product(300, n, k, kind, b_layout=b_layout, activation=activation).scaled("number")
    # Rounding to 16 bits would hide most changes in the order of a sum.
    for out_dtype in (torch.float32, torch.bfloat16):
        a, b, options = product.but(out_dtype=out_dtype, batch_invariant=True).build(target)
        whole = fulmen.gemm(a, b, **options)
        for m in (1, 2, 7, 17, 33, 64, 65, 128, 129, 200):
            rows = slice(m // 3, m // 3 + m)
            assert_equal(f"product of {m} rows", fulmen.gemm(a[rows], b, **options), whole[rows])
    assert_accurate(whole, a, b, **options)


@pytest.mark.parametrize("m", [1, 40, 300])
def test_every_run_gives_the_same_bits(target, m):
    size = 4096 if target.on_gpu else 512
    a, b, options = Product(m, size, size, out_dtype=torch.float32).build(target)
    first = fulmen.gemm(a, b, **options)
    for _ in range(5):
        assert_equal("product", fulmen.gemm(a, b, **options), first)
