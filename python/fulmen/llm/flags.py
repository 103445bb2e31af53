"""The flags of `LLM` and `SamplingParams`. Each is the option of that name, with dashes."""

import argparse
import json
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

Flags = dict[str, dict[str, Any]]


def size(text: str) -> int:
    """As in vLLM, 16k is 16,000 and 16K is 16,384."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return int(text)
    base = 1000 if match[2].islower() else 1024
    return int(Fraction(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def length(text: str) -> int:
    return -1 if text == "auto" else size(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


SWITCH = {"action": argparse.BooleanOptionalAction}
_FROM_MODEL = "default: the model's"
_METAVARS = {int: "N", size: "N", length: "N", float: "X", json_object: "JSON"}
_SHORT_NAMES = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "data_parallel_size_local": ["-dpl"],
    "api_server_count": ["-asc"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "pipeline_parallel_size": ["-pp"],
    "decode_context_parallel_size": ["-dcp"],
    "enable_expert_parallel": ["-ep"],
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "attention_config": ["-ac"],
    "compilation_config": ["-cc", "-O"],
}

ENGINE_FLAGS: Flags = {
    "device": {"help": "auto, cpu or cuda"},
    "dtype": {"help": "auto, float32, float16 or bfloat16"},
    "quantization": {"help": "quantise the weights at load: fp8, int8, int4, mxfp4 or nvfp4"},
    "fp8_activations": {**SWITCH, "help": "with FP8 weights; default: on Hopper"},
    "tensor_parallel_size": {"type": int, "help": "processes that share the model; default: 1"},
    "revision": {"help": "a branch, tag or commit on the hub"},
    "download_dir": {"help": "default: the hub's cache"},
    "load_format": {"help": "auto, or dummy for random weights"},
    "hf_overrides": {"type": json_object, "help": "overrides config.json"},
    "generation_config": {"help": "sampling defaults: auto, vllm for none, or a folder"},
    "override_generation_config": {"type": json_object, "help": "overrides generation_config.json"},
    "tokenizer": {"help": "a folder or hub name; default: the model's"},
    "max_model_len": {"type": length, "help": "prompt plus completion; also 16k, or auto"},
    "max_num_seqs": {"type": int, "help": "the most sequences in a step; default: 256"},
    "max_num_batched_tokens": {
        "type": size,
        "help": "the most tokens in a step; default: 2048, or 8192 for prefill on a large GPU",
    },
    "block_size": {"type": int, "help": "tokens in a page of the cache; default: 16"},
    "kv_cache_dtype": {"help": "auto or fp8"},
    "kv_cache_memory_bytes": {"type": size, "help": "default: from the free memory"},
    "num_gpu_blocks_override": {"type": int, "help": "the cache's size in pages"},
    "gpu_memory_utilization": {"type": float, "help": "share of GPU memory; default: 0.9"},
    "enable_prefix_caching": {**SWITCH, "help": "default: on"},
    "async_scheduling": {**SWITCH, "help": "queue a step while one runs; default: on a GPU"},
    "enforce_eager": {**SWITCH, "help": "capture no CUDA graphs"},
    "speculative_config": {
        "type": json_object,
        "help": 'speculative decoding, such as {"method": "ngram"}',
    },
    "reproducible": {**SWITCH, "help": "the same tokens whatever the batch and the cache"},
    "threads": {"type": int, "help": "CPU threads; default: one for each core"},
}
LORA_FLAGS: Flags = {
    "enable_lora": {**SWITCH, "help": "make room for LoRA adapters"},
    "max_loras": {"type": int, "help": "adapters in one step; default: 1"},
    "max_lora_rank": {"type": int, "help": "default: 16"},
    "max_cpu_loras": {"type": int, "help": argparse.SUPPRESS},
}
SAMPLING_FLAGS: Flags = {
    "max_tokens": {"type": int, "help": "default: the context that is left"},
    "min_tokens": {"type": int, "help": "don't stop before this many"},
    "temperature": {"type": float, "help": f"0 is greedy; {_FROM_MODEL}"},
    "top_k": {"type": int, "help": _FROM_MODEL},
    "top_p": {"type": float, "help": _FROM_MODEL},
    "min_p": {"type": float, "help": _FROM_MODEL},
    "repetition_penalty": {"type": float, "help": _FROM_MODEL},
    "frequency_penalty": {"type": float, "help": "-2 to 2"},
    "presence_penalty": {"type": float, "help": "-2 to 2"},
    "seed": {"type": int, "help": "default: random"},
    "stop": {"action": "append", "help": "end before this text; may be repeated"},
    "bad_words": {"action": "append", "help": "never write this; may be repeated"},
    "thinking_token_budget": {"type": int, "help": "close the reasoning after this many tokens"},
    "ignore_eos": {**SWITCH, "help": "continue past EOS tokens"},
}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        kind: Any = settings.get("type")
        usual: dict[str, Any] = {"metavar": _METAVARS[kind]} if kind in _METAVARS else {}
        group.add_argument(flag_of(name), *_SHORT_NAMES.get(name, ()), **usual | settings)


def given(args: argparse.Namespace, flags: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(args, name)) is not None}
