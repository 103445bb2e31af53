"""flash_attn_with_kvcache."""

import math

import pytest
import torch
from accuracy import Expected, assert_all, assert_equal
from drop_ins import assert_not_copied, kernel_calls

from fulmen.compat.flash_attn import flash_attn_with_kvcache

LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], 2)[:, :, : x.shape[2]],
}


def check_each(out, lse, q, sequences, **options):
    for b, (k, v) in enumerate(sequences):
        Expected(q[b, None], k[None], v[None], **options).check(out=out[b, None], lse=lse[b, None])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [None, [3, 0]])
def test_a_dense_cache_is_written_and_read_in_place(target, layout, padding):
    rows, before, first = [2, 0], [9, 4], padding or [0, 0]
    caches = LAYOUTS[layout](target.full((2, 3, 16, 2, 32), math.nan))
    for row, begin, end in zip(rows, first, before, strict=True):
        caches[:, row, begin:end].normal_()
    q, new, lengths = target.randn(2, 3, 4, 32), target.randn(2, 2, 3, 2, 32), target.ints(before)
    expected = caches.clone()
    for b in range(2):
        expected[:, rows[b], before[b] : before[b] + 3] = new[:, b]

    with kernel_calls("paged_attention") as calls:
        out, lse = flash_attn_with_kvcache(
            q,
            *caches,
            *new,
            cache_seqlens=lengths,
            cache_batch_idx=target.ints(rows),
            cache_leftpad=padding and target.ints(padding),
            softmax_scale=0.3,
            causal=True,
            window_size=(7, 0),
            return_softmax_lse=True,
        )
    assert_not_copied(calls[0], caches, ("k_pages", "v_pages"))
    assert_equal("caches", caches.nan_to_num(7), expected.nan_to_num(7))
    assert lengths.tolist() == before
    sequences = [expected[:, rows[b], first[b] : before[b] + 3] for b in range(2)]
    check_each(out, lse, q, sequences, scale=0.3, window=(7, 0))


@pytest.mark.parametrize("first", [0, 6])
def test_a_paged_cache(target, dtype, first):
    pages, table = target.randn(2, 6, 4, 2, 32, dtype=dtype), [[5, 0, 3], [1, 4, 2]]
    q, new = target.randn(2, 2, 2, 32, dtype=dtype), target.randn(2, 2, 2, 2, 32, dtype=dtype)
    sequences = [
        torch.cat([pages[:, table[b]].flatten(1, 2)[:, first:7], new[:, b]], 1) for b in range(2)
    ]
    out, lse = flash_attn_with_kvcache(
        q,
        *pages,
        *new,
        cache_seqlens=7,
        cache_leftpad=target.ints([first] * 2) if first else None,
        block_table=target.ints(table),
        num_splits=1,
        return_softmax_lse=True,
    )
    check_each(out, lse, q, sequences)


def test_lengths_default_to_the_whole_cache_and_may_be_zero(target):
    q, (k, v) = target.randn(2, 1, 2, 32).requires_grad_(), target.randn(2, 3, 9, 2, 32)
    out = flash_attn_with_kvcache(q, k, v)
    assert not out.requires_grad
    Expected(q, k[:2], v[:2]).check(out=out)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
    assert_all("out", out, 0)
    assert_all("lse", lse, math.inf)


def test_softcap_and_alibi(target):
    q, (k, v) = target.randn(2, 3, 2, 32), target.randn(2, 2, 9, 2, 32)
    options = {"softcap": 1.5, "alibi_slopes": target.randn(2, dtype=torch.float32).abs()}
    Expected(q, k, v, **options).check(out=flash_attn_with_kvcache(q, k, v, **options))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("q_len", "new_len", "causal", "window"),
    [(3, 3, True, -1), (3, 3, False, -1), (3, 3, False, 5), (1, 1, False, -1), (2, 4, True, -1)],
)
def test_rotary(target, interleaved, q_len, new_len, causal, window):
    # Quarter turns, which round nothing.
    turns = torch.tensor([1, 1j, -1, -1j], device=target.device)[torch.randint(4, (16, 8))]

    def rotated(x, positions):
        dims = torch.arange(16).view(8, 2) if interleaved else torch.arange(16).view(2, 8).T
        pairs = torch.view_as_complex(x[..., dims].float().contiguous()) * turns[positions, None]
        result = x.clone()
        result[..., dims] = torch.view_as_real(pairs).to(x.dtype)
        return result

    caches, before = target.randn(2, 2, 16, 2, 32), [9, 4]
    q, (k, v) = target.randn(2, q_len, 4, 32), target.randn(2, 2, new_len, 2, 32)
    out, lse = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        turns.real.to(q.dtype),
        turns.imag.to(q.dtype),
        target.ints(before),
        causal=causal,
        window_size=(window, -1),
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    for b, at in enumerate(before):
        written = caches[0, b, at : at + new_len]
        assert_equal("k", written, rotated(k[b], at + torch.arange(new_len)))
        q[b] = rotated(q[b], at + torch.arange(q_len) * (causal or window >= 0))
    sequences = [caches[:, b, : at + new_len] for b, at in enumerate(before)]
    check_each(out, lse, q, sequences, causal=causal, window=(None if window < 0 else window, None))


NEW = dict.fromkeys("kv", torch.ones(2, 1, 2, 8))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": NEW["k"], "cache_seqlens": 0}, ValueError, "only one of k and v"),
        (NEW, ValueError, "without cache_seqlens"),
        (NEW | {"cache_seqlens": 4}, ValueError, "lengths"),
        ({"rotary_cos": torch.ones(4, 4)}, ValueError, "rotary tables came without k and v"),
        ({"cache_seqlens": torch.tensor([1, 1])}, TypeError, "expected torch.int32"),
        ({"cache_seqlens": 1.0}, TypeError, "cache_seqlens has type float"),
        ({"cache_batch_idx": torch.tensor([0]).int()}, ValueError, r"expected \[2\] on cpu"),
        ({"cache_leftpad": torch.tensor([0, -1]).int()}, ValueError, "0 <= cache_leftpad"),
        ({"num_splits": -1}, ValueError, "num_splits is -1"),
    ],
)
def test_errors_leave_the_cache_alone(change, error, message):
    caches = torch.zeros(2, 2, 4, 2, 8)
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(torch.ones(2, 1, 2, 8), *caches, **change)
    assert not caches.any()
