"""Bad arguments to the paged operations raise an error that names the operation and argument."""

import math

import numpy as np
import pytest
import torch
from accuracy import assert_equal
from bad_arguments import both_paths, given, ints, one
from cases import each
from paged import FP8, SMALL, named_arguments

import fulmen

each_operation = pytest.mark.parametrize("operation", ["paged_attention", "append_kv"])


def both(first, second, change):
    return lambda a: {name: change(a[name]) for name in (first, second)}


def pools(change):
    return both("k_pages", "v_pages", change)


BAD_CACHE = {
    "pool_type": (given(v_pages=None), TypeError, "v_pages has type NoneType"),
    "pool_dtype": (pools(torch.Tensor.half), TypeError, "k_pages has dtype float16.*bfloat16"),
    "pool_e5m2": (
        pools(lambda x: x.to(torch.float8_e5m2)),
        TypeError,
        "k_pages has dtype float8_e5m2; expected .*float8_e4m3fn",
    ),
    "pool_bytes": (pools(torch.Tensor.byte), TypeError, "k_pages has dtype uint8"),
    "one_pool_fp8": (one("v_pages", lambda x: x.to(FP8)), TypeError, "v_pages has dtype float8"),
    "pool_rank": (pools(lambda x: x[0]), ValueError, "k_pages has shape.*page_size"),
    "pool_shapes": (one("v_pages", lambda x: x[1:]), ValueError, "v_pages has shape"),
    "page_size_0": (pools(lambda x: x[:, :0]), ValueError, "k_pages has page size 0"),
    "no_heads": (pools(lambda x: x[:, :, :0]), ValueError, "k_pages has 0 heads"),
    "head_dim": (pools(lambda x: x[..., :8]), ValueError, "k_pages has head dim 8; expected 16"),
    "table_list": (one("page_table", torch.Tensor.tolist), TypeError, "page_table has type list"),
    "table_int64": (one("page_table", torch.Tensor.long), TypeError, "page_table.*int64.*int32"),
    "table_rank": (one("page_table", lambda x: x[0]), ValueError, "page_table has shape"),
    "table_rows": (one("page_table", lambda x: x[:1]), ValueError, "page_table has shape"),
    "lengths_int": (given(lengths=20), TypeError, "lengths has type int"),
    "lengths_int64": (one("lengths", torch.Tensor.long), TypeError, "lengths.*int64.*int32"),
    "lengths_count": (one("lengths", lambda x: x[:1]), ValueError, "lengths has shape"),
    "scale_type": (given(k_scale="1"), TypeError, "k_scale has type str"),
    "scale_zero": (given(k_scale=0), ValueError, "k_scale is 0"),
    "scale_negative": (given(v_scale=-1.0), ValueError, "v_scale is -1"),
    "scale_nan": (given(v_scale=math.nan), ValueError, "v_scale is -?nan"),
    "scale_tensor_zero": (one("k_scale", torch.zeros_like), ValueError, r"k_scale\[0\] is 0"),
    "scale_dtype": (one("k_scale", torch.Tensor.half), TypeError, "k_scale.*float16.*float32"),
    "scale_count": (one("v_scale", lambda x: x.repeat(2)), ValueError, "v_scale has shape"),
    "backend_name": (given(backend="tpu"), ValueError, 'backend is "tpu"; expected'),
    "backend_type": (given(backend=90), TypeError, "backend has type int"),
    "backend_device": (given(backend="sm90"), ValueError, 'backend is "sm90", which can.t run'),
}

