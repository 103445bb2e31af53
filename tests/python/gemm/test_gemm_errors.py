"""Bad arguments of the matrix products are refused by name."""

import re

import pytest
import torch
from cases import each

import fulmen


def f(*shape, dtype=torch.float32):
    return torch.zeros(shape).to(dtype)


def i8(*shape):
    return f(*shape, dtype=torch.int8)


def gemm(a=None, b=None, **options):
    return lambda: fulmen.gemm(f(3, 8) if a is None else a, f(8, 6) if b is None else b, **options)


def gemm8(**options):
    return gemm(i8(3, 300), i8(300, 6), **options)


def linear(x=None, w=None, **options):
    return lambda: fulmen.linear(
        f(3, 8) if x is None else x, f(6, 8) if w is None else w, **options
    )


VALUE_ERRORS = {
    "k": (gemm(b=f(7, 6)), "gemm: a has shape [3, 8] and b has shape [7, 6]; expected the same K"),
    "batch": (gemm(f(2, 3, 8), f(3, 8, 6)), "a has shape [2, 3, 8] and b has shape [3, 8, 6]"),
    "many_axes_k": (gemm(f(2, 2, 3, 7)), "a has shape [2, 2, 3, 7] and b has shape [8, 6]"),
    "many_axes": (gemm(f(2, 2, 3, 8), f(3, 8, 6)), "[2, 2, 3, 8] and b has shape [3, 8, 6]"),
    "many_axes_c": (gemm(f(2, 2, 3, 8), c=f(3, 3, 6)), "gemm: c has shape [3, 3, 6]"),
    "vector": (gemm(f(8)), "gemm: a has shape [8]; expected 2 dimensions"),
    "scalar": (gemm(b=f()), "gemm: b has shape []; expected 2 dimensions"),
    "bias": (gemm(bias=f(5)), "bias has shape [5] and b has shape [8, 6]"),
    "c": (gemm(c=f(6, 3), beta=1), "c has shape [6, 3]; expected one that broadcasts to [3, 6]"),
    "c_of_swiglu": (gemm(c=f(3, 6), activation="swiglu"), "broadcasts to [3, 3]"),
    "beta_alone": (gemm(beta=1), "gemm: beta came without c"),
    "odd_swiglu": (gemm(b=f(8, 5), activation="swiglu"), "[8, 5]; expected an even N"),
    "activation": (gemm(activation="relu"), 'gemm: activation is "relu"; expected "gelu"'),
    "scaled_float": (gemm(a_scale=2.0), "a_scale came with a of dtype float32"),
    "scale_rows": (gemm8(a_scale=f(6)), "a_scale has shape [6] and a has shape [3, 300]"),
    "scale_blocks": (gemm8(b_scale=f(2, 6)), "1 or 3 along K"),
    "scale_batch": (gemm8(a_scale=f(2, 3, 1)), "a batch of 1"),
    "backend": (gemm(backend="sm90"), 'gemm: backend is "sm90", which can\'t run on cpu'),
    "linear_k": (linear(w=f(8, 6)), "linear: x has shape [3, 8] and weight has shape [8, 6]"),
    "linear_vector": (linear(f(7)), "linear: x has shape [7] and weight has shape [6, 8]"),
    "linear_scalar": (linear(f()), "linear: x has shape []"),
    "linear_batch": (linear(w=f(2, 6, 8)), "weight has shape [2, 6, 8]; expected 2 dimensions"),
    "residual": (linear(residual=f(3, 8)), "linear: residual has shape [3, 8]"),
    "weight_scale": (linear(w=fulmen.QuantizedWeight(i8(6, 8), f(8))), "[8]; expected [6]"),
    "format": (
        lambda: fulmen.quantize(f(2, 2), "int2"),
        'format is "int2"; expected "fp8", "int8"',
    ),
    "quantize_rank": (
        lambda: fulmen.quantize(f(2), "fp8"),
        "shape [2]; expected [N, K] or [E, N, K]",
    ),
}
TYPE_ERRORS = {
    "list": (gemm([[1.0]]), "gemm: a has type list"),
    "double": (gemm(f(3, 8).double()), "gemm: a has dtype float64"),
    "int32": (gemm(f(3, 8).int(), f(8, 6).int()), "gemm: a has dtype int32"),
    "mixed": (gemm(b=f(8, 6).half()), "b has dtype float16; expected float32, the dtype of a"),
    "only_a_in_8_bits": (gemm(i8(3, 8)), "b has dtype float32; expected int8"),
    "out_dtype": (gemm(out_dtype=torch.float64), "gemm: out_dtype is torch.float64"),
    "int32_of_floats": (gemm(out_dtype=torch.int32), "gemm: out has dtype int32"),
    "int32_with_alpha": (gemm8(alpha=2), "holds only the bare product"),
    "int32_with_bias": (gemm8(bias=f(6)), "holds only the bare product"),
    "int32_scaled": (gemm8(a_scale=f(3), out_dtype=torch.int32), "holds only the bare product"),
    "scale_dtype": (gemm8(a_scale=f(3).half()), "a_scale has dtype float16; expected float32"),
    "scale_type": (gemm8(b_scale="1"), "gemm: b_scale has type str"),
    "alpha": (gemm(alpha=None), "gemm: alpha has type NoneType"),
    "bias_type": (gemm(bias=1.0), "gemm: bias has type float"),
    "bias_dtype": (gemm(bias=i8(6)), "gemm: bias has dtype int8"),
    "activation": (gemm(activation=torch.relu), "gemm: activation has type"),
    "allow_tf32": (gemm(allow_tf32=1), "gemm: allow_tf32 has type int"),
    "batch_invariant": (linear(batch_invariant=None), "linear: batch_invariant has type"),
    "linear_in_8_bits": (linear(i8(3, 8), i8(6, 8)), "linear: x has dtype int8"),
    "linear_out_dtype": (linear(out_dtype=torch.int32), "linear: out_dtype is torch.int32"),
    "weight_type": (linear(w=(f(6, 8), f(6))), "linear: weight has type tuple"),
    "format": (lambda: fulmen.quantize(f(2, 2), torch.int8), "quantize: format has type dtype"),
    "quantize_twice": (lambda: fulmen.quantize(i8(2, 2), "int8"), "weight has dtype int8"),
}


@each("case", VALUE_ERRORS)
def test_bad_values(case):
    call, text = case
    with pytest.raises(ValueError, match=re.escape(text)):
        call()


@each("case", TYPE_ERRORS)
def test_bad_types(case):
    call, text = case
    with pytest.raises(TypeError, match=re.escape(text)):
        call()


@pytest.mark.gpu
def test_tensors_on_two_devices(target):
    a = target.randn(8, 8)
    with pytest.raises(ValueError, match="gemm: b is on cpu; expected cuda:0"):
        fulmen.gemm(a, a.cpu())
    with pytest.raises(ValueError, match="linear: bias is on cpu; expected cuda:0"):
        fulmen.linear(a, a, f(8))
