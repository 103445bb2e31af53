"""Dropout, and how it follows torch's generator."""

import cases
import pytest
import torch
from accuracy import Expected, assert_all, assert_equal
from cases import Case, each
from torch.utils.checkpoint import checkpoint
from variants import dropout_options

import fulmen

CASES = {
    "full": Case(70, 300, heads=4, kv_heads=2, dim=32),
    "window": Case(130, 300, dim=72, window=(45, 3)),
    "packed": Case((5, 0, 100, 33), (40, 7, 100, 270), causal=True, dim=16, spare=(3, 2)),
}


@each("case", CASES)
def test_against_the_reference(target, dtype, case):
    inputs, options = case.build(target, dtype)
    target.check_all(*inputs, **options, **dropout_options(target))


def kept_weights(target, probability):
    """[2, 4, 256, 256], read off an output whose values are the identity."""
    q = target.full((2, 256, 4, 256), 0)
    v = torch.eye(256, dtype=q.dtype, device=q.device)[None, :, None].expand(q.shape)
    return target.attention(q, q, v, dropout=probability).transpose(1, 2) != 0


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_weights_are_dropped_at_the_rate_and_independently(target, probability):
    kept = kept_weights(target, probability).double()
    noise = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    five_sigma = 5 * (2 / noise.numel()) ** 0.5
    assert noise.mean().abs() < five_sigma
    for axis, shift in [(0, 1), (1, 1), *((a, s) for a in (2, 3) for s in (1, 8, 16, 32))]:
        assert (noise * noise.roll(shift, axis)).mean().abs() < five_sigma, (axis, shift)


def test_it_follows_the_generator(target):
    torch.manual_seed(5)
    first, second = (kept_weights(target, 0.5) for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(kept_weights(target, 0.5), first)
    assert 0.49 < (first == second).double().mean() < 0.51


def test_no_dropout_draws_nothing_and_full_dropout_leaves_nothing(target):
    inputs, _ = cases.SMALL.build(target)
    torch.manual_seed(1)
    out, lse = target.attention(*inputs, dropout=0, softcap=None, return_lse=True)
    after = target.randn(4)
    torch.manual_seed(1)
    assert_equal("the next draw", after, target.randn(4))
    dropped, same_lse = target.attention(*inputs, dropout=1, return_lse=True)
    assert out.any()
    assert_all("out", dropped, 0)
    # A call without dropout may get other tiles, and so sum in another order.
    assert_equal("lse", same_lse, target.attention(*inputs, dropout=0.5, return_lse=True)[1])
    for given in (lse, same_lse):
        Expected(*inputs).check(lse=given)


def test_attention_backward_takes_the_seed(target):
    inputs, options = cases.SMALL.build(target)
    options |= dropout_options(target)
    out, lse = target.attention(*inputs, return_lse=True, **options)
    dout = target.randn_like(out)
    gradients = target.attention_backward(dout, *inputs, out, lse, **options)
    Expected(*inputs, dout, **options).check_gradients(gradients)
    with pytest.raises(ValueError, match="attention_backward: dropout came without dropout_seed"):
        target.attention_backward(dout, *inputs, out, lse, dropout=0.3)


def attend(q, k, v):
    return fulmen.attention(q, k, v, dropout=0.4, deterministic=True)


def checkpointed(reentrant):
    return lambda *inputs: checkpoint(attend, *inputs, use_reentrant=reentrant)


WRAPPERS = {
    "reentrant": lambda: checkpointed(True),
    "checkpoint": lambda: checkpointed(False),
    "compiled": lambda: torch.compile(attend, fullgraph=True, backend="aot_eager"),
}


@each("wrap", WRAPPERS)
@pytest.mark.usefixtures("fresh_compiler")
def test_checkpointing_and_compiling_drop_the_same_weights(target, wrap):
    tensors, _ = cases.SMALL.build(target)
    results = []
    for function in (attend, wrap()):
        torch.manual_seed(3)
        inputs = [x.detach().requires_grad_() for x in tensors]
        out = function(*inputs)
        target.randn(5)
        out.backward(tensors[0])
        results.append([out, *(x.grad for x in inputs)])
    for name, *pair in zip(("out", "dq", "dk", "dv"), *results, strict=True):
        assert_equal(name, *pair)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_checkpoint_drops_the_same_weights_in_both_passes(target):
    """On a GPU torch gives it a generator of its own, so its weights aren't the eager call's."""
    function = torch.compile(checkpointed(False), fullgraph=True, backend="aot_eager")
    q = target.full((2, 64, 4, 64), 0)
    v = torch.eye(64, dtype=q.dtype, device=q.device)[None, :, None].expand(q.shape)
    weights = function(q, q, leaf := v.clone().requires_grad_())
    weights.backward(v)
    assert 0.35 < (weights == 0).double().mean() < 0.45
    assert torch.equal(leaf.grad.transpose(1, 3) == 0, weights == 0)
