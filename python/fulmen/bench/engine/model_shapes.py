"""Real models' shapes by name, to be run on random weights with nothing downloaded."""

import json
import string
from pathlib import Path
from typing import Any

# Every workload fits.
_CONTEXT = 32768
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _config(
    model_type: str, sizes: tuple[int, ...], heads: tuple[int, ...], **more: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "max_position_embeddings": _CONTEXT,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        **dict(zip(_SIZES, sizes, strict=True)),
        **dict(zip(_HEADS, heads, strict=True)),
        **more,
    }


def _layer_types(layers: int, period: int, others: str) -> list[str]:
    return [others if (index + 1) % period else "full_attention" for index in range(layers)]


def _experts(count: int, chosen: int, width: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def _qwen3_5(layers: int, value_heads: int) -> dict[str, Any]:
    return {
        "layer_types": _layer_types(layers, 4, "linear_attention"),
        "mtp_num_hidden_layers": 1,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    }


def _gemma(layers: int, global_rope: dict[str, Any]) -> dict[str, Any]:
    return {
        "layer_types": _layer_types(layers, 6, "sliding_attention"),
        "sliding_window": 1024,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_theta": 1e6, **global_rope},
        },
    }


MODEL_SHAPES = {
    "llama-3-8b": _config("llama", (32, 4096, 14336, 128256), (32, 8, 128)),
    "llama-3-70b": _config("llama", (80, 8192, 28672, 128256), (64, 8, 128)),
    "qwen3-0.6b": _config(
        "qwen3", (28, 1024, 3072, 151936), (16, 8, 128), tie_word_embeddings=True
    ),
    "qwen3-30b-a3b": _config(
        "qwen3_moe",
        (48, 2048, 6144, 151936),
        (32, 4, 128),
        **_experts(128, 8, 768),
        norm_topk_prob=True,
    ),
    "qwen3.5-27b": _config(
        "qwen3_5_text", (64, 5120, 17408, 248320), (24, 4, 256), **_qwen3_5(64, 48)
    ),
    "qwen3.5-35b-a3b": _config(
        "qwen3_5_moe_text",
        (40, 2048, 512, 248320),
        (16, 2, 256),
        **_qwen3_5(40, 32),
        **_experts(256, 8, 512),
        shared_expert_intermediate_size=512,
    ),
    "gemma-3-27b": _config(
        "gemma3_text",
        (62, 5376, 21504, 262208),
        (32, 16, 128),
        **_gemma(62, {"rope_type": "linear", "factor": 8.0}),
        query_pre_attn_scalar=168,
    ),
    "gemma-4-31b": _config(
        "gemma4_text",
        (60, 5376, 21504, 262144),
        (32, 16, 256),
        **_gemma(60, {"rope_type": "proportional", "partial_rotary_factor": 0.25}),
        global_head_dim=512,
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
    ),
    "gpt-oss-20b": _config(
        "gpt_oss",
        (24, 2880, 2880, 201088),
        (64, 8, 64),
        layer_types=_layer_types(24, 2, "sliding_attention"),
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
}


def _dflash_for_27b(**more: int) -> dict[str, Any]:
    own = {"block_size": 8, "mask_token_id": 248070, "target_layer_ids": [5, 19, 33, 47, 61]}
    return _config(
        "qwen3",
        (5, 5120, 17408, 248320),
        (32, 8, 128),
        num_target_layers=64,
        layer_types=["sliding_attention"] * 5,
        sliding_window=2048,
        is_causal=False,
        dflash_config=own | more,
    )


# The method "mtp" needs none: its head has the shape of a layer of its model.
DRAFTER_SHAPES = {
    "qwen3.5-27b-dflash": _dflash_for_27b(),
    "qwen3.5-27b-dflash2": _dflash_for_27b(
        conv_kernel_size=2, conv_group_size=16, selector_rank=256, selector_top_k=16
    ),
}

_TURN_START, _TURN_END = "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_config(name: str, folder: Path) -> None:
    config = (MODEL_SHAPES | DRAFTER_SHAPES)[name]
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def write_tokenizer(name: str, folder: Path) -> None:
    """A byte-level one with a made-up word for every other token, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    space = "Ġ"  # As a byte-level vocabulary spells it.
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [space + letter for letter in string.ascii_lowercase]
    words += [f"{space}w{n}" for n in range(len(words), MODEL_SHAPES[name]["vocab_size"] - 2)]
    tokenizer = Tokenizer(models.BPE({w: n for n, w in enumerate(words)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_TURN_START, _TURN_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": _TURN_END, "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
