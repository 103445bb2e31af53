"""FlopCounterMode counts Fulmen's operators as it does the same work in torch."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import fulmen


def flops(function, *arguments, **options):
    """Of the forward and, if it has one, the backward pass."""
    with FlopCounterMode(display=False) as counter:
        out = function(*arguments, **options)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, requires_grad=True, device=device) for shape in shapes]


def torchs(batch, q_len, k_len, backward=True):
    """For 4 heads, with 16 dims in keys and 8 in values."""
    q, k, v = (batch, 4, q_len, 16), (batch, 4, k_len, 16), (batch, 4, k_len, 8)
    return sdpa_flop_count(q, k, v) + backward * sdpa_backward_flop_count((*q[:3], 8), q, k, v)


@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attention(options, device):
    inputs = leaves((3, 5, 4, 16), (3, 7, 2, 16), (3, 7, 2, 8), device=device)
    assert flops(fulmen.attention, *inputs, **options) == torchs(3, 5, 7)


def test_packed_sequences_count_one_by_one():
    inputs = leaves((5, 4, 16), (9, 2, 16), (9, 2, 8))
    options = {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 8, 9)}
    assert flops(fulmen.attention, *inputs, **options) == torchs(1, 2, 8) + torchs(1, 3, 1)


def test_paged_attention_counts_the_lengths():
    cache = torch.ones(4, 4, 2, 16), torch.ones(4, 4, 2, 8), ints(0, 1, 2, 3).view(2, 2), ints(3, 7)
    batched = flops(fulmen.paged_attention, torch.ones(2, 2, 4, 16), *cache)
    assert batched == torchs(1, 2, 10, backward=False)
    packed = flops(fulmen.paged_attention, torch.ones(5, 4, 16), *cache, cu_seqlens_q=ints(0, 1, 5))
    assert packed == torchs(1, 1, 3, backward=False) + torchs(1, 4, 7, backward=False)


def test_products():
    x, weight, batch = leaves((2, 5, 32), (8, 32), (2, 32, 8))
    assert flops(fulmen.linear, x, weight) == flops(torch.nn.functional.linear, x, weight)
    assert flops(fulmen.gemm, x, batch) == flops(torch.matmul, x, batch)
    assert flops(fulmen.grouped_gemm, x[0], batch, ints(2, 5)) == flops(torch.mm, x[0], batch[0])
    with torch.no_grad():
        packed = fulmen.quantize(weight, "mxfp4")
        assert flops(fulmen.linear, x, packed, activation="swiglu") == 2 * 10 * 32 * 8


def test_experts_count_only_the_chosen():
    inputs = leaves((5, 8), (5, 4), (4, 12, 8), (4, 8, 6))
    forward = 2 * 5 * 3 * (12 * 8 + 8 * 6)
    assert flops(fulmen.mixture_of_experts, *inputs, top_k=3) == 3 * forward
    with torch.no_grad():
        assert flops(fulmen.mixture_of_experts, *inputs, top_k=3) == forward
