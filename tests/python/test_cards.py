"""What the sm80 backend takes and refuses, by docs/gpus.md."""

import capabilities
import paged
import pytest
import torch
from capabilities import FP8, Gpu
from cases import Case

import fulmen

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
GPUS = {
    "H100": Gpu(90, 227),
    "A100": Gpu(80, 163),
    "RTX": Gpu(80, 99),
    "RTX with 64 KB": Gpu(80, 64),
    "Turing": Gpu(75, 64),
    "Volta": Gpu(70, 96),
}
BEFORE_AMPERE = {"Turing", "Volta"}
SMALL_SHARED = {"Turing", "RTX with 64 KB"}


def attend(target, dtype, dim=64, backward=False, masked=False, **options):
    q = target.randn(1, 130, 2, dim, dtype=FLOAT).to(dtype)
    if masked:
        blocks = torch.tensor([[True, False], [True, True]], device=q.device)
        options["mask"] = fulmen.BlockMask.from_blocks(blocks[None, None], 128)
    out = target.attention(q.requires_grad_(backward), q, q, **options)
    if backward:
        out.backward(out)


def attend_paged(target, dtype, dim=64, **options):
    q, cache, given = paged.SMALL.but(dim=dim).for_attention(target, dtype)
    paged.attend(target, q, cache, **given | options)


def multiply(target, dtype):
    a = target.full((64, 64), 1, FLOAT).to(dtype)
    fulmen.gemm(a, a.T, backend=target.backend)


def apply_fp4(target, dtype):
    x = target.full((64, 64), 1, dtype)
    fulmen.linear(x, fulmen.quantize(x, "mxfp4"), backend=target.backend)


def multiply_groups(target, dtype):
    x = target.full((1, 64, 64), 1, dtype)
    fulmen.grouped_gemm(x[0], x.mT, target.ints([64]), backend=target.backend)


def route(target, dtype):
    x, up = target.full((1, 64, 64), 1, dtype), target.full((1, 128, 64), 1, dtype)
    fulmen.mixture_of_experts(x[0], x[0, :, :1], up, x, top_k=1, backend=target.backend)


# A call, and the GPUs whose sm80 backend refuses it.
CALLS = [
    (attend, HALF, {"dim": 256}, set()),
    (attend, HALF, {"dim": 128, "softcap": 5.0}, set()),
    (attend, HALF, {"dim": 256, "dropout": 0.0, "k_scale": 1.0}, set()),
    (attend, HALF, {"dim": 136, "softcap": 5.0}, SMALL_SHARED),
    (attend, HALF, {"dim": 256, "k_scale": 2.0}, SMALL_SHARED),
    (attend, HALF, {"dim": 256, "masked": True}, SMALL_SHARED),
    (attend, HALF, {"dim": 256, "backward": True}, BEFORE_AMPERE | SMALL_SHARED),
    (attend, HALF, {"dim": 264}, BEFORE_AMPERE),
    (attend, HALF, {"dim": 264, "backward": True}, BEFORE_AMPERE | SMALL_SHARED),
    (attend, FP8, {}, set(GPUS)),
    (attend, BFLOAT, {}, BEFORE_AMPERE),
    (attend, FLOAT, {"dim": 264}, BEFORE_AMPERE),
    (attend_paged, HALF, {"dim": 256, "softcap": 5.0}, set()),
    (attend_paged, HALF, {"dim": 264}, BEFORE_AMPERE),
    (attend_paged, BFLOAT, {}, BEFORE_AMPERE),
    (attend_paged, FLOAT, {"dim": 264}, BEFORE_AMPERE),
    (multiply, FLOAT, {}, set()),
    (multiply, FP8, {}, set()),
    (multiply, torch.int8, {}, {"Volta"}),
    *((call, HALF, {}, set()) for call in (multiply, apply_fp4, multiply_groups, route)),
    *((call, BFLOAT, {}, BEFORE_AMPERE) for call in (multiply, apply_fp4, multiply_groups, route)),
]
every_call = pytest.mark.parametrize(
    ("call", "kind", "options", "refusing"),
    CALLS,
    ids=[f"{call.__name__}-{kind}-{options}" for call, kind, options, _ in CALLS],
)


@pytest.fixture(autouse=True)
def skips_by_capability():
    """Nothing is skipped here."""


@pytest.fixture
def needed(monkeypatch):
    """The capabilities that the calls so far have needed."""
    found = []
    capabilities.watch_calls(monkeypatch, lambda *call: found.extend(capabilities.needs(*call)))
    return found


@pytest.fixture
def older(target):
    if target.backend != "sm80":
        pytest.skip("sm90 refuses none of this")
    return target


@every_call
def test_the_table_is_the_manual_s(call, kind, options, refusing, cpu, needed):
    call(cpu, kind, **options)
    assert {name for name, gpu in GPUS.items() if not all(map(gpu.has, needed))} == refusing


@pytest.mark.gpu
@every_call
def test_a_call_is_refused_exactly_if_the_table_says_so(
    call, kind, options, refusing, older, needed
):
    refusal = ""
    try:
        call(older, kind, **options)
    except ValueError as error:
        refusal = str(error)
    if all(map(capabilities.present_gpu().has, needed)):
        assert refusal == ""
    else:
        assert "is beyond the sm80 backend here; it needs" in refusal


@pytest.mark.gpu
def test_every_card_takes_what_the_engine_needs(older):
    for dim in (32, 64, 96, 128, 192, 256):
        inputs, _ = Case(130, 200, dim=dim).build(older, torch.float16)
        older.check_forward(*inputs, causal=True)
        q, cache, options = paged.MIXED.but(dim=dim).for_attention(older, torch.float16)
        paged.check_attention(older, q, cache, **options)
    a, b = (older.full(shape, 2, torch.float16) for shape in ((200, 64), (64, 96)))
    assert (fulmen.gemm(a, b, backend="sm80") == 256).all()


@pytest.mark.gpu
def test_the_widest_backward_pass_fits_every_card_that_has_one(older):
    if not capabilities.present_gpu().has("the backward pass"):
        pytest.skip("sm80 lacks the backward pass here")
    inputs, _ = Case(130, 200, dim=256).build(older, torch.float16)
    older.check_backward(*inputs, causal=True)
    older.check_backward(*inputs, causal=True, deterministic=True)
