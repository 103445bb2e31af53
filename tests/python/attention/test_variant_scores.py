"""Softcap, ALiBi and sinks, in dense and paged attention."""

import math

import cases
import paged
import pytest
import torch
from accuracy import assert_all, assert_equal, assert_rounded
from cases import Case, each
from variants import dropout_options, score_options

NAMES = ("softcap", "alibi_slopes", "sinks")
each_option = each("names", {name: (name,) for name in NAMES} | {"all": NAMES})
GROUPED = Case(110, 300, heads=4, kv_heads=2, dim=40)


@each_option
@each("case", {"full": GROUPED, "blind_rows": GROUPED.but(causal=True, q_offset=-30)})
def test_each_option(target, dtype, names, case):
    inputs, options = case.build(target, dtype)
    target.check_all(*inputs, **options, **score_options(target, 4, names))


CASES = [
    "narrow_window",
    "offset_after_all_keys",
    "offset_before_all_keys",
    "scale_negative_masked",
    "offset_for_each_window",
    "group_of_7",
    "packed_offset_for_each",
    "packed_spare_rows",
    "packed_no_sequence",
]


@each("case", {name: cases.OPTIONS[name] for name in CASES})
def test_with_the_plain_options(target, case):
    inputs, options = case.build(target, torch.bfloat16 if target.on_gpu else torch.float32)
    variant = score_options(target, case.heads)
    variant["alibi_slopes"] /= 2**36 if case.q_offset == 2**40 else 1
    variant["alibi_slopes"] /= 2**26 if case.batch == 3 else 1
    target.check_all(*inputs, **options, **variant)


@each("case", {"batched": GROUPED, "packed": Case((30, 0, 70), (90, 5, 70), heads=4)})
def test_slopes_for_each_sequence_and_narrow_sinks(target, dtype, case):
    inputs, options = case.build(target, dtype)
    sequences = 2 if case is GROUPED else 3
    slopes = target.randn(4, sequences, dtype=dtype).mT / 20
    target.check_all(
        *inputs, **options, alibi_slopes=slopes, sinks=target.randn(8, dtype=dtype)[::2]
    )


@pytest.mark.parametrize("softcap", [1e-3, 0.5, 4, 50.0, 1e6, 3e38])
def test_a_cap_of_any_size(target, dtype, softcap):
    inputs, options = GROUPED.but(scale=0.5).build(target, dtype)
    target.check_forward(*inputs, **options, softcap=softcap)


def test_softcap_tames_huge_scores(target):
    q = target.full((1, 3, 1, 64), 133120)
    v = target.randn_like(q)
    out, lse = target.attention(q, -q, v, softcap=30.0, return_lse=True)
    assert_rounded("out", out, v.double().mean(1, keepdim=True).expand(v.shape))
    assert_rounded("lse", lse, torch.full_like(lse, math.log(3) - 30, dtype=torch.float64))


@each("case", {"causal": Case(2, 1, causal=True), "no_keys": Case(2, 0)})
def test_a_row_with_no_key_has_its_sink_for_an_lse(target, case):
    inputs, options = case.build(target)
    sinks = torch.tensor([0.75, -300.0], device=target.device)
    results = target.check_all(*inputs, **options, sinks=sinks)
    assert_all("out", results["out"][:, 0], 0)
    assert_all("dq", results["dq"][:, 0], 0)
    assert_equal("lse", results["lse"][..., 0], sinks.expand(2, 2))


def test_extreme_sinks(target):
    inputs, options = GROUPED.but(causal=True, q_offset=-3).build(target)
    sinks = torch.tensor([-math.inf, -1e30, 200, 0], device=target.device)
    results = target.check_all(*inputs, **options, sinks=sinks)
    assert_equal("out", results["out"][:, :, :2], target.attention(*inputs, **options)[:, :, :2])


@each("case", {"no_batch": Case(3, 4, batch=0), "no_queries": Case(0, 4), "no_rows": Case(0, 0)})
def test_sinks_of_an_empty_call_have_no_gradient(target, case):
    inputs, _ = case.build(target)
    assert_all("dsinks", target.check_all(*inputs, **score_options(target, 2))["dsinks"], 0)


@each_option
@paged.each_batch
def test_paged(target, dtype, names, case):
    q, cache, options = case.but(dim=32).for_attention(target, dtype)
    paged.check_attention(target, q, cache, **options, **score_options(target, 4, names))


@each(
    "case", {"fp8": paged.MIXED.but(fp8=True, spare=(2, 3)), "long": paged.PagedCase(1, (9000, 0))}
)
def test_paged_with_other_options(target, case):
    q, cache, options = case.for_attention(target)
    options |= score_options(target, 4)
    options["alibi_slopes"] = torch.rand(len(case.lengths), 4, device=target.device) / 100
    paged.check_attention(target, q, cache, **options, window=(5000, 1), causal=False)


def test_paged_stays_batch_invariant(target):
    q, cache, options = paged.PagedCase(70, (700,)).for_attention(target)
    options |= score_options(target, 4) | {"batch_invariant": True}
    chunk, _ = paged.attend(target, q, cache, **options)
    alone, _ = paged.attend(target, q[:, -1:], cache, **options)
    paged.assert_same_bits("out", alone, chunk[:, -1:])


@each("option", {"softcap": "softcap", "bias": "bias", "both": "softcap bias"})
@each("dim", {"d64": 64, "d128": 128, "d256": 256, "d320": 320})
@each("causal", {"full": False, "causal": True})
def test_every_build_over_whole_tiles_and_grouped_heads(target, option, dim, causal):
    """Long enough for the steps that hide nothing, which take the kernels' fast paths."""
    inputs, _ = Case(520, 640, batch=1, heads=4, kv_heads=2, dim=dim).build(target)
    options = {"softcap": 2.0, "bias": target.randn(4, 520, 640)}
    target.check_all(*inputs, causal=causal, **{name: options[name] for name in option.split()})


@each("names", {"alibi": ("alibi_slopes",), "cap_and_alibi": NAMES[:2], "sinks": ("sinks",)})
@each("dim", {"d64": 64, "d128": 128, "d256": 256, "d320": 320})
def test_dropout_in_a_long_window(target, names, dim):
    case = Case(500, 1301, batch=1, heads=4, kv_heads=2, dim=dim, window=(777, 5))
    inputs, options = case.build(target)
    target.check_all(
        *inputs, **options, **score_options(target, 4, names), **dropout_options(target)
    )
