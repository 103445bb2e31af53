"""fulmen.scaled_dot_product_attention, and Fulmen behind torch's own."""

import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import Expected, assert_equal, assert_rounded
from drop_ins import assert_not_copied, check_against, kernel_calls
from torch.nn import attention as torch_attention

import fulmen

sdpa = fulmen.scaled_dot_product_attention


def heads_first(function, **options):
    def call(*tensors):
        return function(*(x.transpose(1, 2) for x in tensors), **options).transpose(1, 2)

    return call


def check_against_torch(*tensors, **options):
    """For float32 tensors, whose gradients are checked too."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    wide = [x.double() if x.requires_grad else x for x in leaves]
    out, exact = sdpa(*leaves, **options), F.scaled_dot_product_attention(*wide, **options)
    assert_rounded("out", out, exact)
    dout = torch.randn_like(out)
    leaves = [x for x in leaves if x.requires_grad]
    gradients = (torch.autograd.grad(x, leaves, dout.to(x.dtype)) for x in (out, exact))
    for actual, expected in zip(*gradients, strict=True):
        assert_rounded("gradient", actual, expected)


@pytest.mark.parametrize(("q_len", "k_len"), [(40, 40), (7, 40), (40, 7), (1, 9)])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_causal_is_aligned_at_the_top_left(target, dtype, q_len, k_len, kv_heads):
    q = target.randn(2, 4, q_len, 32, dtype=dtype).transpose(1, 2)
    k, v = target.randn(2, 2, kv_heads, k_len, 32, dtype=dtype).transpose(2, 3)
    call = heads_first(sdpa, is_causal=True, scale=0.3, enable_gqa=True)
    check_against({"causal": True, "q_offset": 0, "scale": 0.3}, call, q, k, v)


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "v_axes", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), False),
        ((2, 3, 4), (3, 1), (2, 1, 4), False),
        ((1, 1), (2, 4), (4,), False),
        ((2, 4), (), (), False),
        ((0, 4), (0, 4), (0, 4), False),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), True),
        ((2, 6), (2, 2), (2, 3), True),
        ((6,), (1,), (3,), True),
    ],
)
def test_leading_axes(cpu, q_axes, k_axes, v_axes, enable_gqa):
    q, k, v = torch.randn(*q_axes, 5, 16), torch.randn(*k_axes, 9, 16), torch.randn(*v_axes, 9, 8)
    check_against_torch(q, k, v, enable_gqa=enable_gqa)


def test_an_empty_batch_without_heads_takes_a_mask(cpu):
    check_against_torch(*torch.randn(3, 0, 5, 8), torch.rand(5, 5) < 0.5)


def test_numbers_may_be_constant_tensors(cpu):
    inputs = torch.randn(3, 2, 5, 8)
    check_against_torch(*inputs, scale=torch.tensor(0.25), dropout_p=torch.tensor(0.0))
    with pytest.raises(TypeError, match="scale has type Tensor"):
        sdpa(*inputs, scale=torch.tensor(0.25, requires_grad=True))


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("shape", [(5, 9), (1, 9), (4, 5, 9), (3, 1, 1, 9), (2, 1, 4, 5, 9)])
def test_masks(cpu, boolean, shape):
    q, (k, v) = torch.randn(2, 3, 4, 5, 16), torch.randn(2, 2, 3, 4, 9, 16)
    mask = torch.randn(shape)
    check_against_torch(q, k, v, mask > -0.5 if boolean else mask)


def test_a_row_that_sees_no_key_is_zero(target, dtype):
    q, k, v = target.randn(3, 2, 6, 2, 32, dtype=dtype)
    mask = torch.ones(6, 6, dtype=torch.bool, device=target.device).tril(-2)
    bias = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
    for attn_mask in (mask, bias):
        check_against({"mask": mask}, heads_first(sdpa, attn_mask=attn_mask), q, k, v)


def test_torchs_causal_biases_need_no_mask(target):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, (k, v) = target.randn(2, 5, 2, 32), target.randn(2, 2, 9, 2, 32)
    for make, q_offset in ((causal_upper_left, 0), (causal_lower_right, 4)):
        call = heads_first(sdpa, attn_mask=make(5, 9))
        check_against({"causal": True, "q_offset": q_offset}, call, q, k, v)
        with pytest.raises(ValueError, match=r"attn_mask is \[5, 8\]; expected \[5, 9\]"):
            heads_first(sdpa, attn_mask=make(5, 8))(q, k, v)


def test_dropout(target):
    q = target.full((1, 2, 64, 64), 0)
    identity = torch.eye(64).to(q).expand_as(q)
    weights = sdpa(q, q, identity, None, 0.5)
    assert weights.unique().tolist() == [0, 2 / 64]
    assert 0.45 < (weights == 0).float().mean() < 0.55


def test_inputs_are_not_copied_and_the_result_is_laid_out_as_they_are(target):
    for inputs in (target.randn(3, 2, 4, 9, 32), target.randn(3, 2, 9, 4, 32).transpose(2, 3)):
        with kernel_calls() as calls:
            out = sdpa(*inputs)
        assert_not_copied(calls[0], inputs)
        assert out.stride() == inputs[0].stride()


def test_compiles_to_one_graph(target, fresh_compiler):
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    q, (k, v) = target.randn(2, 4, 9, 32), target.randn(2, 2, 2, 9, 32)
    options = {"is_causal": True, "enable_gqa": True}
    assert_equal("out", compiled(q, k, v, **options), sdpa(q, k, v, **options))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query has type NoneType"),
        ({"key": torch.ones(8)}, ValueError, r"key is \[8\]"),
        ({"key": torch.ones(2, 2, 5, 8)}, ValueError, "enable_gqa"),
        ({"key": torch.ones(2, 3, 5, 8), "enable_gqa": True}, ValueError, "heads that divide"),
        ({"value": torch.ones(3, 4, 5, 8)}, ValueError, "axes that broadcast"),
        ({"attn_mask": torch.ones(5, 5), "is_causal": True}, ValueError, "expected only one"),
        ({"attn_mask": torch.ones(5, 5).long()}, TypeError, "bools or floats"),
        ({"attn_mask": torch.ones(5, 4)}, ValueError, r"broadcasts to \[2, 4, 5, 5\]"),
        ({"attn_mask": torch.ones(1, 1, 1, 5, 5)}, ValueError, "broadcasts to"),
        ({"is_causal": 1}, TypeError, "is_causal has type int"),
        ({"dropout_p": -0.1}, ValueError, "dropout"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 4, 5, 8)) | change)


@pytest.fixture
def activated():
    if not hasattr(torch_attention, "restore_flash_attention_impl"):
        pytest.skip("this torch has no registry of flash attention implementations")
    fulmen.register_flash_attention_impl()
    torch_attention.activate_flash_attention_impl("fulmen")
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.FLASH_ATTENTION):
        yield
    torch_attention.restore_flash_attention_impl()


@pytest.mark.parametrize(("is_causal", "k_len"), [(True, 20), (False, 33)])
def test_torchs_sdpa_runs_on_fulmen_once_activated(target, dtype, activated, is_causal, k_len):
    if target.on_gpu and dtype == torch.float32:
        pytest.skip("torch never picks its flash backend for float32 on a GPU")
    q = target.randn(2, 4, 20, 32, dtype=dtype).transpose(1, 2)
    k, v = target.randn(2, 2, k_len, 2, 32, dtype=dtype)
    call = heads_first(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    with kernel_calls() as forward, kernel_calls("attention_backward") as backward:
        check_against({"causal": is_causal}, call, q, k, v)
    assert len(forward) == len(backward) == 1


def test_torchs_cpu_operator_keeps_its_alignment_and_its_mask(cpu, activated):
    q, (k, v) = cpu.randn(2, 5, 2, 32), cpu.randn(2, 2, 9, 2, 32)
    mask = torch.rand(5, 9) > 0.3
    for ours, theirs in (
        ({"causal": True, "q_offset": 0}, {"is_causal": True}),
        ({"mask": mask}, {"attn_mask": mask}),
    ):
        check_against(ours, heads_first(F.scaled_dot_product_attention, **theirs), q, k, v)


def test_torchs_gpu_operators(target, activated):
    def batched(*tensors):
        return torch.ops.aten._scaled_dot_product_flash_attention(*tensors, is_causal=True)[0]

    def packed(*tensors):
        arguments = (*tensors, starts, starts, 9, 9, 0.0, False, False)
        window = {"window_size_left": 2, "window_size_right": -1}
        return torch.ops.aten._flash_attention_forward(*arguments, **window)[0]

    q, (k, v) = target.randn(2, 5, 2, 32), target.randn(2, 2, 9, 2, 32)
    check_against({"causal": True}, heads_first(batched), q, k, v)
    starts = target.ints([0, 9, 12])
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "window": (2, None)}
    check_against(options, packed, *target.randn(3, 12, 2, 32))


def test_torchs_operator_over_pages(target, activated):
    q, (k, v) = target.randn(3, 2, 32), target.randn(2, 2, 16, 2, 32)
    arguments = (q, k, v, target.ints([0, 3]), None, 3, 20, 0.0, True, False)
    lengths, table = target.ints([20]), target.ints([[1, 0]])
    operator = torch.ops.aten._flash_attention_forward
    if "block_table" not in str(operator.default._schema):
        pytest.skip("this torch's operator takes no pages")
    out = operator(*arguments, seqused_k=lengths, block_table=table)[0]
    keys, values = (x.flip(0).flatten(0, 1)[None, :20] for x in (k, v))
    Expected(q[None], keys, values, causal=True).check(out=out[None])
    with pytest.raises(NotImplementedError, match="seqused_k and block_table"):
        operator(*arguments, seqused_k=lengths)


def test_torchs_backward_pass_drops_what_its_forward_pass_did(target, activated):
    q = target.full((1, 1, 32, 32), 0)
    identity = torch.eye(32).to(q).expand_as(q).requires_grad_()
    weights = torch.ops.aten._scaled_dot_product_flash_attention(q, q, identity, 0.5)[0]
    (dv,) = torch.autograd.grad(weights, identity, identity.detach())
    assert (weights == 0).any()
    assert_equal("dv", dv, weights.mT)


def test_registering_changes_nothing_and_restoring_undoes_activation(cpu, activated):
    q = cpu.randn(1, 2, 5, 32)
    torch_attention.restore_flash_attention_impl()
    fulmen.register_flash_attention_impl()
    with kernel_calls() as calls:
        F.scaled_dot_product_attention(q, q, q)
    assert not calls
    assert "fulmen" in torch_attention.list_flash_attention_impls()
