"""Masks stored as bits, FlexAttention's masks, and masks over packed sequences."""

import cases
import pytest
import torch
from accuracy import Expected, assert_equal
from cases import Case, each
from torch.nn.attention import flex_attention as flex
from variants import dropout_options, random_mask, score_options

import fulmen
from fulmen import BlockMask


def looked_up(dense, size=128):
    """A mask of [B, H, Sq, Sk] as bits."""
    return BlockMask.from_mask_mod(lambda *at: dense[at], *dense.shape, dense.device, size)


def patchy(target, *shape):
    """Has hidden, partial and full blocks."""
    dense = random_mask(target, *shape)
    dense[..., :130, :140], dense[..., 100:, 250:] = True, False
    return dense


def check(target, inputs, mask, dense, **options):
    __tracebackhide__ = True
    leaves = [x.detach().requires_grad_() for x in inputs]
    out, lse = target.attention(*leaves, mask=mask, return_lse=True, **options)
    dout = target.randn_like(out)
    expected = Expected(*inputs, dout, mask=dense, **options)
    expected.check(out=out, lse=lse)
    expected.check_gradients(torch.autograd.grad(out, leaves, dout))


SIZES = {"128": (128, 128), "16x96": (16, 96), "7x13": (7, 13), "huge": (500, 500)}


@each("size", SIZES)
def test_bits_mean_what_the_dense_mask_does(target, dtype, size):
    inputs, _ = Case(270, 400, heads=4, kv_heads=2, dim=24).build(target, dtype)
    dense = patchy(target, 2, 4, 270, 400)
    mask = looked_up(dense, size)
    assert torch.equal(mask.states, BlockMask.from_dense(dense, size).states)
    assert len(mask.bits) == (mask.states == 1).sum()
    check(target, inputs, mask, dense, window=(300, 50))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (900, 1500)}], ids=str)
@pytest.mark.parametrize("form", ["bits", "dense"])
def test_runs_of_full_blocks_end_at_gaps_partial_blocks_and_heads(target, dim, options, form):
    inputs, _ = Case(2300, 4500, batch=1, heads=2, kv_heads=1, dim=dim).build(
        target, torch.bfloat16
    )
    lots = torch.rand(1, 2, 18, 36, device=target.device)
    lots[..., :3, :] = lots[..., -3:] = 1
    lots = lots.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :2300, :4500]
    dense = (lots > 0.2) | (lots > 0.1) & random_mask(target, *lots.shape)
    check(target, inputs, looked_up(dense) if form == "bits" else dense, dense, **options)


def test_bits_with_a_bias_that_learns_and_all_else(target):
    inputs, _ = Case(150, 300, heads=4, kv_heads=2, dim=24).build(target)
    dense, bias = patchy(target, 1, 4, 150, 300), target.randn(150, 300).requires_grad_()
    options = score_options(target, 4) | dropout_options(target) | {"bias": bias}
    out = target.attention(*inputs, mask=looked_up(dense, 32), **options)
    out.backward(inputs[0])
    Expected(*inputs, inputs[0], mask=dense, **options).check(out=out, dbias=bias.grad)


PACKED_FORMS = {
    "dense": lambda x: (x, x),
    "key_padding": lambda x: (x[0, 0, -1], x[0, 0, -1]),
    "from_dense": lambda x: (BlockMask.from_dense(x, (16, 48)), x),
    "bits": lambda x: (looked_up(x), x),
}


@each("form", PACKED_FORMS)
@each("options", {"plain": {}, "causal": {"causal": True, "deterministic": True}})
def test_masks_count_packed_rows(target, dtype, form, options):
    case = Case((37, 0, 200, 5, 131), (90, 11, 203, 0, 131), heads=4, kv_heads=2, dim=24)
    inputs, packing = case.build(target, dtype)
    packing["cu_seqlens_q"][0], packing["cu_seqlens_k"][-1] = 3, 430  # Some rows are in none.
    check(target, inputs, *form(patchy(target, 1, 4, 373, 435).flip(-1)), **packing | options)


