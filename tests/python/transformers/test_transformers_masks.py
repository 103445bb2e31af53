"""Every rule for a mask gives what transformers' own dense mask does."""

import pytest
import torch
from accuracy import Expected
from drop_ins import assert_not_copied, kernel_calls
from transformers import masking_utils

from fulmen.transformers import _forward
from fulmen.transformers._forward import attention_forward
from fulmen.transformers._mask import make_mask
from fulmen.transformers._packing import block_mask, sequences_by_position

PREDICATES = {
    "causal": masking_utils.causal_mask_function,
    "all": masking_utils.bidirectional_mask_function,
    "behind": masking_utils.sliding_window_causal_mask_function(4),
    "around": masking_utils.sliding_window_bidirectional_mask_function(3),
}
PADDINGS = {
    "ones": ["111111111111"] * 3,
    "ends": ["000111111111", "000000000000", "011111111100"],
    "holes": ["110111110101", "111111111111", "011100001111"],
}
LAYER = torch.nn.Module()


def masks(target, predicate, padding=None, q_len=12, k_len=12, k_offset=0, q_offset=None):
    """Ours, and transformers' dense one."""
    real = padding and target.ints([list(map(int, row)) for row in PADDINGS[padding]]).bool()
    arguments = {
        "batch_size": 3,
        "q_length": q_len,
        "kv_length": k_len,
        "q_offset": 12 - q_len if q_offset is None else q_offset,
        "kv_offset": k_offset,
        "mask_function": predicate,
        "attention_mask": real,
        "allow_is_causal_skip": False,
        "device": target.device,
    }
    return make_mask(**arguments), masking_utils.sdpa_mask(**arguments)


def check(target, ours, dense, **keywords):
    q = target.randn(3, 4, dense.shape[2], 32).requires_grad_()
    k, v = (target.randn(3, 2, dense.shape[3], 32).requires_grad_() for _ in "kv")
    out, _ = attention_forward(LAYER, q, k, v, ours, **keywords)
    dout = target.randn_like(out)
    options = {"mask": dense, "bias": keywords.get("position_bias")}
    expected = Expected(*(x.transpose(1, 2) for x in (q, k, v)), dout, **options)
    expected.check(out=out)
    expected.check_gradients([x.transpose(1, 2) for x in torch.autograd.grad(out, (q, k, v), dout)])
    with torch.no_grad():
        expected.check(out=attention_forward(LAYER, q, k, v, ours, **keywords)[0])


def geometries(target):
    """Training, a chunk, a decode, a cache that has slid, and two steps of a static cache."""
    yield from ({}, {"q_len": 5}, {"q_len": 1}, {"q_len": 2, "k_len": 7, "k_offset": 5})
    for q_len in (1, 4):
        yield {"q_len": q_len, "k_len": 16, "q_offset": target.ints(12 - q_len).long()}


@pytest.mark.parametrize("padding", [None, "ends", "holes"])
@pytest.mark.parametrize("predicate", PREDICATES)
def test_padding_needs_no_mask_of_queries_by_keys(target, predicate, padding):
    for geometry in geometries(target):
        ours, dense = masks(target, PREDICATES[predicate], padding, **geometry)
        assert ours.rule.visible.shape[2] == 1 if padding else ours.rule.visible is None
        check(target, ours, dense)
        assert torch.equal(ours == 0, dense)


@pytest.mark.parametrize("predicate", PREDICATES)
@pytest.mark.parametrize("padding", [None, "ends"])
def test_packed_sequences(target, predicate, padding):
    numbers = target.ints([[0] * 12, [0] * 11 + [1], [0] + [1] * 7 + [2] * 4])
    packed = masking_utils.packed_sequence_mask_function(numbers)
    ours, dense = masks(target, masking_utils.and_masks(PREDICATES[predicate], packed), padding)
    assert ours.rule.sequences is numbers
    assert padding or ours.rule.cu_seqlens.tolist() == [0, 12, 23, 24, 25, 32, 36]
    check(target, ours, dense)
    check(target, ours, dense, position_bias=target.randn(1, 4, 12, 12))
    assert torch.equal(ours == 0, dense)


@pytest.mark.parametrize(
    ("positions", "real", "expected"),
    [
        ("012001", None, "000122"),
        ("001201", "111111", "011122"),
        ("001234", None, "011111"),
        ("001234", "111111", "000000"),
        ("000111", None, "000000"),
        ("000000", None, "000000"),
        ("001100", "111111", "000011"),
        ("110120", "001110", "000000"),
        ("010023", "110011", "000000"),
        ("011101", "110011", "000011"),
    ],
)
def test_only_a_fall_to_position_zero_starts_a_sequence(positions, real, expected):
    positions, expected = (torch.tensor([list(map(int, x))]) for x in (positions, expected))
    real = real and torch.tensor([[x == "1" for x in real]])
    assert torch.equal(sequences_by_position(positions, real), expected)


def test_a_rise_to_position_zero_starts_none():
    assert not sequences_by_position(torch.arange(-2, 4)[None], None).any()


