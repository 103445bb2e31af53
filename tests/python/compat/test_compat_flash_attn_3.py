"""FlashAttention-3's functions."""

import pytest
import torch
from accuracy import Expected, assert_all
from drop_ins import check_against

from fulmen.compat.flash_attn_3 import flash_attn_interface as fa


def test_masks_and_the_lse(target):
    q, (k, v) = target.randn(2, 20, 4, 32), target.randn(2, 2, 9, 2, 32)
    theirs = {"window_size": (3, 9), "softcap": 2.0, "return_attn_probs": True}
    out, lse = fa.flash_attn_func(q, k, v, 0.3, **theirs)
    Expected(q, k, v, scale=0.3, window=(3, 9), softcap=2.0).check(out=out, lse=lse)

    def packed(*tensors):
        return fa.flash_attn_qkvpacked_func(torch.cat(tensors, 2), causal=True, num_heads_q=4)

    check_against({"causal": True}, packed, q[:, :9], k, v)


def test_qv_and_descales(target):
    (q, qv), (k, v) = target.randn(2, 2, 5, 4, 32), target.randn(2, 2, 9, 2, 32)
    wide = (torch.cat([q, qv], -1), torch.cat([k, v], -1), v)
    Expected(*wide).check(out=fa.flash_attn_func(q, k, v, qv=qv))
    scales = 2.0 ** torch.randint(-1, 2, (3, 2, 2), device=target.device)
    out = fa.flash_attn_func(q, k, v, None, False, None, *scales)
    each = (scales[0][:, [0, 0, 1, 1]], scales[1], scales[2])
    scaled = (x * s[:, None, :, None].to(x) for x, s in zip((q, k, v), each, strict=True))
    Expected(*scaled).check(out=out)


def test_varlen_with_unused_rows(target):
    (q, k, v), starts = target.randn(3, 12, 2, 32), target.ints([0, 5, 12])
    used = (target.ints([2, 7]), target.ints([4, 3]))
    out = fa.flash_attn_varlen_func(q, k, v, starts, starts, 7, 7, *used, causal=True)
    queries, keys = [0, 1, *range(5, 12)], [0, 1, 2, 3, 5, 6, 7]
    at = {"cu_seqlens_q": target.ints([0, 2, 9]), "cu_seqlens_k": target.ints([0, 4, 7])}
    Expected(q[queries], k[keys], v[keys], causal=True, **at).check(out=out[queries])
    assert_all("unused rows", out[2:5], 0)


def test_a_paged_cache(target):
    q, (k, v) = target.randn(1, 3, 2, 32), target.randn(2, 2, 16, 2, 32)
    options = {"cache_seqlens": target.ints([20]), "page_table": target.ints([[1, 0]])}
    options |= {"causal": True, "return_softmax_lse": True}
    expected = Expected(q, *(x.flip(0).flatten(0, 1)[None, :20] for x in (k, v)), causal=True)
    out, lse = fa.flash_attn_with_kvcache(q, k, v, **options)
    expected.check(out=out, lse=lse)
    out, lse = fa.flash_attn_with_kvcache(q[0], k, v, cu_seqlens_q=target.ints([0, 3]), **options)
    expected.check(out=out[None], lse=lse[None])


def test_what_is_not_supported_raises(cpu):
    q = cpu.randn(1, 4, 2, 32)
    with pytest.raises(NotImplementedError, match="attention_chunk"):
        fa.flash_attn_func(q, q, q, attention_chunk=2)
    with pytest.raises(NotImplementedError, match="k_descale"):
        fa.flash_attn_with_kvcache(q, q, q, k_descale=torch.ones(1, 2))