@pytest.mark.gpu
@each("dim", {"d64": 64, "d128": 128, "d256": 256, "d320": 320})
@each("form", {name: PACKED_FORMS[name] for name in ("dense", "bits")})
def test_packed_masks_in_every_kernel(target, dim, form):
    inputs, options = Case((700, 1, 333), (650, 300, 333), heads=4, kv_heads=1, dim=dim).build(
        target
    )
    check(target, inputs, *form(patchy(target, 1, 1, 1034, 1283).flip(-1)), **options)
    check(target, inputs, *form(patchy(target, 1, 4, 1034, 1283)), **options, softcap=2.0)


@pytest.mark.gpu
@each("offsets", cases.GARBAGE_OFFSETS)
def test_garbage_offsets_under_a_mask_reach_no_foreign_memory(target, offsets, fences):
    inputs, _ = Case((500,), (500,)).build(target)
    mask = looked_up(random_mask(target, 1, 1, 500, 500))
    for options in cases.garbage_options(target, offsets):
        target.gradients(*inputs, inputs[0], mask=mask, **options)
    fences()


def test_garbage_slots_reach_no_foreign_memory(target):
    inputs, _ = Case(40, 50).build(target)
    dense = random_mask(target, 1, 1, 40, 50)
    mask = looked_up(dense)
    for slot in (-5, 2**31 - 1):
        out = target.attention(*inputs, mask=mask._replace(slots=mask.slots.fill_(slot)))
        Expected(*inputs, mask=dense).check(out=out)


def documents(ids):
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)


