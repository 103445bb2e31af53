"""Weights that a trainer has changed, and an engine's bits to compare them by."""

import torch
from checkpoints import greedy, random_prompt

from fulmen import LLM

PROMPT = random_prompt(11)


@torch.no_grad()
def trained(model):
    """Changes every tensor of the model in place."""
    generator = torch.Generator().manual_seed(1)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor *= 0.8 + 0.4 * torch.rand(tensor.shape, generator=generator)
    return model


def open_llm(folder, **options):
    usual = {"block_size": 4, "max_num_seqs": 2, "num_gpu_blocks_override": 16, "threads": 1}
    return LLM(folder, skip_tokenizer_init=True, reproducible=True, **usual | options)


def bits(llm):
    """It decodes enough for a GPU to capture a graph, and a second call finds its prefix."""
    (completion,) = llm.generate([PROMPT], greedy(5, logprobs=20))
    return [entry.top for entry in completion.logprobs]


def fresh_bits(folder, **options):
    with open_llm(folder, **options) as llm:
        return bits(llm)