BAD_ATTENTION = {
    "q_type": (given(q=[1.0]), TypeError, "q has type list"),
    "q_fp8": (one("q", lambda x: x.to(FP8)), TypeError, "q has dtype float8_e4m3fn; expected"),
    "q_float64": (one("q", torch.Tensor.double), TypeError, "q has dtype float64"),
    "q_rank": (one("q", lambda x: x[:, 0]), ValueError, "q has shape.*cu_seqlens_q"),
    "heads": (one("q", lambda x: x[:, :, :3]), ValueError, "k_pages has 2 heads.*3 heads of q"),
    "wide_head": (one("q", lambda x: x.repeat(1, 1, 1, 37)), ValueError, "q has head dim 592"),
    "offsets_type": (given(cu_seqlens_q=[0, 3, 6]), TypeError, "cu_seqlens_q has type list"),
    "offsets_batched": (lambda a: {"cu_seqlens_q": ints(a, 0, 3, 6)}, ValueError, "q has shape"),
    "causal": (given(causal=1), TypeError, "causal has type int"),
    "scale": (given(scale=math.inf), ValueError, "scale is inf"),
    "window_type": (given(window=5), TypeError, "window has type int"),
    "window_negative": (given(window=(-1, 0)), ValueError, "window has a left bound of -1"),
    "invariant": (given(batch_invariant="yes"), TypeError, "batch_invariant has type str"),
}

BAD_APPEND = {
    "k_type": (given(k=None), TypeError, "k has type NoneType"),
    "k_fp8": (both("k", "v", lambda x: x.to(FP8)), TypeError, "k has dtype float8_e4m3fn"),
    "v_dtype": (one("v", torch.Tensor.half), TypeError, "v has dtype float16"),
    "v_shape": (one("v", lambda x: x[:, :2]), ValueError, "v has shape.*the shape of k"),
    "heads": (both("k", "v", lambda x: x[:, :, :1]), ValueError, "k_pages has 2 heads; expected 1"),
    "rank": (both("k", "v", lambda x: x[0]), ValueError, "k has shape.*cu_seqlens"),
    "offsets_type": (given(cu_seqlens=(0, 3, 6)), TypeError, "cu_seqlens has type tuple"),
    "broadcast_pool": (pools(lambda x: x[:1].expand_as(x)), ValueError, "k_pages has stride 0"),
    "old_lengths": (one("lengths", torch.zeros_like), ValueError, r"lengths\[0\] is 0.*new tokens"),
    "q_type": (given(q=1.0), TypeError, "q has type float"),
    "q_dtype": (one("q", torch.Tensor.float), TypeError, "q has dtype float32"),
    "q_rows": (one("q", lambda x: x[:, :2]), ValueError, "q has shape"),
    "cos_type": (given(cos=np.ones((45, 4))), TypeError, "cos has type ndarray"),
    "cos_alone": (given(sin=None), ValueError, "cos came without sin"),
    "cos_float64": (one("cos", torch.Tensor.double), TypeError, "cos has dtype float64"),
    "sin_shape": (one("sin", lambda x: x[:, :2]), ValueError, "sin has shape"),
    "cos_wide": (both("cos", "sin", lambda x: x.repeat(1, 4)), ValueError, "cos has shape"),
    "cos_short": (both("cos", "sin", lambda x: x[:44]), ValueError, "cos has 44 positions.* 45"),
    "interleaved": (given(interleaved=None), TypeError, "interleaved has type NoneType"),
}


def assert_refused(target, operation, fault, path):
    change, error, message = fault
    arguments = named_arguments(target, operation)
    arguments |= change(arguments)
    with path(), pytest.raises(error, match=f"^{operation}: {message}"):
        getattr(fulmen, operation)(**arguments)


@each_operation
@each("fault", BAD_CACHE)
@both_paths
def test_a_bad_cache(cpu, operation, fault, path):
    assert_refused(cpu, operation, fault, path)


@each("fault", BAD_ATTENTION)
@both_paths
def test_bad_attention_arguments(cpu, fault, path):
    assert_refused(cpu, "paged_attention", fault, path)


@each("fault", BAD_APPEND)
@both_paths
def test_bad_append_arguments(cpu, fault, path):
    assert_refused(cpu, "append_kv", fault, path)


def test_integers_and_numpy_numbers_are_scales(cpu):
    q, cache, _ = SMALL.for_attention(cpu)
    actual = fulmen.paged_attention(q, *cache, k_scale=2, v_scale=np.float32(0.5))
    assert_equal("out", actual, fulmen.paged_attention(q, *cache, k_scale=2.0, v_scale=0.5))