def test_a_document_mask_grows_with_its_length_not_its_area(target):
    length = 2**17 if target.on_gpu else 2**13
    ids = torch.arange(length, device=target.device) // 1000
    mask = BlockMask.from_mask_mod(documents(ids), 4, 32, length, length, target.device)
    assert mask.states.shape[:2] == (1, 1)
    assert mask.bits.nbytes <= 64 * length
    assert mask.states.nbytes + mask.slots.nbytes == 5 * (length // 128) ** 2


@each("planes", {"shared": (None, None), "each": (2, 3)})
def test_flex_attentions_masks(target, planes):
    inputs, _ = Case(200, 330, heads=3, dim=16).build(target)
    prefix = target.ints([140, 7])

    def prefix_lm(b, h, i, j):
        return (j < prefix[b] + 20 * h) | (i >= j) if planes[0] else (j < 140) | (i >= j)

    mask = flex.create_block_mask(prefix_lm, *planes, 200, 330, target.device, (64, 32))
    check(target, inputs, mask, flex.create_mask(prefix_lm, 2, 3, 200, 330, target.device))


def test_lists_decide_whole_blocks_and_the_function_sees_the_real_head(target):
    inputs, _ = Case(32, 48, heads=3, dim=16).build(target)
    lists = [target.ints([[x]]) for x in ([1, 2], [[2, 0], [1, 0]], [1, 0], [[0, 1], [2, 2]])]

    def every_third(b, h, i, j):
        return (i + j + h) % 3 == 0

    mask = flex.BlockMask.from_kv_blocks(*lists, 16, every_third, (32, 48), compute_q_blocks=False)
    dense = flex.create_mask(every_third, 2, 3, 32, 48, target.device).clone()
    dense[..., :16, :16], dense[..., :16, 16:32], dense[..., 16:, 32:] = True, False, False
    check(target, inputs, mask, dense)


def test_a_function_is_called_with_scalars_only(cpu):
    inputs, _ = Case(20, 30).build(cpu)
    queries, keys = (torch.randint(3, (2, n)) for n in (20, 30))

    def same(b, h, i, j):
        return queries[b][i] == keys[b][j]

    mask = flex.create_block_mask(same, 2, None, 20, 30, "cpu")
    check(cpu, inputs, mask, (queries[:, :, None] == keys[:, None])[:, None])


def test_a_flex_mask_is_converted_again_only_when_it_changes(cpu, monkeypatch):
    (q, k, v), _ = Case(20, 20).build(cpu)
    state = {"ids": torch.arange(20) // 7, "reach": 9}

    def mask_mod(b, h, i, j):
        return documents(state["ids"])(b, h, i, j) & (i - j < state["reach"])

    mask = flex.create_block_mask(mask_mod, None, None, 20, 20, "cpu")
    conversions, convert = [], BlockMask.from_flex
    monkeypatch.setattr(BlockMask, "from_flex", lambda *x: conversions.append(x) or convert(*x))
    changes = [
        lambda: None,
        lambda: state["ids"].clamp_(max=1),
        lambda: state.update(ids=torch.arange(20) // 3),
        lambda: state.update(reach=2),
    ]
    for count, change in enumerate(changes, 1):
        change()
        expected = fulmen.attention(q, k, v, mask=flex.create_mask(mask_mod, 1, 1, 20, 20, "cpu"))
        for _ in range(2):
            assert_equal("out", fulmen.attention(q, k, v, mask=mask), expected)
        assert len(conversions) == count


def test_both_kinds_compile(cpu, fresh_compiler):
    inputs, _ = Case(40, 40).build(cpu)
    mask_mod = documents(torch.arange(40) // 15)
    theirs = flex.create_block_mask(mask_mod, None, None, 40, 40, "cpu", 8)
    compiled = torch.compile(fulmen.attention, fullgraph=True, backend="aot_eager")
    for mask in (theirs, BlockMask.from_flex(theirs)):
        assert_equal("out", compiled(*inputs, mask=mask), fulmen.attention(*inputs, mask=mask))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_program_with_both_kinds_and_a_quantised_weight_is_exported_and_saved(cpu, tmp_path):
    theirs = flex.create_block_mask(documents(torch.arange(40) // 15), 1, 1, 40, 40, "cpu", 8)

    class Layer(torch.nn.Module):
        def forward(self, x, mask, weight):
            x = fulmen.attention(x, x, x, mask=theirs)
            return fulmen.linear(fulmen.attention(x, x, x, mask=mask), weight)

    weight = fulmen.quantize(torch.randn(8, 32), "int4", 32)
    inputs = (torch.randn(1, 40, 2, 32), BlockMask.from_flex(theirs), weight)
    torch.export.save(torch.export.export(Layer(), inputs, strict=False), tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    assert_equal("out", loaded(*inputs), Layer()(*inputs))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_functions_tensors(target):
    inputs, _ = Case(100, 100).build(target)
    ids = torch.arange(100, device="cuda") // 30
    mask = flex.create_block_mask(documents(ids), None, None, 100, 100, "cuda")
    target.attention(*inputs, mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = target.attention(*inputs, mask=mask)
    ids.clamp_(max=1)
    graph.replay()
    assert_equal("out", out, target.attention(*inputs, mask=mask))


def test_masks_that_do_not_fit_are_refused(cpu):
    inputs, _ = Case(40, 50).build(cpu)
    mask = looked_up(random_mask(cpu, 1, 1, 40, 50), 16)
    faults = {
        "made for 40 queries and 49 keys": mask._replace(lengths=(40, 49)),
        "made for 41 queries": flex.create_block_mask(flex.noop_mask, 1, 1, 41, 50, "cpu"),
        "only one of slots and bits": mask._replace(slots=None),
        "slots has shape": mask._replace(slots=mask.slots[0]),
        r"bits has shape \[12, 8, 1\]": mask._replace(bits=mask.bits[:, :8]),
        "expected a contiguous": mask._replace(bits=mask.bits[::2]),
        "bits and a dense mask": mask._replace(dense=random_mask(cpu, 40, 50)),
    }
    for message, bad in faults.items():
        with pytest.raises(ValueError, match=f"^attention: .*{message}"):
            fulmen.attention(*inputs, mask=bad)
    with pytest.raises(TypeError, match="mask_mod returned int64"):
        BlockMask.from_mask_mod(lambda b, h, i, j: i - j, 1, 1, 4, 4)
    with pytest.raises(ValueError, match="from_mask_mod: Sk is 0"):
        BlockMask.from_mask_mod(flex.noop_mask, 1, 1, 4, 0)