@pytest.mark.parametrize(
    "starts", [[], [128, 640], [1, 900], range(0, 1000, 200), range(0, 1000, 7)]
)
def test_the_block_mask_of_packed_sequences(target, starts):
    tokens = torch.arange(1000, device=target.device)
    numbers = torch.bucketize(tokens, target.ints(list(starts)).long(), right=True)
    numbers = torch.stack([numbers, tokens // 260])
    real = torch.stack([(tokens % 301 > 0) & (tokens < 760), tokens > 140])
    q, k, v = target.randn(3, 2, 1000, 1, 8)
    for keys in (None, real):
        dense = (numbers[:, :, None] == numbers[:, None]) & (keys is None or keys[:, None])
        out = target.attention(q, k, v, mask=block_mask(numbers, keys))
        Expected(q, k, v, mask=dense[:, None]).check(out=out)


@pytest.mark.parametrize("padding", ["ends", "holes"])
def test_long_causal_rows_are_gathered_and_need_no_mask(target, monkeypatch, padding):
    monkeypatch.setattr(_forward, "_GATHER_FROM", 12)
    ours, dense = masks(target, PREDICATES["causal"], padding)
    rows = [
        [x == "1" or "1" not in row[i:] for i, x in enumerate(row)] for row in PADDINGS[padding]
    ]
    with kernel_calls() as calls:
        check(target, ours, dense & target.ints(rows).bool()[:, None, :, None])
    assert "mask" not in calls[0].args[0]


def test_other_masks_become_dense(target):
    causal, numbers = PREDICATES["causal"], target.ints([[0, 1, 0] * 4] * 3)
    for predicate, padding in (
        (masking_utils.or_masks(causal, lambda b, h, q, k: k < 5), "ends"),
        (masking_utils.and_masks(causal, lambda b, h, q, k: k % 2 == 0), None),
        (masking_utils.chunked_causal_mask_function(5, target.ints([0, 1, 2])), "holes"),
        (masking_utils.packed_sequence_mask_function(numbers), None),
        (lambda b, h, q, k: numbers[b, k] <= numbers[b, q], None),
        (lambda b, h, q, k: k <= q - 1, None),
        (lambda b, h, q, k: q <= k, None),
    ):
        check(target, *masks(target, predicate, padding))


def test_a_model_may_compute_with_the_mask_and_write_to_it(target):
    ours, dense = masks(target, PREDICATES["behind"], "holes")
    eager = torch.where(dense, 0, torch.finfo(torch.float32).min)
    for use in (
        lambda x: torch.cat([x, x], dim=-1),
        lambda x: eager + x,
        lambda x: 2 * x[:, 0],
        lambda x: x.to(torch.float64).squeeze(1),
    ):
        assert torch.equal(use(masks(target, PREDICATES["behind"], "holes")[0]), use(eager))
    ours[..., 0], dense[..., 0] = 0, True
    check(target, ours, dense)
    second = torch.arange(12, device=target.device) >= 9
    positions = torch.arange(12, device=target.device) - 9 * second
    check(target, ours, dense & (second[:, None] == second), position_ids=positions[None])


def test_without_a_mask_the_layer_decides(target):
    for predicate, keywords in (
        ("causal", {"is_causal": True}),
        ("all", {}),
        ("behind", {"is_causal": True, "sliding_window": 4}),
        ("around", {"is_causal": False, "sliding_window": 4}),
    ):
        check(target, None, masks(target, PREDICATES[predicate])[1], **keywords)


def test_padding_copies_neither_projections_nor_a_cache(target):
    ours, _ = masks(target, PREDICATES["causal"], "ends")
    projections = target.randn(3, 3, 12, 2, 32).transpose(2, 3)
    with kernel_calls() as calls:
        attention_forward(LAYER, *projections, ours)
        with torch.no_grad():
            cached = (projections[0], *projections[1:].contiguous())
            attention_forward(LAYER, *cached, ours)
    assert_not_copied(calls[0], projections)
    assert_not_copied(calls[1], cached)


def test_a_mask_moves_between_devices(cpu):
    ours, _ = masks(cpu, PREDICATES["causal"], "holes")
    moved = ours.to("meta")
    assert ours.to("cpu") is ours
    assert all(x.is_meta for x in (moved.rule.visible, moved.as_tensor()))


def test_errors(cpu):
    q, (ours, _) = cpu.randn(3, 2, 11, 32), masks(cpu, PREDICATES["causal"], "ends")
    for mask, keywords, error, message in (
        (ours, {}, ValueError, "12 queries and 12 keys; expected 11 and 11"),
        (torch.ones(3, 11), {}, ValueError, "expected rank 4"),
        (torch.ones(3, 1, 11, 11).long(), {}, TypeError, "expected bools or floats"),
        ([], {}, TypeError, "attention_mask has type list"),
        (None, {"head_mask": q}, ValueError, "does not support head_mask"),
    ):
        with pytest.raises(error, match=message):
            attention_forward(LAYER, q, q, q, mask, **keywords)
