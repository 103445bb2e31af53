"""Boolean masks, block masks and the bias."""

import itertools
import math

import cases
import pytest
import torch
from accuracy import Expected, assert_all, assert_equal
from cases import Case, each
from variants import dropout_options, kept_by_dropout, random_mask, score_options, spread

from fulmen import BlockMask

CASE = Case(61, 290, heads=6, kv_heads=3, dim=24)
SCORES = (2, 6, 61, 290)
BROADCASTS = {
    "x".join(map(str, shape)): shape
    for shape in [*itertools.product(*((1, n) for n in SCORES)), SCORES[1:], SCORES[2:], SCORES[3:]]
}


@each("shape", BROADCASTS)
def test_every_broadcast(target, shape):
    inputs, _ = CASE.build(target, torch.bfloat16 if target.on_gpu else torch.float32)
    bias = target.randn(*shape, dtype=inputs[0].dtype)
    target.check_all(*inputs, bias=bias)
    target.check_all(*inputs, mask=random_mask(target, *shape, share=0.8))


@each("options", {"causal": {"causal": True}, "window": {"window": (70, 9), "q_offset": 100}})
@each("wide", {"own_dtype": False, "float32": True})
def test_mask_and_bias_with_a_window(target, dtype, options, wide):
    inputs, _ = CASE.build(target, dtype)
    bias = target.randn(*SCORES[1:], dtype=torch.float32 if wide else dtype)
    mask = random_mask(target, 2, 1, 61, 290)
    results = target.check_all(*inputs, bias=bias, mask=mask, **options)
    assert results["dbias"].dtype == bias.dtype


@pytest.mark.gpu
@pytest.mark.parametrize("planes", [(1, 1), (1, 6), (2, 1), (2, 6)], ids=str)
@each(
    "case",
    {
        "few_tiles": Case(130, 259, heads=6, kv_heads=3, dim=200),
        "many_tiles": Case(700, 1000, heads=6, kv_heads=2, dim=72, window=(300, 150)),
    },
)
def test_the_gradient_of_a_bias_of_several_tiles(target, dtype, case, planes):
    inputs, options = case.build(target, dtype)
    options["bias"] = target.randn(*planes, case.q_len, case.k_len, dtype=dtype)
    target.check_all(*inputs, **options)
    mask = random_mask(target, case.q_len, case.k_len)
    others = score_options(target, case.heads) | dropout_options(target)
    target.check_all(*inputs, mask=mask, **options, **others)


LAYOUTS = {
    "transposed": lambda x: cases.transposed(x, -1, -2),
    "every_second_key": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "shifted": lambda x: torch.cat([x[..., :3], x], -1)[..., 3:],
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
}


@each("layout", LAYOUTS)
def test_any_layout(target, layout):
    inputs, _ = CASE.build(target)
    mask = random_mask(target, *SCORES) & (torch.arange(290, device=target.device) % 200 > 70)
    target.check_all(*inputs, mask=layout(mask), bias=layout(target.randn(*SCORES)))


def test_rows_that_are_wholly_hidden(target, dtype):
    inputs, _ = CASE.build(target, dtype)
    mask, bias = random_mask(target, 61, 290), target.randn(61, 290, dtype=dtype)
    mask[:30], mask[40], bias[50], bias[51, :200] = False, False, -math.inf, -math.inf
    results = target.check_all(*inputs, mask=mask, bias=bias)
    rows = [*range(30), 40, 50]
    assert_all("lse", results["lse"][..., rows], -math.inf)
    for name in ("out", "dq"):
        assert_all(name, results[name][:, rows], 0)
    assert_all("dbias", results["dbias"][rows], 0)


def test_a_row_of_the_lowest_finite_bias(target, dtype):
    inputs = [x.requires_grad_() for x in CASE.build(target, dtype)[0]]
    bias = target.randn(61, 290, dtype=dtype)
    bias[7], bias[9, 100:] = (torch.finfo(dtype).min,) * 2
    out = target.attention(*inputs, bias=bias.requires_grad_())
    gradients = torch.autograd.grad(out, [*inputs, bias], target.randn_like(out))
    assert all(x.isfinite().all() for x in (out, *gradients))
    Expected(inputs[0][:, 8:], *inputs[1:], bias=bias[8:]).check(out=out[:, 8:])


def test_only_the_bias_needs_a_gradient(target):
    inputs, _ = CASE.build(target)
    bias = target.randn(6, 1, 290).requires_grad_()
    out = target.attention(*inputs, bias=bias)
    out.sum().backward()
    Expected(*inputs, torch.ones_like(out), bias=bias).check(dbias=bias.grad)


