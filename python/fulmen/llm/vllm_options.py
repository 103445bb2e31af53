"""vLLM's options that `LLM` doesn't have: those that can be passed over, and those that can't."""

import argparse
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fulmen.llm import flags
from fulmen.llm.files import read_text

# They tune vLLM's own machinery or its image encoders, or ask for what Fulmen always does. None
# changes an answer. No code from a checkpoint is ever run.
SWITCHES_WITHOUT_EFFECT = (
    *("trust_remote_code", "enable_auto_tool_choice", "enable_reasoning", "language_model_only"),
    *("enable_chunked_prefill", "enable_expert_parallel", "enable_prompt_tokens_details"),
    *("disable_log_requests", "disable_log_stats", "disable_uvicorn_access_log"),
    *("disable_custom_all_reduce", "disable_cascade_attn", "disable_chunked_mm_input"),
    *("enable_flashinfer_autotune", "skip_mm_profiling", "use_tqdm_on_load", "enable_sleep_mode"),
    *("enable_eplb", "disable_hybrid_kv_cache_manager", "disable_frontend_multiprocessing"),
    *("disable_fastapi_docs", "use_v2_block_manager", "fully_sharded_loras", "enable_dbo"),
    *("enable_ep_weight_filter", "enable_log_outputs", "enable_server_load_tracking"),
    *("numa_bind", "enable_mfu_metrics", "aggregate_engine_logging", "use_replayssm"),
)
WITHOUT_EFFECT = (
    *("compilation_config", "max_cudagraph_capture_size", "max_seq_len_to_capture"),
    *("cudagraph_capture_sizes", "cuda_graph_sizes", "optimization_level", "performance_mode"),
    *("attention_backend", "moe_backend", "guided_decoding_backend", "mamba_cache_mode"),
    *("distributed_executor_backend", "data_parallel_backend", "api_server_count", "swap_space"),
    *("stream_interval", "uvicorn_log_level", "max_log_len", "chat_template_content_format"),
    *("tokenizer_mode", "config_format", "model_loader_extra_config", "prefix_caching_hash_algo"),
    *("limit_mm_per_prompt", "mm_encoder_tp_mode", "mm_processor_kwargs"),
    *("mm_processor_cache_type", "mm_processor_cache_gb", "media_io_kwargs"),
    *("allowed_local_media_path", "attention_config", "kernel_config", "gdn_prefill_backend"),
    *("all2all_backend", "eplb_config", "safetensors_load_strategy", "num_scheduler_steps"),
    *("max_parallel_loading_workers", "max_num_partial_prefills", "long_prefill_token_threshold"),
    *("disable_access_log_for_endpoints", "log_level", "code_revision", "linear_backend"),
    *("mamba_backend", "mamba_block_size", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    *("structured_outputs_config", "mm_encoder_attn_backend", "expert_placement_strategy"),
    *("max_long_partial_prefills", "renderer_num_workers", "distributed_timeout_seconds"),
    *("data_parallel_address", "data_parallel_rpc_port", "allowed_media_domains"),
)
# The feature, and the values that leave it off.
LACKING: dict[str, tuple[str, tuple[str, ...]]] = {
    "pipeline_parallel_size": ("pipeline parallelism", ("1",)),
    "decode_context_parallel_size": ("context parallelism", ("1",)),
    "prefill_context_parallel_size": ("context parallelism", ("1",)),
    "cpu_offload_gb": ("offloading of weights", ("0", "0.0")),
    "kv_transfer_config": ("transfer of the cache", ()),
    "calculate_kv_scales": ("calibration of the cache's scales", ()),
    "task": ("task but generation", ("auto", "generate")),
    "runner": ("task but generation", ("auto", "generate")),
    "convert": ("task but generation", ("auto", "none")),
    "hf_token": ("such option, and reads HF_TOKEN", ("True",)),
    "model_impl": ("models but its own", ("auto", "vllm")),
    "lora_dtype": ("dtype for adapters but the model's", ("auto",)),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), ("TLS", ())),
    "allowed_origins": ("CORS headers", ()),
    "tool_server": ("hosted tools", ()),
}

# Whatever the loader or the kernel, a checkpoint's files say how it is stored.
_SAFETENSORS_LOADERS = ("hf", "mistral", "fastsafetensors", "runai_streamer")
STORED_QUANTIZATIONS = (
    *("compressed-tensors", "modelopt", "modelopt_fp4"),
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"),
)
_SPECULATIVE_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}

FLAGS: flags.Flags = {
    **flags.ENGINE_FLAGS,
    **flags.LORA_FLAGS,
    "max_logprobs": {"type": int, "help": "-1 allows all; default: 20"},
    "logprobs_mode": {"help": "raw_logprobs, the default, or processed_logprobs"},
    "seed": {"type": int, "help": "gives seeds to the requests that have none"},
    "skip_tokenizer_init": {**flags.SWITCH, "help": "take token ids alone"},
    "rope_scaling": {"type": flags.json_object, "help": "short for that key of --hf-overrides"},
} | {
    name: {"help": argparse.SUPPRESS} | kind
    for names, kind in (
        (SWITCHES_WITHOUT_EFFECT, flags.SWITCH),
        ((*WITHOUT_EFFECT, *_SPECULATIVE_KEYS), {}),
        (["spec_tokens"], {"type": int}),
        (LACKING, {"nargs": "?", "const": True}),
        (["limit_mm_per_prompt", "cudagraph_capture_sizes", "cuda_graph_sizes"], {"nargs": "+"}),
    )
    for name in names
}
"""The flags of vLLM's engine, whose values go through `translate`."""


def template_source(template: str | os.PathLike[str]) -> str:
    """vLLM takes a chat template's file or its source."""
    is_source = isinstance(template, str) and "{" in template and not os.path.isfile(template)
    return str(template) if is_source else read_text(Path(template))


def translate(
    given: Mapping[str, Any], spell: Callable[[str], str] = str
) -> tuple[dict[str, Any], list[str]]:
    """The options for `LLM`, and the names of those left out. `spell` gives a name as typed."""
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() & LACKING:
        feature, neutral = LACKING[name]
        if (value := options.pop(name)) is not False and str(value) not in neutral:
            raise ValueError(f"{spell(name)} is not supported: Fulmen has no {feature}")
    unused = [name for name in options if name in (*SWITCHES_WITHOUT_EFFECT, *WITHOUT_EFFECT)]
    if options.get("load_format") in _SAFETENSORS_LOADERS:
        unused.append("load_format")
    if options.get("quantization") in STORED_QUANTIZATIONS:
        unused.append("quantization")
    if "rope_scaling" in options:
        scaling = {"rope_scaling": options.pop("rope_scaling")}
        options["hf_overrides"] = scaling | options.get("hf_overrides", {})
    if short := {key: options.pop(x) for x, key in _SPECULATIVE_KEYS.items() if x in options}:
        options["speculative_config"] = options.get("speculative_config", {}) | short
    if "chat_template" in options:
        options["chat_template"] = template_source(options["chat_template"])
    kept = {name: value for name, value in options.items() if name not in unused}
    return kept, list(map(spell, unused))
