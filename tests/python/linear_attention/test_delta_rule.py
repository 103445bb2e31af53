"""The gated delta rule's values and gradients."""

from itertools import accumulate, pairwise

import pytest
import torch
from accuracy import assert_all, assert_equal, assert_within
from delta_rule import INPUTS, check, check_results, inputs, recurrence, results, states

import fulmen
from fulmen import _core

ON_POOLS = _core.gated_delta_rule  # Without the fixture that fills results with NaN.


def packed(target, lengths, before=0, after=0, **shape):
    offsets = [*accumulate(lengths, initial=before)]
    tensors = inputs(target, (offsets[-1] + after,), **shape)
    return tensors | {"initial_state": states(target, len(lengths), tensors)}, target.ints(offsets)


@pytest.mark.parametrize("length", [1, 7, 64, 150])
def test_lengths(target, dtype, length):
    tensors = inputs(target, (2, length), dtype=dtype)
    check(target, tensors | {"initial_state": states(target, 2, tensors)})


@pytest.mark.parametrize(
    ("key_heads", "heads", "dim", "value_dim"),
    [
        (1, 2, 128, 128),
        (1, 6, 64, 32),
        (3, 3, 8, 160),
        (2, 2, 1, 1),
        (1, 2, 19, 7),
        (1, 1, 256, 68),
    ],
)
def test_heads_and_dims(target, key_heads, heads, dim, value_dim):
    tensors = inputs(target, (1, 70), key_heads, heads, dim, value_dim)
    check(target, tensors | {"initial_state": states(target, 1, tensors)})


def test_the_widest_state(target):
    check(target, inputs(target, (1, 3), 1, 1, 256, 512, torch.float32))


def test_keys_as_they_come_and_a_scale(target, dtype):
    tensors = inputs(target, (1, 80), dtype=dtype)
    tensors["k"] = tensors["k"] / 7
    tensors["g"], tensors["beta"] = tensors["g"].to(dtype), tensors["beta"].float()
    check(target, tensors, normalize_qk=False, scale=-0.4)


def test_packed_sequences_with_empty_ones_and_spare_rows(target, dtype):
    tensors, offsets = packed(target, [0, 70, 1, 0, 9, 64, 8, 0], before=67, after=3, dtype=dtype)
    found = check(target, tensors, cu_seqlens=offsets)
    for name in ("out", *(f"d{x}" for x in INPUTS)):
        assert_all(name, torch.cat([found[name][:67], found[name][-3:]]), 0)
    assert_equal("state", found["state"][3], tensors["initial_state"][3])


def test_more_sequences_than_a_warp_has_lanes(target):
    tensors, offsets = packed(target, [1, 0, 2] * 15 + [66] + [0, 10] * 5, dim=8, value_dim=32)
    check(target, tensors, cu_seqlens=offsets)


@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens(target, tokens):
    tensors = inputs(target, tokens)
    initial = states(target, tokens[0], tensors).requires_grad_()
    out, state = fulmen.gated_delta_rule(
        **tensors, initial_state=initial, return_state=True, backend=target.backend
    )
    assert out.shape == tensors["v"].shape
    assert_equal("state", state, initial)
    assert_equal("dinitial_state", torch.autograd.grad(state, initial, initial)[0], initial)


def test_no_sequences(target):
    tensors = inputs(target, (20,))
    tensors["v"].requires_grad_()
    out = fulmen.gated_delta_rule(**tensors, cu_seqlens=target.ints([4]), backend=target.backend)
    assert_all("out", out, 0)
    assert_all("dv", torch.autograd.grad(out.sum(), tensors["v"])[0], 0)


@pytest.mark.parametrize("kind", ["always", "at times", "never"])
def test_strong_decay(target, dtype, kind):
    tensors = inputs(target, (1, 100), dtype=dtype)
    g = tensors["g"]
    if kind == "at times":
        g[:, 5], g[:, 40], g[:, 64], g[:, 90] = -torch.inf, -3e4, -200, -torch.inf
    else:
        g.copy_(g - 6 if kind == "always" else 0 * g)
    check(target, tensors | {"initial_state": states(target, 1, tensors)})


def test_keys_that_are_all_alike_and_beta_up_to_two(target, dtype):
    tensors = inputs(target, (1, 130), dtype=dtype)
    tensors["k"] = tensors["k"][:, :1] + tensors["k"] / 8
    tensors["beta"] = 2 * tensors["beta"]
    check(target, tensors)


def test_padding_of_zeros_leaves_the_state_alone(target):
    tensors = inputs(target, (1, 80))
    for name in INPUTS:
        tensors[name][:, 30:50] = 0
    check(target, tensors)