@each(
    "case",
    {
        "no_batch": Case(3, 4, batch=0),
        "no_keys": Case(3, 0),
        "no_heads": Case(3, 4, heads=0, kv_heads=1),
    },
)
def test_the_bias_of_an_empty_call_has_no_gradient(target, case):
    inputs, _ = case.build(target)
    bias = target.randn(3, case.k_len or 1).requires_grad_()
    target.attention(*inputs, bias=bias, mask=bias > 0).sum().backward()
    assert_all("dbias", bias.grad, 0)


@each(
    "shape",
    {
        name: BROADCASTS[name]
        for name in ("1x1x61x290", "1x6x61x290", "2x1x61x290", "290", "2x6x61x1")
    },
)
def test_bits_do_not_follow_the_thread_count(cpu, shape):
    shape = [{2: 4, 61: 200, 290: 600}.get(n, n) for n in shape]
    case = CASE.but(batch=4, q_len=200, k_len=600, window=(150, 40), q_offset=(400, -90, 0, 300))
    inputs, options = case.build(cpu, torch.float32)
    options |= {"bias": cpu.randn(*shape, dtype=torch.float32), "mask": random_mask(cpu, 200, 1)}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            leaves = [x.detach().requires_grad_() for x in (*inputs, options["bias"])]
            out = cpu.attention(*leaves[:3], **options | {"bias": leaves[3]})
            results.append((out, *torch.autograd.grad(out, leaves, inputs[0])))
    finally:
        torch.set_num_threads(before)
    for name, *pair in zip(("out", "dq", "dk", "dv", "dbias"), *results, strict=True):
        assert_equal(name, *pair)
    Expected(*inputs, inputs[0], **options).check(dbias=results[1][-1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 589, 587), (1, 589, 587), (4, 1, 587)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bias_with_unaligned_rows_that_a_large_batch_shares(target, shape, transposed):
    inputs, _ = Case(589, 587, batch=13, heads=4, dim=40).build(target)
    bias = target.randn(*shape)
    target.check_all(*inputs, bias=bias.mT.contiguous().mT if transposed else bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 72, 128])
