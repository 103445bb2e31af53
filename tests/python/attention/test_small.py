"""Tiny sequences, few queries and few keys: the small kernels, packed groups and split-KV."""

import math
import random

import pytest
import torch
from accuracy import assert_equal, assert_within
from cases import Case, causal_and_not, each, each_head_dim
from variants import dropout_options, random_mask, score_options

import fulmen

SHAPES = {
    "one token": Case(1, 1, batch=5, heads=3),
    "frames": Case(16, 16, batch=7, heads=4),
    "a window of 49": Case(49, 49, batch=3, heads=3),
    "tiny groups": Case(21, 21, batch=3, heads=14, kv_heads=2),
    "a decode step": Case(1, 3001, batch=1, heads=8, kv_heads=2),
    "drafts": Case(5, 2050, heads=7, kv_heads=1),
    "few queries": Case(40, 2500, batch=1),
    "few keys": Case(1500, 13, batch=1, heads=4, kv_heads=2),
    "few tiles": Case(200, 4200, batch=1, heads=2, kv_heads=1),
}
each_shape = each("case", SHAPES)


@pytest.mark.gpu
@each_shape
@each_head_dim
@causal_and_not
def test_every_head_dim(target, case, dim, causal):
    tensors, options = case.but(dim=dim, causal=causal).build(target, torch.float16)
    target.check_all(*tensors, **options)


@pytest.mark.gpu
@each_shape
@pytest.mark.parametrize("seed", range(6))
def test_with_score_modifiers(target, case, seed):
    dice = random.Random(f"{case} {seed}")
    case = case.but(
        dim=dice.choice((24, 64, 80, 160)),
        causal=dice.random() < 0.4,
        window=(dice.choice((None, None, 7, 900)), None),
    )
    (q, k, _), options = case.build(target)
    v = target.randn(*k.shape[:-1], dice.choice((case.dim, 40)))
    shape = [dice.choice((1, n, n)) for n in (case.batch, case.heads, case.q_len, case.k_len)]
    modifiers = [
        *({name: x} for name, x in score_options(target, case.heads).items()),
        dropout_options(target),
        {"bias": target.randn(*shape, dtype=dice.choice((torch.bfloat16, torch.float32)))},
        {"mask": random_mask(target, *shape)},
    ]
    for modifier in [modifiers[seed], *dice.sample(modifiers, dice.randint(0, 2))]:
        options |= modifier
    target.check_all(q, k, v, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 5])
def test_a_static_cache_that_is_padded_at_both_ends(target, q_len):
    tensors, _ = Case(q_len, 3000, batch=4, heads=8, kv_heads=2).build(target)
    key = torch.arange(3000, device=target.device)
    filled = [(0, 3000), (777, 2001), (0, 0), (2999, 3000)]
    mask = torch.stack([(key >= begin) & (key < end) for begin, end in filled])
    target.check_all(*tensors, mask=mask[:, None, None])


@pytest.mark.gpu
@each_shape
def test_stays_inside_its_buffers_and_repeats_its_bits(target, case, fences):
    tensors, options = case.but(dim=72, causal=True).build(target)
    dout = target.randn_like(tensors[0])
    first, second = (
        target.gradients(*tensors, dout, deterministic=True, **options) for _ in range(2)
    )
    fences()
    for name, a, b in zip(("dq", "dk", "dv"), first, second, strict=True):
        assert_equal(name, a, b)


@pytest.mark.parametrize("level", [None, -1e9, -1e8, -3e7])
@pytest.mark.parametrize(("q_len", "k_len"), [(64, 64), (300, 300), (3, 2100), (130, 2100)])
def test_a_row_under_a_huge_bias_still_has_probabilities_that_sum_to_one(
    target, dtype, level, q_len, k_len
):
    """Its LSE has no digits left for the logarithm of the sum, and may round either way."""
    (q, k, v), _ = Case(q_len, k_len, batch=1, heads=2, kv_heads=1).build(target, dtype)
    q[:, 2] = 0
    bias = target.full((q_len, k_len), 0.0, torch.float32 if level else dtype)
    bias[2] = level or torch.finfo(dtype).min
    dout = torch.zeros_like(q)
    dout[:, 2] = 1
    leaves = [x.requires_grad_() for x in (v, bias)]
    out, lse = target.attention(q, k, v, bias=bias, return_lse=True)
    dv, dbias = torch.autograd.grad((out, lse), leaves, (dout, dout[..., 0].mT.float()))

    step = max(torch.finfo(dtype).eps, 1e-5)
    mean = v.detach().double().mean(1, keepdim=True)
    assert_within("out", out[:, 2:3], mean.expand(1, 1, 2, -1), step)
    assert_within("dv", dv, torch.full_like(dv, 2 / k_len), 4 * step / k_len)
    exact = 2 * ((v.detach().double() - mean).sum(-1) + 1).flatten() / k_len
    assert_within("dbias", dbias[2], exact, 4 * step * exact.abs().max())


def test_a_huge_lse_over_more_keys_than_the_call_has_is_left_alone(target):
    """As in ring attention, where each call's probabilities add up to its share."""
    (q, k, v), _ = Case(20, 64, batch=1).build(target, torch.float16)
    q.zero_()
    bias = target.full((1, 64), -1000.0, torch.float16)
    out, lse = target.attention(q, k, v, bias=bias, return_lse=True)
    assert_within("lse", lse, torch.full_like(lse, math.log(64) - 1000), 1e-3)
    part = k[:, :16], v[:, :16]
    _, _, dv = fulmen.attention_backward(
        torch.ones_like(q), q, *part, out, lse, bias=bias[:, :16], backend=target.backend
    )
    assert_within("dv", dv, torch.full_like(dv, 20 / 64), 1e-3)