def test_128k_tokens(target):
    """Only a state's last tokens matter under decay, so a short recurrence checks a long call."""
    tensors = inputs(target, (1, 1 << 17), 1, 1, 16, 32)
    tensors["g"] = tensors["g"] - 0.2
    options = {"normalize_qk": True, "return_state": True, "backend": target.backend}
    out, state = fulmen.gated_delta_rule(**tensors, **options)
    tail = {name: x[:, -200:].double() for name, x in tensors.items()}
    exact = recurrence(**tail, normalize_qk=True)
    assert out.isfinite().all()
    assert_within("out", out[:, -50:], exact[0][:, -50:], 2**-6 * exact[0].abs().max())
    assert_within("state", state, exact[1], 2**-6 * exact[1].abs().max())


@pytest.mark.parametrize("start", [0, 1])
def test_views_of_one_projection(target, start):
    tensors = inputs(target, (2, 70))
    joined = torch.cat([tensors[x].flatten(2) for x in "qkv"], -1)
    joined = torch.nn.functional.pad(joined, (start, 8 - start))[..., start : start - 8]
    for name, view in zip("qkv", joined.split([64, 64, 384], -1), strict=True):
        tensors[name] = view.unflatten(2, tensors[name].shape[2:])
    tensors["g"] = tensors["g"].mT.contiguous().mT
    check(target, tensors | {"initial_state": states(target, 2, tensors).mT.contiguous().mT})


def test_nan_stays_in_its_sequence(target):
    tensors, offsets = packed(target, [30, 40, 30], before=2, after=2)
    options = {"cu_seqlens": offsets, "normalize_qk": True, "backend": target.backend}
    incoming = target.randn_like(tensors["v"]), target.randn_like(tensors["initial_state"])

    def run():
        function = lambda **x: fulmen.gated_delta_rule(**x, **options, return_state=True)  # noqa: E731
        return results(function, tensors, incoming)

    clean = run()
    for name in INPUTS:
        tensors[name][:2] = tensors[name][32:72] = tensors[name][-2:] = torch.nan
    for name, result in run().items():
        kept = [0, 2] if "state" in name else [*range(32), *range(72, 104)]
        assert_equal(name, result[kept], clean[name][kept])


def test_batch_invariance(target, dtype):
    tensors, offsets = packed(target, [3, 100, 20], dtype=dtype)
    whole = check(target, tensors, backward=False, batch_invariant=True, cu_seqlens=offsets)
    options = {"normalize_qk": True, "batch_invariant": True, "backend": target.backend}
    state = tensors["initial_state"][1:2]
    for begin, end in pairwise([3, 4, 15, 102, 103]):
        piece = [tensors[x][None, begin:end] for x in INPUTS]
        out, state = fulmen.gated_delta_rule(
            *piece, initial_state=state, return_state=True, **options
        )
        assert_equal("out", out[0], whole["out"][begin:end])
    assert_equal("state", state[0], whole["state"][1])


@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [70, 1, 20, 2]])
def test_a_pool_of_states_and_fused_gates(target, lengths):
    """As the engine calls it: in place, from zeros, from a snapshot, and as padding."""
    tensors, offsets = packed(target, lengths)
    pool = states(target, 6, tensors)
    before = pool.clone()
    log_rate, bias = target.randn(2, 4, dtype=torch.float32) - 1
    raw = {x: target.randn_like(tensors["beta"]) for x in ("g", "beta")}
    out = target.full(tensors["v"].shape, torch.nan)
    slots = {"initial_slots": target.ints([4, -1, 0, 9]), "final_slots": target.ints([4, 2, 1, -1])}
    extras = {"initial_state": pool, "cu_seqlens": offsets, "log_rate": log_rate, "gate_bias": bias}
    options = {"normalize_qk": True, "backend": target.backend}
    ON_POOLS(tensors | raw | slots | extras, options, {"out": out, "state": pool})

    assert_equal("other states", pool[[0, 3, 5]], before[[0, 3, 5]])
    tensors["g"] = -log_rate.exp() * torch.nn.functional.softplus(raw["g"] + bias)
    tensors["beta"] = raw["beta"].float().sigmoid()
    tensors["initial_state"] = torch.stack([before[4], 0 * before[0], before[0], 0 * before[0]])
    check_results({"out": out}, tensors, normalize_qk=True, cu_seqlens=offsets)
    tensors["initial_state"] = tensors["initial_state"][:3]
    check_results({"state": pool[[4, 2, 1]]}, tensors, normalize_qk=True, cu_seqlens=offsets[:4])
