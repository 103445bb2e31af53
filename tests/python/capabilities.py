"""What the sm80 backend lacks, on which GPUs: the table of docs/gpus.md, for calls.

Tests are skipped by this table and never by a refusal, so a refusal that is not in it fails.
test_cards.py holds the table to the kernels.
"""

import functools
import os
import re
from typing import NamedTuple

import torch

import fulmen
from fulmen import _core

FP8 = torch.float8_e4m3fn
HOPPER_ONLY = 1000  # An architecture that no GPU has.


class Gpu(NamedTuple):
    """What a GPU offers the sm80 backend, or the least that a capability takes."""

    architecture: int = 70  # Of the code that runs on it.
    shared_kb: int = 64

    def has(self, capability):
        return all(own >= least for own, least in zip(self, CAPABILITIES[capability], strict=True))


CAPABILITIES = {
    "FP8 queries": Gpu(HOPPER_ONLY),
    "head dims above 256": Gpu(80),
    "bfloat16": Gpu(80),
    "float32 attention": Gpu(80),
    "the backward pass": Gpu(80, 99),
    "int8 products": Gpu(75),
    "score modifiers above head dim 128": Gpu(shared_kb=96),
}

_MODIFIERS = ("mask", "block_states", "bias", "softcap", "alibi_slopes", "dropout")
_SCALES = ("q_scale", "k_scale", "v_scale")
# Wider heads are an error on every backend, which tests expect.
_WIDEST_HEAD = {"attention": 512, "attention_backward": 512, "paged_attention": 576}
_ROWS = {
    "gemm": "a",
    "linear": "x",
    "grouped_gemm": "a",
    "mixture_of_experts": "x",
    "grouped_outer_product": "a",
}
_BY_DTYPE = {
    FP8: "FP8 queries",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32 attention",
}


@functools.cache
def present_gpu():
    code = re.findall(r"sm_(\d+)", fulmen.devices()[1].description)[-1]
    shared_kb = torch.cuda.get_device_properties(0).shared_memory_per_block_optin >> 10
    return Gpu(int(code), min(shared_kb, int(os.environ.get("FULMEN_SHARED_KB") or shared_kb)))


@functools.cache
def preferred_backend():
    return fulmen.devices()[1].backend


def _modifies_scores(tensors, scalars):
    return (
        any(name in tensors for name in (*_MODIFIERS, *_SCALES))
        or any(scalars.get(name) for name in _MODIFIERS)
        or any(scalars.get(name) not in (None, 1) for name in _SCALES)
    )


def needs(operation, tensors, scalars):
    """The capabilities that a call of the binding needs."""
    if operation in _ROWS:
        dtype = tensors[_ROWS[operation]].dtype
        if dtype == torch.bfloat16:
            yield "bfloat16"
        if dtype == torch.int8 and operation == "gemm":
            yield "int8 products"
        return
    q, v = tensors["q"], tensors["v_pages" if operation == "paged_attention" else "v"]
    dim = max(x.shape[-1] if x.dim() else 0 for x in (q, v))
    if q.dtype in _BY_DTYPE and (q.dtype != FP8 or operation == "attention"):
        yield _BY_DTYPE[q.dtype]
    if operation == "attention_backward":
        yield "the backward pass"
    if q.dtype in (torch.float16, torch.bfloat16):
        if 256 < dim <= _WIDEST_HEAD[operation]:
            yield "head dims above 256"
        if operation == "attention" and 128 < dim <= 256 and _modifies_scores(tensors, scalars):
            yield "score modifiers above head dim 128"


def watch_calls(monkeypatch, before):
    """Calls before(operation, tensors, scalars) ahead of each kernel that the table bears on."""

    def watched(operation, function, tensors, scalars, results):
        before(operation, tensors, scalars)
        function(tensors, scalars, results)

    for name in (*_WIDEST_HEAD, *_ROWS):
        monkeypatch.setattr(_core, name, functools.partial(watched, name, getattr(_core, name)))


def runs_on_sm80(tensors, scalars):
    backend = scalars.get("backend") or "auto"
    on_gpu = any(x.is_cuda for x in tensors.values())
    return on_gpu and (preferred_backend() if backend == "auto" else backend) == "sm80"


def engine_needs(dtype):
    """For a model of 16-bit heads up to 256. "auto" picks a dtype that the GPU has."""
    named = getattr(torch, str(dtype).removeprefix("torch."), None)
    return [_BY_DTYPE[named]] if named in (torch.bfloat16, torch.float32) else []
