"""Bad arguments raise an error that names the operation and the argument."""

import contextlib
import math

import cases
import numpy as np
import pytest
import torch
from accuracy import assert_equal
from bad_arguments import assert_refused, both_paths, given, good_arguments, ints, one
from cases import Case, each

import fulmen


def all_three(change):
    return lambda a: {name: change(a[name]) for name in "qkv"}


BAD_DENSE = {
    "not_a_tensor": (given(k=[1.0]), TypeError, "k has type list"),
    "none": (given(q=None), TypeError, "q has type NoneType"),
    "array": (given(v=np.zeros(3)), TypeError, "v has type ndarray"),
    "float64": (all_three(torch.Tensor.double), TypeError, "q has dtype float64; expected float16"),
    "int32": (all_three(torch.Tensor.int), TypeError, "q has dtype int32"),
    "bool": (one("v", torch.Tensor.bool), TypeError, "v has dtype bool"),
    "mixed_dtypes": (one("k", torch.Tensor.half), TypeError, "k has dtype float16.*bfloat16"),
    "rank_0": (one("q", lambda x: x[0, 0, 0, 0]), ValueError, r"q has shape \[\]"),
    "rank_2": (one("q", lambda x: x[0, 0]), ValueError, r"q has shape \[4, 16\]"),
    "rank_3": (all_three(lambda x: x[0]), ValueError, "q has shape.*cu_seqlens"),
    "rank_7": (one("k", lambda x: x[None, None, None]), ValueError, "k has 7 dimensions"),
    "batch": (one("q", lambda x: x[:1]), ValueError, "k has batch size 2; expected 1"),
    "heads": (one("q", lambda x: x[:, :, :3]), ValueError, "k has 2 heads.*3 heads of q"),
    "head_dims": (one("q", lambda x: x[..., :8]), ValueError, "k has head dim 16; expected 8"),
    "no_head_dim": (all_three(lambda x: x[..., :0]), ValueError, "q has head dim 0"),
    "wide_head": (
        all_three(lambda x: x.repeat(1, 1, 1, 37)),
        ValueError,
        "q has head dim 592.*512",
    ),
    "value_rows": (one("v", lambda x: x[:, :3]), ValueError, "v has shape.*the shape of k"),
    "causal": (given(causal="yes"), TypeError, "causal has type str"),
    "deterministic": (given(deterministic=None), TypeError, "deterministic has type NoneType"),
    "scale_type": (given(scale="1"), TypeError, "scale has type str"),
    "scale_nan": (given(scale=math.nan), ValueError, "scale is -?nan"),
    "scale_too_large": (given(scale=1e300), ValueError, "scale is inf"),
    "window_type": (given(window=5), TypeError, "window has type int"),
    "window_length": (given(window=(1, 2, 3)), TypeError, "window has type tuple of length 3"),
    "window_float": (given(window=(1.5, 0)), TypeError, "window's left bound has type float"),
    "window_negative": (given(window=(4, -1)), ValueError, "window has a right bound of -1"),
    "offset_type": (given(q_offset=1.0), TypeError, "q_offset has type float"),
    "offset_count": (lambda a: {"q_offset": ints(a, 1, 2, 3)}, ValueError, "q_offset has shape"),
    "offset_int64": (lambda a: {"q_offset": ints(a, 1, 2).long()}, TypeError, "q_offset.*int32"),
    "out_dtype": (given(out_dtype=torch.float16), TypeError, "out_dtype is torch.float16"),
    "out_dtype_type": (given(out_dtype="float32"), TypeError, "out_dtype"),
    "backend_name": (given(backend="tpu"), ValueError, 'backend is "tpu"; expected'),
    "backend_type": (given(backend=90), TypeError, "backend has type int"),
}

BAD_PACKED = {
    "one_list": (given(cu_seqlens_k=None), ValueError, "cu_seqlens_q came without cu_seqlens_k"),
    "python_list": (given(cu_seqlens_q=[0, 2, 5]), TypeError, "cu_seqlens_q has type list"),
    "int64": (one("cu_seqlens_k", torch.Tensor.long), TypeError, "cu_seqlens_k has dtype int64"),
    "counts": (one("cu_seqlens_k", lambda x: x[:2]), ValueError, "cu_seqlens_k has shape"),
    "empty": (one("cu_seqlens_q", lambda x: x[:0]), ValueError, "cu_seqlens_q has shape"),
    "rank_4": (all_three(lambda x: x[None]), ValueError, "q has shape.*cu_seqlens"),
}


