"""The variants under torch's compilers and autograd, and their errors."""

import math

import cases
import paged
import pytest
import torch
from accuracy import assert_equal
from bad_arguments import assert_refused, both_paths, given, good_arguments, one
from cases import Case, each
from operators import opcheck
from variants import dropout_options, random_mask, score_options

import fulmen
from fulmen import BlockMask

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def everything(target, q_len=20, k_len=50):
    (q, k, v), _ = Case(q_len, k_len, heads=4, kv_heads=2, dim=16).build(target)
    options = score_options(target, 4) | dropout_options(target)
    options["bias"] = target.randn(4, q_len, k_len).requires_grad_()
    options["sinks"].requires_grad_()
    options["mask"] = BlockMask.from_dense(random_mask(target, q_len, k_len), 8)
    options["k_scale"] = target.full((2,), 0.5, torch.float32)
    return [x.requires_grad_() for x in (q, k, v[..., :12].clone())], options


def results_of(function, inputs, options):
    out = function(*inputs, **options)
    return out, *torch.autograd.grad(out.sum(), [*inputs, options["bias"], options["sinks"]])


def test_compiles_once_for_all_lengths(cpu):
    compiled = torch.compile(fulmen.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, lengths in enumerate([(70, 50), (90, 150)]):
        inputs, options = everything(cpu, *lengths)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = results_of(compiled, inputs, options)
        for pair in zip(actual, results_of(fulmen.attention, inputs, options), strict=True):
            assert_equal("a result", *pair)


def test_masks_and_fp8_inputs_can_be_made_in_a_compiled_function(cpu):
    def attend(x, mask):
        x, scale = fulmen.quantize_heads(x)
        mask = BlockMask.from_dense(mask, 8)
        return fulmen.attention(x, x, x, mask=mask, q_scale=scale, k_scale=scale, v_scale=scale)

    arguments = cpu.randn(2, 20, 2, 16), random_mask(cpu, 20, 20)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_equal("out", compiled(*arguments), attend(*arguments))


def test_opcheck(cpu):
    inputs, keywords = everything(cpu)
    opcheck(fulmen.attention, *inputs, causal=True, **keywords)
    with torch.no_grad():
        out, lse = fulmen.attention(*inputs, return_lse=True, **keywords)
    inputs = [x.detach() for x in inputs]
    keywords |= {name: keywords[name].detach() for name in ("bias", "sinks")}
    opcheck(fulmen.attention_backward, cpu.randn_like(out), *inputs, out, lse, **keywords)


def test_paged_opcheck_and_compiling(cpu):
    q, cache, _ = paged.SMALL.for_attention(cpu)
    cache = [x.nan_to_num() for x in cache._replace(v_pages=cache.v_pages[..., :8])]
    keywords = score_options(cpu, 4)
    opcheck(fulmen.paged_attention, q, *cache, **keywords)
    compiled = torch.compile(fulmen.paged_attention, fullgraph=True, backend="aot_eager")
    assert_equal(
        "out", compiled(q, *cache, **keywords), fulmen.paged_attention(q, *cache, **keywords)
    )
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient, but sinks"):
        fulmen.paged_attention(q, *cache, sinks=keywords["sinks"].requires_grad_())


def test_attention_backward_gives_autograds_gradients_on_both_paths(cpu):
    inputs, options = everything(cpu)
    out, lse = fulmen.attention(*inputs, return_lse=True, **options)
    expected = torch.autograd.grad(out, inputs, out)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            actual = fulmen.attention_backward(out, *inputs, out, lse, **options)
        for pair in zip(actual, expected, strict=True):
            assert_equal("a gradient", *pair)


def test_autocast_leaves_the_bias_as_it_is(cpu):
    inputs, _ = cases.SMALL.build(cpu)
    bias = cpu.randn(70, 90, dtype=torch.float32)
    with torch.autocast("cpu"):
        out = fulmen.attention(*(x.float() for x in inputs), bias=bias)
    assert_equal("out", out, fulmen.attention(*inputs, bias=bias))


def test_gradients_that_do_not_exist_are_refused(cpu):
    inputs, options = everything(cpu)
    out = fulmen.attention(*inputs, **options)
    (dbias,) = torch.autograd.grad(out.sum(), options["bias"], create_graph=True)
    with pytest.raises(NotImplementedError, match=r"fulmen\.attention has no second derivative"):
        dbias.sum().backward()
    for name in ("alibi_slopes", "k_scale"):
        with pytest.raises(NotImplementedError, match=f"attention has no gradient for {name},"):
            fulmen.attention(*inputs, **options | {name: options[name].clone().requires_grad_()})


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


BAD = {
    "mask_type": (given(mask=[True]), TypeError, "mask has type list"),
    "mask_dtype": (
        given(mask=torch.ones(5, 6)),
        TypeError,
        "mask has dtype float32; expected bool",
    ),
    "mask_shape": (
        given(mask=bools(2, 5, 6)),
        ValueError,
        r"mask has shape \[2, 5, 6\].*\[2, 4, 5, 6\]",
    ),
    "mask_rank": (given(mask=bools(1, 1, 1, 5, 6)), ValueError, "mask has shape"),
    "blocks": (
        given(mask=BlockMask.from_blocks(bools(3, 2), 2)),
        ValueError,
        r"the block mask has shape \[3, 2\].*\[2, 4, 3, 3\]",
    ),
    "blocks_of_another_length": (
        given(mask=BlockMask.from_dense(bools(5, 7))),
        ValueError,
        "mask has shape",
    ),
    "bias_type": (given(bias=1.0), TypeError, "bias has type float"),
    "bias_dtype": (given(bias=bools(5, 6)), TypeError, "bias has dtype bool"),
    "bias_shape": (given(bias=torch.ones(6, 5)), ValueError, "bias has shape"),
    "softcap_type": (given(softcap="1"), TypeError, "softcap has type str"),
    "softcap_zero": (given(softcap=0), ValueError, "softcap is 0; expected a positive"),
    "softcap_negative": (given(softcap=-1.0), ValueError, "softcap is -1"),
    "softcap_infinite": (given(softcap=math.inf), ValueError, "softcap is inf"),
    "slopes": (given(alibi_slopes=torch.ones(2)), ValueError, r"alibi_slopes has shape \[2\]"),
    "sinks_shape": (given(sinks=torch.ones(2, 4)), ValueError, "sinks has shape"),
    "sinks_dtype": (given(sinks=torch.ones(4).double()), TypeError, "sinks has dtype float64"),
    "dropout_type": (given(dropout=None), TypeError, "dropout has type NoneType"),
    "dropout_range": (given(dropout=1.5), ValueError, "dropout is 1.5; expected a probability"),
    "dropout_nan": (given(dropout=math.nan), ValueError, "dropout is -?nan"),
    "seed": (
        given(dropout=0.1, dropout_seed=torch.ones(2).int()),
        ValueError,
        "dropout_seed has shape",
    ),
    "scale_number": (given(q_scale=0.0), ValueError, "q_scale is 0"),
    "scale_shape": (given(k_scale=torch.ones(4)), ValueError, r"k_scale has shape.*\[B, Hk\]"),
    "scale_value": (given(v_scale=torch.tensor([1.0, -2])), ValueError, "v_scale of head 1 is -2"),
    "value_dim": (one("v", lambda x: x.repeat(1, 1, 1, 33)), ValueError, "v has head dim 528"),
    "one_fp8": (one("q", lambda x: x.to(paged.FP8)), TypeError, "k has dtype bfloat16"),
}


@each("fault", BAD)
@both_paths
def test_bad_arguments(cpu, fault, path):
    assert_refused(good_arguments(cpu, Case(5, 6)), fault, path)


def test_packed_sequences_have_no_bias_and_no_mask_for_each(cpu):
    arguments = good_arguments(cpu, Case((2, 3), (4, 2)))
    with pytest.raises(ValueError, match="bias came with cu_seqlens"):
        fulmen.attention(**arguments, bias=torch.ones(6))
    with pytest.raises(ValueError, match=r"mask has shape \[2, 1, 5, 6\].*\[1, H, T, Tk\]"):
        fulmen.attention(**arguments, mask=bools(2, 1, 5, 6))


BAD_HELPERS = {
    "dtype": (lambda: BlockMask.from_dense(torch.ones(4, 4)), TypeError, "mask has dtype float32"),
    "rank": (lambda: BlockMask.from_blocks(bools(4)), ValueError, r"blocks has shape \[4\]"),
    "size": (lambda: BlockMask.from_blocks(bools(4, 4), 0), ValueError, "block_size is 0"),
    "size_type": (lambda: BlockMask.from_dense(bools(4, 4), 1.5), TypeError, "block_size has type"),
    "heads_rank": (lambda: fulmen.quantize_heads(torch.ones(4, 4)), ValueError, "x has shape"),
    "heads_dtype": (lambda: fulmen.quantize_heads(bools(4, 4, 4)), TypeError, "x has dtype bool"),
}


@each("fault", BAD_HELPERS)
def test_bad_arguments_of_the_helpers(fault):
    call, error, message = fault
    with pytest.raises(error, match=message):
        call()
