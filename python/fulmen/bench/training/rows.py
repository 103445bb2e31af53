"""Each row's random inputs, and its forward pass on Fulmen and on PyTorch."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import silu

import fulmen
from fulmen.bench.draws import spread_lengths
from fulmen.bench.training.measure import Pair

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_HEADS, _HEAD_DIM = 16, 128
_LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
_SEQUENCES = 4


def _random(device: str, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(scale).requires_grad_()


def _documents(length: int, device: str) -> MaskMod:
    """Sixteen, in no order, with the longest 32 times the shortest."""
    ends = torch.tensor([*itertools.accumulate(spread_lengths(16, 256, 8192))], device=device)
    document = torch.bucketize(torch.arange(length, device=device), ends * length // ends[-1])
    return lambda _b, _h, i, j: (document[i] == document[j]) & (j <= i)


def _prefix_lm(length: int, _device: str) -> MaskMod:
    prefix = length // 4 - 1  # It ends inside a block.
    return lambda _b, _h, i, j: (j < prefix) | (j <= i)


def masked(rule: Callable[[int, str], MaskMod], device: str, tokens: int | None) -> Pair:
    """Both get FlexAttention's own BlockMask, and its layout in memory."""
    length = tokens or 32768
    mask = create_block_mask(rule(length, device), None, None, length, length, device)
    q, k, v, dout = (_random(device, 1, _HEADS, length, _HEAD_DIM) for _ in range(4))
    flex: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def ours() -> Tensor:
        return fulmen.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=mask).transpose(1, 2)

    return Pair(ours, lambda: flex(q, k, v, block_mask=mask), (q, k, v), dout.detach())


def _on_grouped_mm(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, *, top_k: int) -> Tensor:
    chosen, ids = logits.topk(top_k)
    experts, order = ids.flatten().sort()
    numbers = torch.arange(len(up), device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gates, values = torch._grouped_mm(x[order // top_k], up.mT, ends).chunk(2, 1)
    results: Tensor = torch._grouped_mm(silu(gates) * values, down.mT, ends)
    results = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape)
    return torch.sum(results * chosen.softmax(1).to(x.dtype)[..., None], 1)


def experts(sizes: tuple[int, int, int, int], device: str, tokens: int | None) -> Pair:
    count, top_k, width, inner = sizes
    x, dout = (_random(device, tokens or 16384, width) for _ in range(2))
    logits = torch.randn(len(x), count, device=device, requires_grad=True)
    up = _random(device, count, 2 * inner, width, scale=width**-0.5)
    down = _random(device, count, width, inner, scale=inner**-0.5)
    leaves = (x, logits, up, down)
    ours = partial(fulmen.mixture_of_experts, *leaves, top_k=top_k)
    return Pair(ours, partial(_on_grouped_mm, *leaves, top_k=top_k), leaves, dout.detach())


def compiled_step(sizes: dict[str, Any], device: str, tokens: int | None) -> Pair:
    """Sequences are padded on the right, to up to twice their length. There is no optimiser."""
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.loss.loss_utils import ForCausalLMLoss

    import fulmen.transformers

    with torch.device(device):
        model: Any = LlamaForCausalLM._from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
        length = max((tokens or 8192) // _SEQUENCES, 2)
        ids = torch.randint(sizes["vocab_size"], (_SEQUENCES, length))
        real = torch.arange(length) < torch.linspace(length, length // 2, _SEQUENCES)[:, None]
    inputs = {"attention_mask": real.long(), "labels": ids.where(real, -100), "use_cache": False}
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for each in (fulmen.transformers.patch(twin), model):
        each.train().loss_function = torch.compile(ForCausalLMLoss, dynamic=False)
        for layer in each.model.layers:
            layer.compile(dynamic=False, fullgraph=True)
    ours, theirs = (partial(lambda x: x(ids, **inputs).loss, each) for each in (twin, model))
    # Sixteen layers in bf16 add up their roundings.
    return Pair(ours, theirs, [*model.parameters()], torch.ones((), device=device), tolerance=0.2)


MAKERS: dict[str, Callable[[str, int | None], Pair]] = {
    "documents": partial(masked, _documents),
    "prefix-lm": partial(masked, _prefix_lm),
    "qwen3-experts": partial(experts, (128, 8, 2048, 768)),
    "mixtral-experts": partial(experts, (8, 2, 4096, 14336)),
    "compiled-step": partial(compiled_step, _LLAMA_1B),
}
