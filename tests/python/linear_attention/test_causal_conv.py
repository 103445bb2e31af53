"""The convolution before the delta rule, which the engine calls from C++."""

from itertools import accumulate, pairwise

import pytest
import torch
from accuracy import assert_all, assert_equal, assert_rounded

from fulmen import _core


def convolve(past, x, weight):
    """(out, state) of one sequence."""
    rows = torch.cat([past, x])
    taps = enumerate(weight.double().T)
    sums = sum(rows[j : j + len(x)].double() * tap for j, tap in taps)
    return torch.nn.functional.silu(sums), rows[len(x) :]


@pytest.mark.parametrize(("width", "channels"), [(4, 600), (3, 13), (2, 8)])
def test_packed_sequences_on_a_pool(target, dtype, width, channels):
    offsets = [*accumulate([1, 130, 0, 2, 64, 5], initial=70)]
    initial, final = [3, 0, 6, 5, -1, 7], [3, 0, 1, 5, 2, -1]
    x = target.randn(offsets[-1] + 2, channels + 4, dtype=dtype)[:, 4:]
    weight = target.randn(channels, width, dtype=torch.float32 if width == 3 else dtype)
    pool = target.randn(8, width - 1, channels, dtype=dtype)
    before, out = pool.clone(), target.full(x.shape, torch.nan, dtype)
    lists = {"cu_seqlens": offsets, "initial_slots": initial, "final_slots": final}
    tensors = {"x": x, "weight": weight, "initial_state": pool}
    tensors |= {name: target.ints(values) for name, values in lists.items()}
    _core.causal_conv_silu(tensors, {}, {"out": out, "state": pool})

    expected = before.clone()
    for (begin, end), source, slot in zip(pairwise(offsets), initial, final, strict=True):
        exact, state = convolve(before[source] * (source >= 0), x[begin:end], weight)
        assert_rounded("out", out[begin:end], exact)
        if slot >= 0:
            expected[slot] = state
    assert_equal("pool", pool, expected)
    assert_all("spare rows", torch.cat([out[:70], out[-2:]]), 0)


def test_a_batch_matches_torch(target):
    x, weight = target.randn(2, 70, 16), target.randn(16, 4)
    out = target.full(x.shape, torch.nan)
    _core.causal_conv_silu({"x": x, "weight": weight}, {}, {"out": out})
    sums = torch.conv1d(x.double().mT, weight.double()[:, None], padding=3, groups=16)
    assert_rounded("out", out, torch.nn.functional.silu(sums[..., :70].mT))


def test_bad_arguments():
    x = torch.zeros(1, 5, 8)
    good = {"x": x, "weight": torch.zeros(8, 4)}
    for change, message in [
        ({"weight": torch.zeros(8, 5)}, "weight has 5 taps; expected 2 to 4"),
        ({"weight": torch.zeros(7, 4)}, r"weight has shape \[7, 4\]"),
        ({"initial_state": torch.zeros(1, 4, 8)}, r"expected \[3, 8\], which is \[W - 1, C\]"),
        ({"initial_slots": torch.zeros(1, dtype=torch.int32)}, "initial_slots came alone"),
    ]:
        with pytest.raises(ValueError, match=message):
            _core.causal_conv_silu(good | change, {}, {"out": x.clone()})
    with pytest.raises(ValueError, match="out shares memory with x"):
        _core.causal_conv_silu(good, {}, {"out": x})