@pytest.mark.parametrize("shape", [(1, 6, 650, 1000), (3, 1, 650, 1000), (3, 6, 1, 1000)], ids=str)
@each("options", {"all": {}, "window": {"window": (301, 70), "q_offset": -150}})
def test_an_aligned_bias_over_several_tiles(target, dim, shape, options):
    inputs, _ = Case(650, 997, batch=3, heads=6, kv_heads=2, dim=dim).build(target)
    bias = target.randn(*shape)
    bias[..., 997:] = math.nan
    target.check_all(*inputs, bias=bias[..., :997], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
def test_sequences_that_share_a_bias_get_the_same_bits(target, dim):
    """From L2, each block of the bias comes as soon as it may overwrite the one before."""
    inputs, _ = Case(600, 1024, batch=1, heads=8, kv_heads=8, dim=dim).build(target)
    alike = [x.repeat(48, 1, 1, 1) for x in inputs]
    out = target.attention(*alike, bias=target.randn(8, 600, 1024))
    assert_equal("out", out, out[:1].expand_as(out))


BLOCK_SIZES = {"128": (128, 128), "32x64": (32, 64), "7x13": (7, 13), "huge": (1000, 1000)}


def tiled_lengths(target):
    """Below these a dense mask may get a GPU's small kernels, whose last bits are their own."""
    return (520, 530) if target.on_gpu else (200, 290)


@each("size", BLOCK_SIZES)
def test_from_blocks(target, size):
    rows, keys = tiled_lengths(target)
    inputs, _ = CASE.but(q_len=rows, k_len=keys).build(target)
    blocks = random_mask(target, 6, math.ceil(rows / size[0]), math.ceil(keys / size[1]), share=0.4)
    mask = BlockMask.from_blocks(blocks, size)
    results = target.check_all(*inputs, mask=mask, causal=True)
    dense = spread(blocks, size, rows, keys)
    assert_equal("out", results["out"], target.attention(*inputs, mask=dense, causal=True))


@each("size", BLOCK_SIZES)
@pytest.mark.parametrize("shape", ["each_entry", "keys_only", "queries_only"])
def test_from_dense(target, size, shape):
    rows, keys = tiled_lengths(target)
    inputs, _ = CASE.but(q_len=rows, k_len=keys).build(target)
    shapes = {"each_entry": (2, 1, rows, keys), "keys_only": (1, keys), "queries_only": (rows, 1)}
    dense = random_mask(target, *shapes[shape])
    dense[..., :130, :130], dense[..., 100:, 128:] = True, False
    expected = target.attention(*inputs, mask=dense)
    masks = [BlockMask.from_dense(x, size) for x in (dense, dense.expand(2, 6, rows, keys))]
    assert masks[1].dense.untyped_storage().nbytes() == dense.nbytes
    dense.zero_()
    assert_equal("out", target.check_all(*inputs, mask=masks[0])["out"], expected)
    assert_equal("out", target.attention(*inputs, mask=masks[1]), expected)


def test_from_dense_tells_hidden_partial_and_full_blocks_apart():
    mask = BlockMask.from_dense(torch.ones(5, 7, dtype=torch.bool).tril(1), 2)
    assert mask.states.tolist() == [[2, 1, 0, 0], [2, 2, 1, 0], [2, 2, 2, 0]]


@each("form", {"dense": lambda x: x, "blocks": BlockMask.from_dense})
@pytest.mark.parametrize(("rows", "mask_rows"), [(100, 100), (3, 1), (600, 600)])
def test_hidden_tiles_are_not_read(target, form, rows, mask_rows):
    (q, k, v), _ = Case(rows, 1024).build(target)
    mask = torch.ones(mask_rows, 1024, dtype=torch.bool, device=target.device)
    mask[:, 256:768] = False
    options = {"mask": form(mask), "deterministic": True}
    expected = [target.attention(q, k, v, **options), *target.gradients(q, k, v, q, **options)]
    k[:, 256:768], v[:, 256:768] = math.nan, math.nan
    actual = [target.attention(q, k, v, **options), *target.gradients(q, k, v, q, **options)]
    for name, *pair in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_equal(name, *pair)


def test_mask_offsets_past_32_bits(target):
    (q, k, v), _ = Case(3, 200, batch=1).build(target)
    # Only the pages that are written take memory on the CPU.
    memory = torch.empty(2**32 + 200, dtype=torch.bool, device=target.device)
    mask = memory.as_strided((3, 200), (2**31, 1)).copy_(random_mask(target, 3, 200))
    target.check_all(q, k, v, mask=mask)


def test_blocks_and_dropout_over_more_than_2_to_the_32_scores(target):
    length = 2**16 + 2**10
    (q, k, v), _ = Case(length, length, batch=1, heads=1, dim=8).build(target)
    blocks = torch.eye(length // 128, dtype=torch.bool, device=target.device)
    options = dropout_options(target, 0.5)
    mask = BlockMask.from_blocks(blocks)
    last = [x[:, -128:] for x in (q, k, v)]
    Expected(*last).check(out=target.attention(q, k, v, mask=mask)[:, -128:])

    kept = kept_by_dropout(
        options["dropout_seed"], 0.5, [0], [0], *[range(length - 128, length)] * 2
    )
    powers = 2.0 ** (torch.arange(length, device=target.device) % 8)
    v = torch.diag(powers[:8]).repeat(length // 8, 1).to(v.dtype)[None, :, None]
    out = target.attention(q * 0, k, v, mask=mask, **options)[0, -128:, 0]
    counts = kept[0, 0].view(128, 16, 8).sum(1).to(out.device)
    assert_equal("out", out.float(), counts * powers[:8] / 64)


@each("form", {"dense": lambda x: x, "blocks": lambda x: BlockMask.from_dense(x, 16)})
def test_everything_at_once(target, dtype, form):
    (q, k, v), options = CASE.but(window=(200, 20), q_offset=(-30, 200)).build(target, dtype)
    options |= score_options(target, 6) | dropout_options(target)
    mask = random_mask(target, 2, 1, 61, 290).triu(-20).tril(220)
    bias = target.randn(*SCORES[1:], dtype=dtype)
    target.check_all(q, k, v[..., :10], mask=form(mask), bias=bias, **options)


@pytest.mark.gpu
@each("dim", {"d64": 64, "d128": 128, "d256": 256, "d320": 320})
@each("extra", {"alone": {}, "softcap": {"softcap": 3.0}, "same_bits": {"deterministic": True}})
def test_sparse_tiles_beyond_one_round_of_the_gpu(target, dim, extra):
    """Some tiles have no step at all, and heads of one group have different ones."""
    inputs, _ = Case(1500, 1400, batch=3, heads=12, kv_heads=6, dim=dim).build(target)
    blocks = random_mask(target, 3, 12, 12, 11, share=0.15)
    target.check_all(*inputs, mask=BlockMask.from_blocks(blocks), **extra)


@each("dim", {"d128": 128, "d256": 256})
def test_a_mask_over_few_keys_and_many_queries(target, dim):
    """A GPU cuts such tiles of keys into parts."""
    inputs, _ = Case(3000, 200, batch=1, heads=4, kv_heads=1, dim=dim).build(target)
    mask = random_mask(target, 4, 3000, 200)
    mask[:, 500:1900], mask[1] = False, False
    target.check_all(*inputs, mask=mask, **dropout_options(target))
