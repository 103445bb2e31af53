"""Gradients through merge_attention, and of sequences split into shards."""

import math
import os
import subprocess
import sys
from pathlib import Path

import cases
import pytest
import reference
import torch
from accuracy import Expected, assert_all, assert_equal, assert_rounded
from cases import Case, each

import fulmen

NAMES = ("dout_a", "dlse_a", "dout_b", "dlse_b")
SHARDS = [slice(start, start + 75) for start in range(0, 600, 75)]
SHARDED = {
    "causal": Case(600, 600, batch=1, heads=4, kv_heads=2, dim=128, window=(None, 0)),
    "window": Case(600, 600, batch=1, heads=2, dim=256, window=(200, 30)),
    "full": Case(600, 600, batch=2, heads=2),
}


def gradients_of(merge, partials, dout, dlse):
    inputs = [x.detach().requires_grad_() for x in partials]
    used = [pair for pair in zip(merge(*inputs), (dout, dlse), strict=True) if pair[1] is not None]
    outputs, seeds = zip(*used, strict=True)
    seeds = [seed.to(output.dtype) for output, seed in used]
    return torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def check(target, partials, with_dout=True, with_dlse=True):
    __tracebackhide__ = True
    merged, _ = fulmen.merge_attention(*partials)
    dout = target.randn_like(merged) if with_dout else None
    dlse = cases.random_lse(target, merged) if with_dlse else None
    actual = gradients_of(fulmen.merge_attention, partials, dout, dlse)
    exact = gradients_of(reference.merge, [x.double() for x in partials], dout, dlse)
    for name, gradient, expected in zip(NAMES, actual, exact, strict=True):
        assert_rounded(name, gradient, expected)


@each("shape", cases.MERGE_SHAPES)
def test_matches_the_formula(target, dtype, shape):
    check(target, cases.partials(target, shape, dtype, dtype))


@each("dtypes", cases.MERGE_DTYPES)
def test_float32_and_different_dtypes(target, dtypes):
    check(target, cases.partials(target, (2, 37, 3, 64), *dtypes))


@pytest.mark.parametrize("on_out", [True, False], ids=["out", "lse"])
def test_a_loss_on_one_result(target, on_out):
    check(target, cases.partials(target, (2, 37, 3, 64)), with_dout=on_out, with_dlse=not on_out)


@pytest.mark.parametrize("both_empty", [False, True])
def test_an_empty_side_gets_no_gradient(target, both_empty):
    out_a, lse_a, out_b, lse_b = partials = cases.partials(target, (2, 37, 3, 64))
    out_b.fill_(math.nan)
    lse_b.fill_(-math.inf)
    dout, dlse = target.randn_like(out_a), cases.random_lse(target, out_a)
    if both_empty:
        lse_a.fill_(-math.inf)
    dout_a, dlse_a, dout_b, dlse_b = gradients_of(fulmen.merge_attention, partials, dout, dlse)
    assert_equal("dout_a", dout_a, torch.zeros_like(dout) if both_empty else dout)
    assert_rounded("dlse_a", dlse_a, torch.zeros_like(dlse) if both_empty else dlse)
    assert_all("dout_b", dout_b, 0)
    assert_all("dlse_b", dlse_b, 0)


def attend_to_shards(target, q, k, v, first_row, window):
    options = {"window": window, "out_dtype": torch.float32, "return_lse": True}
    merged = None
    for keys in SHARDS:
        offset = first_row - keys.start
        part = target.attention(q, k[:, keys], v[:, keys], q_offset=offset, **options)
        merged = fulmen.merge_attention(*merged, *part) if merged else part
    return merged


@each("case", SHARDED)
def test_eight_shards_give_the_unsharded_gradients(target, case):
    (q, k, v), options = case.build(target)
    dout = target.randn_like(q)
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    for rows in SHARDS:
        merged = attend_to_shards(target, q[:, rows], k, v, rows.start, case.window)
        for keys in SHARDS:
            shares = target.attention_backward(
                *(dout[:, rows], q[:, rows], k[:, keys], v[:, keys], *merged),
                window=case.window,
                q_offset=rows.start - keys.start,
                out_dtype=torch.float32,
            )
            for total, share in zip((dq[:, rows], dk[:, keys], dv[:, keys]), shares, strict=True):
                total += share
    Expected(q, k, v, dout, **options).check(dq=dq, dk=dk, dv=dv)


@each("case", SHARDED)
def test_autograd_through_eight_merged_shards(target, case):
    inputs, options = case.build(target)
    dout, dlse = target.randn_like(inputs[0]).float(), cases.random_lse(target, inputs[0])
    merged = attend_to_shards(target, *(x.requires_grad_() for x in inputs), 0, case.window)
    gradients = torch.autograd.grad(merged, inputs, (dout, dlse))
    Expected(*inputs, dout, dlse, **options).check_gradients(gradients)


@pytest.mark.skipif(
    not torch.distributed.is_gloo_available(), reason="torch was built without Gloo"
)
def test_the_ring_example_on_two_processes(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "ring_attention.py"
    meeting = (tmp_path / "meeting").as_uri()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen(
            [sys.executable, example, "--device=cpu", "--length=300", f"--init-method={meeting}"],
            env=environment | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for output in outputs:
        errors = dict(item.split("=") for item in output.split() if "=" in item)
        assert errors.keys() == {"out", "dq", "dk", "dv"}
        assert all(float(error) < 2e-5 for error in errors.values()), output
