"""flash_attn's functions without a cache, and its padding helpers."""

import inspect
import math

import pytest
import torch
from accuracy import Expected, assert_all, assert_equal, assert_rounded
from drop_ins import assert_not_copied, check_against, kernel_calls

from fulmen.compat import flash_attn as fa
from fulmen.compat.flash_attn import bert_padding

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    words = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(words) == SIGNATURES[name]
    assert getattr(fa.flash_attn_interface, name) is getattr(fa, name)


@pytest.mark.parametrize(
    ("q_len", "k_len", "theirs", "ours"),
    [
        (9, 33, {}, {}),
        (9, 33, {"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        (33, 9, {"causal": True, "deterministic": True}, {"causal": True}),
        (20, 33, {"window_size": (4, 2)}, {"window": (4, 2)}),
        (20, 33, {"window_size": (-1, 0)}, {"causal": True}),
        (20, 33, {"window_size": (4, 2), "causal": True}, {"window": (4, 0)}),
        (33, 9, {"window_size": (-1, 9)}, {}),
    ],
)
def test_masks(target, dtype, q_len, k_len, theirs, ours):
    q = target.randn(2, q_len, 4, 32, dtype=dtype)
    k, v = target.randn(2, 2, k_len, 2, 32, dtype=dtype)
    check_against(ours, lambda *inputs: fa.flash_attn_func(*inputs, **theirs), q, k, v)


def check_all_six(target, tail, options):
    def stack(*tensors):
        return torch.stack(tensors, -3)

    for call in (
        lambda q, k, v: fa.flash_attn_func(q, k, v, *tail),
        lambda q, k, v: fa.flash_attn_kvpacked_func(q, stack(k, v), *tail),
        lambda q, k, v: fa.flash_attn_qkvpacked_func(stack(q, k, v), *tail),
    ):
        check_against(options, call, *target.randn(3, 3, 12, 2, 32))
    at = target.ints([0, 11, 11, 20])
    for call in (
        lambda q, k, v: fa.flash_attn_varlen_func(q, k, v, at, at, 11, 11, *tail),
        lambda q, k, v: fa.flash_attn_varlen_kvpacked_func(q, stack(k, v), at, at, 11, 11, *tail),
        lambda q, k, v: fa.flash_attn_varlen_qkvpacked_func(stack(q, k, v), at, 11, *tail),
    ):
        packed = options | {"cu_seqlens_q": at, "cu_seqlens_k": at}
        check_against(packed, call, *target.randn(3, 22, 2, 32))


def test_every_function_passes_its_options_on(target):
    check_all_six(target, (0.0, 0.3, True, (5, -1)), {"scale": 0.3, "window": (5, 0)})


@pytest.mark.parametrize("form", [tuple, torch.clone])
def test_numbers_may_be_tensors(target, form):
    numbers = {"softmax_scale": torch.tensor(0.25), "window_size": form(target.ints([4, -1]))}
    options = {"scale": 0.25, "window": (4, None)}
    check_against(
        options, lambda *x: fa.flash_attn_func(*x, **numbers), *target.randn(3, 1, 9, 2, 32)
    )


@pytest.mark.parametrize("packed", [False, True])
def test_the_passes_give_what_autograd_does(target, packed):
    q, dout = target.randn(2, 2, 9, 4, 32)
    k, v = target.randn(2, 2, 5, 2, 32)  # So that some rows see no key.
    kind, lengths = "", ()
    if packed:
        q, dout, k, v = (x.flatten(0, 1) for x in (q, dout, k, v))
        kind, lengths = "_varlen", (target.ints([0, 7, 18]), target.ints([0, 4, 10]), 11, 6)
    forward, backward = (
        getattr(fa.flash_attn_interface, f"_wrapped_flash_attn{kind}_{way}")
        for way in ("forward", "backward")
    )
    options = (*lengths, 0.25, 0.3, True, 3, -1, 2.0, None)
    torch.manual_seed(1)
    out, lse, _, rng_state = forward(q, k, v, *options, False)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    sums = backward(dout, q, k, v, out, lse, *gradients, *options, True, rng_state)
    assert_rounded("softmax_d", sums, (dout.double() * out).sum(-1).mT)

    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    torch.manual_seed(1)
    whole = getattr(fa, f"flash_attn{kind}_func")
    expected = whole(*leaves, *lengths, 0.25, 0.3, True, (3, -1), 2.0, None, True)
    assert_equal("out", out, expected)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, leaves, dout), strict=True):
        assert_equal("gradient", ours, theirs)
    with pytest.raises(ValueError, match="without the forward pass's rng_state"):
        backward(dout, q, k, v, out, lse, *gradients, *options, True)


def test_the_varlen_pass_uses_only_some_keys(target):
    q, (k, v) = target.randn(6, 2, 32), target.randn(2, 16, 2, 32)
    slopes = torch.rand(2, 2, device=target.device)
    inputs = (q, k, v, target.ints([0, 2, 6]), target.ints([0, 8, 16]), 4, 8, 0.0, None, True)
    bounds = {"leftpad_k": target.ints([1, 2]), "seqused_k": target.ints([5, 8])}
    forward = fa.flash_attn_interface._flash_attn_varlen_forward
    out, lse, *_ = forward(*inputs, alibi_slopes=slopes, **bounds)
    used = [1, 2, 3, 4, *range(10, 16)]
    starts = {"cu_seqlens_q": inputs[3], "cu_seqlens_k": target.ints([0, 4, 10])}
    expected = Expected(q, k[used], v[used], causal=True, alibi_slopes=slopes, **starts)
    expected.check(out=out, lse=lse)


