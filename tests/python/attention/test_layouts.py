"""Any strides and alignment give the same result, and ordinary views take no copy."""

import warnings

import cases
import pytest
from accuracy import Expected
from cases import Case, each

CASES = {
    "dense": Case(150, 270, heads=4, kv_heads=2, causal=True),
    "packed": cases.PACKED.but(dim=128),
}


@each("layout", cases.LAYOUTS)
@each("case", CASES)
def test_layouts(target, case, layout):
    inputs, options = case.build(target)
    out, _ = target.check_forward(*map(layout, inputs), **options)
    assert out.is_contiguous()


@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
def test_one_input_out_of_alignment(target, dtype, which):
    inputs, options = CASES["dense"].build(target, dtype)
    inputs = [cases.shifted(x, 1) if index == which else x for index, x in enumerate(inputs)]
    target.check_forward(*inputs, **options)


@pytest.mark.parametrize("dim", [40, 72, 104, 136, 200])
def test_memory_after_the_head_dim_is_not_read(target, dim):
    inputs, options = CASES["dense"].but(dim=dim).build(target)
    target.check_forward(*(cases.padded(x, -1, 256 - dim) for x in inputs), **options)


@each("axis", cases.BROADCAST_AXES)
def test_broadcast_keys_and_values(target, axis):
    (q, k, v), options = CASES["dense"].build(target)
    target.check_forward(q, cases.broadcast(k, axis), cases.broadcast(v, axis), **options)


@each("axis", cases.BROADCAST_AXES)
def test_broadcast_queries(target, axis):
    (q, k, v), options = CASES["dense"].build(target)
    target.check_forward(cases.broadcast(q, axis), k, v, **options)


def test_axes_of_size_one_may_have_any_stride(target):
    inputs, options = Case(1, 140, batch=1, heads=1).build(target)
    odd = [x.as_strided(x.shape, (3, 64 if x.shape[1] > 1 else 5, 7, 1)) for x in inputs]
    target.check_forward(*odd, **options)


def test_strided_index_lists(target):
    inputs, options = cases.OPTIONS["packed_offset_for_each"].build(target)
    for name in ("cu_seqlens_q", "cu_seqlens_k", "q_offset"):
        options[name] = options[name].repeat_interleave(3)[1::3]
    target.check_forward(*inputs, **options)


VIEWS = {
    **{
        name: lambda qkv, layout=layout: [layout(x.contiguous()) for x in qkv.unbind(2)]
        for name, layout in cases.ORDINARY_LAYOUTS.items()
    },
    "slices_of_qkv": lambda qkv: qkv.unbind(2),
    "shared_by_batch": lambda qkv: [cases.broadcast(x, 0) for x in qkv.unbind(2)],
    "shared_by_heads": lambda qkv: [cases.broadcast(x, 2) for x in qkv.unbind(2)],
}


@each("views", VIEWS)
def test_ordinary_views_take_no_copy_and_no_warning(target, views):
    q, k, v = views(target.randn(2, 250, 3, 8, 128))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = target.attention(q, k, v)
    Expected(q, k, v).check(out=out)
    if target.on_gpu:
        # The warning comes once in a process, so only memory shows a later copy.
        assert target.extra_gpu_bytes(lambda: target.attention(q, k, v)) < 1.5 * out.nbytes
