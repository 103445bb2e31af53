"""A trial of the engine: a small random Llama on the device, against the same on the CPU."""

import json
import struct
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from fulmen.check.rule import Trial
from fulmen.llm import LLM, SamplingParams

HIDDEN, VOCABULARY, LAYERS = 256, 512, 2
_CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 4,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
}
_PROMPT = list(range(3, 43))


def _weights(dtype: torch.dtype) -> dict[str, Tensor]:
    """In float32, with values that `dtype` holds."""
    layers = [f"model.layers.{index}" for index in range(LAYERS)]
    parts = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    rows = {f"{layer}.{part}_proj": HIDDEN for layer in layers for part in parts}
    rows |= {"model.embed_tokens": VOCABULARY, "lm_head": VOCABULARY}
    weights = {name: torch.randn(n, HIDDEN) * HIDDEN**-0.5 for name, n in rows.items()}
    norms = [f"{layer}.{x}_layernorm" for layer in layers for x in ("input", "post_attention")]
    weights |= {name: torch.rand(HIDDEN) + 0.5 for name in (*norms, "model.norm")}
    return {f"{name}.weight": x.to(dtype).float().cpu() for name, x in weights.items()}


def _safetensors(weights: dict[str, Tensor]) -> bytes:
    header, body = {}, bytearray()
    for name, x in weights.items():
        span = [len(body), len(body) + x.nbytes]
        header[name] = {"dtype": "F32", "shape": list(x.shape), "data_offsets": span}
        body += x.numpy().tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def _logprobs(
    checkpoint: bytes, device: str, dtype: torch.dtype, prompt: list[int], count: int
) -> tuple[list[int], Tensor]:
    """The prompt and `count` greedy tokens, and the log-probability of each but the first."""
    params = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    name = str(dtype).removeprefix("torch.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG), encoding="utf-8")
        Path(folder, "model.safetensors").write_bytes(checkpoint)
        with LLM(folder, device=device, dtype=name, max_num_seqs=1) as llm:
            (made,) = llm.generate([prompt], params)
    entries = [*(made.prompt_logprobs or ()), *(made.logprobs or ())]
    return prompt + made.token_ids, torch.tensor([entry.logprob for entry in entries if entry])


def generation(dtype: torch.dtype) -> Trial:
    checkpoint, device = _safetensors(_weights(dtype)), torch.empty(0).device.type
    tokens, logprobs = _logprobs(checkpoint, device, dtype, _PROMPT, 24)

    def on_the_cpu(wide: torch.dtype) -> list[Tensor]:
        widest = torch.float32 if wide == torch.float64 else wide
        return [_logprobs(checkpoint, "cpu", widest, tokens, 0)[1].double()]

    return Trial([logprobs], on_the_cpu, dtype)
