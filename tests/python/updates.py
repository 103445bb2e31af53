"""Weights that a trainer has changed, and an engine's bits to compare them by."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from checkpoints import greedy, random_prompt
from test_engine_families import ThreadRank

from fulmen import LLM, _core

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


@contextlib.contextmanager
def two_ranks():
    """The one LLM that is opened and closed inside shares its model with a thread."""
    shared, open_engine = (threading.Barrier(2, timeout=20), [None, None]), _core.open_engine
    followed = []

    def open_both(path, options, progress, _):
        def open_rank(rank):
            return open_engine(path, options, progress, ThreadRank(rank, *shared))

        followed.append(pool.submit(lambda: open_rank(1).follow()))
        return open_rank(0)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(_core, "open_engine", open_both):
        yield
    followed[0].result()
