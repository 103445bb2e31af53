"""Inputs that have broken other libraries' matrix products, and the limits of memory."""

import math
import warnings

import pytest
import torch
from accuracy import assert_all, assert_equal
from processes import run_python
from products import ACTIVATIONS, LAYOUTS, MAIN_KINDS, Product, assert_exact, reference

import fulmen
from fulmen import _core

few_and_many_rows = pytest.mark.parametrize("m", [5, 150])
raw_gemm = _core.gemm  # Before the fixtures make it fill `out` with NaN.


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_no_terms(target, kind):
    a, b, options = Product(5, 40, 0, kind).build(target)
    assert_all("product", fulmen.gemm(a, b, **options), 0)
    product = Product(150, 40, 0, kind, bias=torch.float32, c=torch.float16, beta=2.0)
    product.but(out_dtype=torch.float32).scaled("row_blocks", "row").check_exact(target)


@pytest.mark.parametrize("k", [0, 64])
@few_and_many_rows
def test_c_is_not_read_when_beta_is_zero(target, m, k):
    a, b, _ = Product(m, 40, k).build(target, whole=True)
    assert_exact(fulmen.gemm(a, b, c=target.full((m, 40), math.nan), beta=0), a, b)


def test_empty_results(target):
    for a, b, out in [
        ((0, 8), (8, 4), (0, 4)),
        ((3, 8), (8, 0), (3, 0)),
        ((0, 3, 8), (8, 4), (0, 3, 4)),
        ((1, 3, 8), (0, 8, 4), (0, 3, 4)),
        ((2, 0, 3, 8), (8, 4), (2, 0, 3, 4)),
    ]:
        assert fulmen.gemm(target.randn(*a), target.randn(*b)).shape == out
    assert fulmen.linear(target.randn(2, 0, 8), target.randn(4, 8)).shape == (2, 0, 4)


@pytest.mark.parametrize("name", ["a", "b", "bias", "c"])
@few_and_many_rows
def test_one_element_into_a_buffer(target, dtype, name, m):
    product = Product(m, 256, 128, bias=dtype, c=dtype, beta=1.0)
    a, b, options = product.build(target, whole=True)
    arguments = {"a": a.to(dtype), "b": b.to(dtype), **options}
    arguments[name] = LAYOUTS["shifted"](arguments[name])
    assert_exact(fulmen.gemm(**arguments), **arguments)


@few_and_many_rows
def test_zero_strides(target, m):
    a, b, options = Product(m, 72, 64, bias=torch.float32).build(target, whole=True)
    options["bias"] = options["bias"][:1].expand(72)
    for left in (a, a[:1].expand(m, 64), a[:, :1].expand(m, 64), a.expand(2, m, 64)):
        for right in (b, b[:1].expand(64, 72), b[:, :1].expand(64, 72), b.expand(2, 64, 72)):
            assert_exact(fulmen.gemm(left, right, **options), left, right, **options)


def test_axes_of_size_one_may_have_any_stride(target):
    a, b, _ = Product(1, 40, 64, a_layout="dense").build(target, whole=True)
    for stride in (0, 1, 3):
        odd = a.as_strided((1, 1, 64), (5, stride, 1))
        assert_exact(fulmen.gemm(odd, b), odd, b)
        assert_exact(fulmen.gemm(b.T, odd.mT), b.T, odd.mT)


@pytest.mark.heavy
@pytest.mark.parametrize("b_batch", [(8209,), ()], ids=["own_b", "shared_b"])
def test_a_result_past_32_bit_offsets(target, b_batch):
    a, b, _ = Product(512, 512, 1, "bf16", "dense", "dense", (8209,), b_batch).build(target, True)
    out = fulmen.gemm(a, b)
    for part in (slice(0, 2), slice(8190, None)):
        assert_exact(out[part], a[part], b[part] if b_batch else b)


@pytest.mark.heavy
def test_a_factor_past_32_bit_offsets(target):
    small, other, _ = Product(136, 136, 64).build(target, whole=True)
    memory = torch.empty(136, 2**24, dtype=small.dtype, device=target.device)
    far = memory[:, :64].copy_(small)
    for rows in (3, 136):
        assert_exact(fulmen.gemm(other.T[:rows], far.T), other.T[:rows], small.T)
    assert_exact(fulmen.gemm(far, other), small, other)


@few_and_many_rows
@pytest.mark.parametrize("b_layout", ["along_k", "across_k"])
def test_nan_stays_in_its_row_and_column(target, m, b_layout):
    a, b, _ = Product(m, 70, 77, b_layout=b_layout).build(target, whole=True)
    expected = reference(a, b)
    a[2, 76] = b[0, 69] = expected[2] = expected[:, 69] = math.nan
    out = fulmen.gemm(a, b, out_dtype=torch.float32)
    assert torch.equal(out.isnan(), expected.isnan())
    assert_equal("product", out.nan_to_num(), expected.nan_to_num().float())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_of_huge_sums(target, activation):
    sums = torch.tensor([-1e15, -1e4, -100, 0, 100, 1e4, 1e15, 200], device=target.device)
    a, b = target.full((1, 16), 1 / 16), sums.bfloat16().expand(16, 8).contiguous()
    expected = reference(a, b, activation=activation).bfloat16()
    torch.testing.assert_close(fulmen.gemm(a, b, activation=activation), expected)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_nothing_is_written_outside_the_result_and_workspace(target, fences, kind):
    for shape in [(1, 257, 2100), (37, 264, 2100), (129, 263, 65), (130, 264, 65)]:
        Product(*shape, kind).check_exact(target)
    Product(33, 70, 77, kind, "shifted", "strided", (2,), (2,)).check_exact(target)
    Product(129, 262, 65, kind, activation="swiglu").scaled().check(target)
    fences()


@few_and_many_rows
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_may_have_any_strides_and_be_c(target, m, layout):
    """C++ callers choose both."""
    product = Product(m, 264, 1100, c=torch.bfloat16, c_layout=layout, beta=2.0)
    a, b, options = product.build(target, whole=True)
    out = options["c"]
    expected = reference(a, b, **options).bfloat16()
    raw_gemm({"a": a, "b": b, "c": out}, {"beta": 2.0, "backend": target.backend}, {"out": out})
    assert_equal("product", out, expected)


@pytest.mark.gpu
def test_ordinary_views_take_no_copy_and_no_warning(target):
    x, weight = target.randn(2, 80, 3, 8192)[:, :, 1], target.randn(8192, 16384)[:, 8192:]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for view in (weight, weight.T):
            assert target.extra_gpu_bytes(lambda view=view: fulmen.gemm(x, view)) < weight.nbytes


@pytest.mark.gpu
def test_a_weight_is_never_copied(target):
    x, weight = target.randn(4, 4096), LAYOUTS["shifted"](target.randn(8192, 4096))
    assert target.extra_gpu_bytes(lambda: fulmen.linear(x, weight)) < weight.nbytes / 2


@pytest.mark.gpu
@pytest.mark.heavy
def test_slow_ways_warn_once(target):
    run_python("""
        import warnings, fulmen, torch

        good = torch.randn(64, 64, dtype=torch.float16, device="cuda")
        bad = torch.randn(64, 65, dtype=torch.float16, device="cuda")[:, 1:]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                fulmen.gemm(good, bad)
                fulmen.linear(good, bad)
        copy, general = [w for w in caught if "given once" in str(w.message)]
        assert str(copy.message).startswith("gemm: b is copied"), copy
        assert str(general.message).startswith("linear: weight is read by"), general
        assert copy.filename == general.filename == "<string>", (copy, general)
    """)