@each("fault", BAD_DENSE)
@both_paths
def test_bad_arguments(cpu, fault, path):
    assert_refused(good_arguments(cpu, Case(5, 6)), fault, path)


@each("fault", BAD_PACKED)
@both_paths
def test_bad_packed_arguments(cpu, fault, path):
    assert_refused(good_arguments(cpu, Case((2, 3), (4, 2))), fault, path)


@each("offsets", cases.GARBAGE_OFFSETS)
def test_garbage_offsets_are_refused_on_the_cpu(cpu, offsets):
    inputs, _ = Case((500,), (500,)).build(cpu)
    for options in cases.garbage_options(cpu, offsets):
        with pytest.raises(ValueError, match=r"attention: cu_seqlens_[qk]\[\d\] is "):
            fulmen.attention(*inputs, **options)


def test_an_integer_beyond_64_bits(cpu):
    inputs, _ = Case(5, 6).build(cpu)
    with pytest.raises(ValueError, match=r"attention: q_offset is \d+; expected .* 64 bits"):
        fulmen.attention(*inputs, q_offset=2**64)


@pytest.mark.parametrize("kind", ["sparse", "meta"])
def test_a_tensor_without_dense_memory(cpu, kind):
    (q, k, v), _ = Case(5, 6).build(cpu)
    k = k.to_sparse() if kind == "sparse" else k.to("meta")
    with pytest.raises(ValueError, match=f"attention: k has layout .*{kind}"):
        fulmen.attention(q, k, v)


def test_a_backend_for_another_device(target):
    inputs, _ = Case(5, 6).build(target)
    other = "cpu" if target.on_gpu else "sm90"
    with pytest.raises(ValueError, match=f'attention: backend is "{other}", which can.t run on'):
        fulmen.attention(*inputs, backend=other)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "cu_seqlens_q"])
def test_tensors_on_different_devices(target, name):
    arguments = good_arguments(target, Case((2, 3), (4, 2)))
    fault = (one(name, torch.Tensor.cpu), ValueError, f"{name} is on cpu; expected cuda:0")
    assert_refused(arguments, fault, contextlib.nullcontext)


def test_numpy_numbers_and_lists_are_accepted(cpu):
    inputs, _ = Case(5, 6).build(cpu)
    actual = fulmen.attention(
        *inputs, scale=np.float32(2), window=[np.int64(2), 0], q_offset=np.int8(1)
    )
    assert_equal("out", actual, fulmen.attention(*inputs, scale=2, window=(2, 0), q_offset=1))


BAD_BACKWARD = {
    "dout_shape": (one("dout", lambda x: x[:, :2]), ValueError, "dout has shape"),
    "dout_dtype": (one("dout", torch.Tensor.half), TypeError, "dout has dtype float16"),
    "lse_dtype": (one("lse", torch.Tensor.bfloat16), TypeError, "lse has dtype bfloat16"),
    "lse_layout": (one("lse", lambda x: x.mT), ValueError, r"lse has shape.*\[B, H, Sq\]"),
    "lse_missing": (given(lse=None), TypeError, "lse has type NoneType"),
    "dlse_type": (given(dlse=1.0), TypeError, "dlse has type float"),
    "out_dtype": (given(out_dtype=torch.float64), TypeError, "out_dtype is torch.float64"),
}


@each("fault", BAD_BACKWARD)
@both_paths
def test_bad_backward_arguments(cpu, fault, path):
    change, error, message = fault
    arguments = good_arguments(cpu, Case(5, 6))
    out, lse = fulmen.attention(**arguments, return_lse=True)
    arguments |= {"dout": out, "out": out, "lse": lse}
    with path(), pytest.raises(error, match=f"^attention_backward: {message}"):
        fulmen.attention_backward(**arguments | change(arguments))


BAD_MERGE = {
    "shapes": (one("out_b", lambda x: x[:, :2]), ValueError, "out_b has shape"),
    "lse_layout": (one("lse_b", lambda x: x.mT), ValueError, "lse_b has shape"),
    "lse_dtype": (one("lse_a", torch.Tensor.double), TypeError, "lse_a has dtype float64"),
    "not_a_tensor": (given(lse_b=0.0), TypeError, "lse_b has type float"),
}


@each("fault", BAD_MERGE)
@both_paths
def test_bad_merge_arguments(cpu, fault, path):
    change, error, message = fault
    names = ("out_a", "lse_a", "out_b", "lse_b")
    arguments = dict(zip(names, cases.partials(cpu, (2, 5, 3, 8)), strict=True))
    with path(), pytest.raises(error, match=f"^merge_attention: {message}"):
        fulmen.merge_attention(**arguments | change(arguments))