def test_softcap_and_alibi(target):
    slopes = target.randn(3, 2, dtype=torch.float32).abs()
    tail = (0.0, None, False, (-1, -1), 1.5, slopes)
    check_all_six(target, tail, {"softcap": 1.5, "alibi_slopes": slopes})


def test_the_lse_of_a_row_that_sees_no_key_is_plus_infinity(target):
    q, (k, v) = target.randn(2, 9, 2, 32), target.randn(2, 2, 6, 2, 32)
    out, lse, weights = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert_all("out", out[:, :3], 0)
    assert_all("lse", lse[..., :3], math.inf)
    Expected(q[:, 3:], k, v, causal=True).check(out=out[:, 3:], lse=lse[..., 3:])
    assert weights.numel() == 0


def test_s_dmask_has_the_weights_and_marks_the_dropped_ones(target):
    q, k, v = target.randn(3, 150, 2, 32, dtype=torch.float32)
    at = target.ints([0, 135, 148])
    tail = {"dropout_p": 0.25, "return_attn_probs": True}
    out, _, signed = fa.flash_attn_varlen_func(q, k, v, at, at, 135, 135, **tail)
    cases = [(slice(0, 135), out[:135], signed[0]), (slice(135, 148), out[135:148], signed[1])]
    assert signed.shape == (2, 2, 256, 256)
    out, _, signed = fa.flash_attn_func(q[None], k[None], v[None], **tail)
    for rows, actual, marks in [*cases, (slice(0, 150), out[0], signed[0])]:
        q_part, k_part, v_part = (x[rows].double().transpose(0, 1) for x in (q, k, v))
        weights = (q_part @ k_part.mT * 32**-0.5).softmax(-1)
        marks = marks[:, : len(actual), : len(actual)]
        assert_rounded("weights", marks.abs(), weights)
        assert_rounded("out", actual, ((weights * (marks > 0) / 0.75) @ v_part).transpose(0, 1))


def test_varlen_over_pages(target):
    q, (k, v) = target.randn(7, 4, 32), target.randn(2, 3, 16, 2, 32)
    at_q, at_k = target.ints([0, 5, 7]), target.ints([0, 20, 29])
    arguments = (q, k, v, at_q, at_k, 5, 20)
    options = {"block_table": target.ints([[2, 0], [1, -1]]), "return_attn_probs": True}
    out, lse, _ = fa.flash_attn_varlen_func(*arguments, **options)
    k, v = (torch.cat([x[2], x[0, :4], x[1, :9]]) for x in (k, v))
    Expected(q, k, v, cu_seqlens_q=at_q, cu_seqlens_k=at_k).check(out=out, lse=lse)
    with pytest.raises(ValueError, match="expected 0 with a block_table"):
        fa.flash_attn_varlen_func(*arguments, dropout_p=0.1, **options)


def test_a_packed_qkv_is_not_copied(target):
    qkv = target.randn(2, 9, 3, 2, 32)
    with kernel_calls() as calls:
        fa.flash_attn_qkvpacked_func(qkv)
    assert_not_copied(calls[0], [qkv] * 3)


def test_compiles_to_one_graph(target, fresh_compiler):
    compiled = torch.compile(fa.flash_attn_qkvpacked_func, fullgraph=True, backend="aot_eager")
    arguments = (target.randn(2, 9, 3, 2, 32), 0.0, None, True, (3, 0))
    assert_equal("out", compiled(*arguments), fa.flash_attn_qkvpacked_func(*arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qkv": torch.ones(1, 4, 2, 2, 8)}, ValueError, r"expected \[..., 3, heads, D\]"),
        ({"qkv": torch.ones(4, 3, 2, 8)}, ValueError, "expected rank 5"),
        ({"window_size": 3}, TypeError, "window_size has type int"),
        ({"window_size": (None, 0)}, TypeError, "-1 for no bound"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"dropout_p": 1.5}, ValueError, "dropout"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        fa.flash_attn_qkvpacked_func(**{"qkv": torch.ones(1, 4, 3, 2, 8)} | change)


def test_padding_and_unpadding(target):
    x = target.randn(3, 4, 2, 8).requires_grad_()
    mask = target.ints([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    rows, indices, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), longest) == ([1, 2, 3, 8, 10], 3)
    assert_equal("starts", starts, target.ints([0, 3, 3, 5]))
    assert_equal("used", used, target.ints([3, 0, 2]))
    padded = bert_padding.pad_input(rows, indices, 3, 4)
    assert_equal("padded", padded, x * mask[..., None, None])
    (dx,) = torch.autograd.grad(padded, x, x.detach())
    assert_equal("dx", dx, padded)

    _, _, starts, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [3, 0, 2])
    with pytest.raises(ValueError, match=r"attention_mask is \[3, 3\]; expected \[3, 4\]"):
        bert_padding.unpad_input(x, mask[:, 1:])


def test_unpadding_concatenated_sequences(target):
    x, lengths = target.randn(2, 4, 8), target.ints([[2, 1, 0, 0], [4, 0, 0, 0]])
    rows, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
    chosen, residual = bert_padding.index_first_axis_residual(x.flatten(0, 1), indices)
    assert_equal("rows", rows, chosen)
    assert_equal("rows", rows, residual[indices])
