"""The few rows of a decode step, times weights that are wide enough to fill a GPU."""

import pytest
import torch
from products import Product

pytestmark = pytest.mark.gpu
kinds = pytest.mark.parametrize("kind", ["bf16", "fp16", "fp8"])
# One panel and two; one tile for each block and several; odd numbers of K tiles; a ragged one.
weights = pytest.mark.parametrize(
    ("n", "k"),
    [(4096, 4096), (5004, 2688), (8462, 1664), (36_002, 1408), (150_000, 128), (4100, 3216)],
)


@kinds
@weights
def test_every_height(target, kind, n, k, fences):
    for m in (1, 8, 13, 24, 32, 47, 64):
        Product(m, n, k, kind, out_dtype=torch.bfloat16).scaled().check_exact(target)
    fences()


@kinds
@weights
@pytest.mark.parametrize("m", [3, 30, 50])
def test_epilogues(target, kind, n, k, m):
    product = Product(m, n, k, kind, bias=torch.float32).scaled()
    product.but(c=torch.bfloat16, beta=1.0, out_dtype=torch.float32).check_exact(target)
    product.but(activation="swiglu").check(target)
    product.but(alpha=-0.5, activation="gelu").check(target)


@weights
@pytest.mark.parametrize("b_scale", ["blocks", "row_blocks"])
@pytest.mark.parametrize("m", [2, 30, 50])
def test_scales_along_k(target, n, k, b_scale, m):
    product = Product(m, n, k, "fp8", a_scale="row", b_scale=b_scale)
    product.but(out_dtype=torch.float32).check_exact(target)
    product.but(activation="swiglu").check(target)
