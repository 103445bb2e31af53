"""flash_attn's rotary embedding, against products of complex numbers."""

import pytest
import torch
from accuracy import assert_equal, assert_rounded

from fulmen.compat.flash_attn.layers import rotary


def turned(x, factors, interleaved=False):
    """`factors` is complex, [..., tokens, pairs]."""
    half, result = factors.shape[-1], x.to(torch.float64, copy=True)
    real, imaginary = (slice(0, half), slice(half, 2 * half))
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    product = torch.complex(result[..., real], result[..., imaginary]) * factors[..., None, :]
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def tables(target):
    angles = target.randn(20, 6, dtype=torch.float32)
    return angles.cos(), angles.sin(), torch.complex(angles.cos(), angles.sin())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_batch_and_its_gradient(target, interleaved, inplace):
    (cos, sin, factors), (x, dout) = tables(target), target.randn(2, 2, 7, 3, 16)
    offsets = target.ints([0, 9])
    factors = torch.stack([factors[:7], factors[9:16]])
    leaf = x.clone().requires_grad_()
    out = rotary.apply_rotary_emb(leaf, cos, sin, interleaved, inplace, offsets)
    assert_rounded("out", out, turned(x, factors, interleaved))
    assert_equal("x", leaf.detach(), out.detach() if inplace else x)
    (dx,) = torch.autograd.grad(out, leaf, dout)
    assert_rounded("dx", dx, turned(dout, factors.conj(), interleaved))
    by_token = rotary.apply_rotary_emb_torch(x, factors.real, factors.imag, interleaved)
    assert_equal("by token", by_token.to(x.dtype), out.detach())


def test_packed_sequences(target):
    (cos, sin, factors), x = tables(target), target.randn(7, 3, 12)
    out = rotary.apply_rotary(x, cos, sin, 2, target.ints([0, 3, 3, 7]), 4, conjugate=True)
    assert_rounded("out", out, turned(x, factors[[2, 3, 4, 2, 3, 4, 5]].conj()))
    assert_equal("half", rotary.rotate_half(x), torch.cat([-x[..., 6:], x[..., :6]], -1))
    with pytest.raises(ValueError, match="cos has 20 positions; expected at least 21"):
        rotary.apply_rotary(x[None], cos, sin, 14)


@pytest.mark.parametrize("scale_base", [None, 8])
def test_the_module_rotates_q_and_k_in_place(target, scale_base):
    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base, device=target.device)
    qkv = target.randn(2, 5, 3, 2, 16, dtype=torch.float32)
    shares, positions = torch.arange(4.0).to(qkv) / 4, torch.arange(2.0, 7).to(qkv)[:, None]
    factors = torch.exp(1j * positions * 100**-shares)
    decay = ((shares + 0.4) / 1.4) ** ((positions - 3) / scale_base) if scale_base else 1
    q, k, v = qkv.unbind(2)
    expected = torch.stack([turned(q, factors * decay), turned(k, factors / decay), v], 2).float()
    whole, flat, apart = (qkv.clone() for _ in range(3))
    assert module(whole, seqlen_offset=2) is whole
    module(flat.flatten(2, 3), seqlen_offset=2, num_heads_q=2)
    module(apart[:, :, 0], apart[:, :, 1:], seqlen_offset=2)
    for result in (whole, flat, apart):
        torch.testing.assert_close(result, expected)
