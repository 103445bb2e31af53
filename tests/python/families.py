"""Small models of every family, each with the settings that set it apart."""

from checkpoints import VOCABULARY, random_model
from transformers import GptOssConfig

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WINDOWS = {"use_sliding_window": True, "sliding_window": 6}
LAYER_TYPES = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = LAYER_TYPES | {"head_dim": 16, "query_pre_attn_scalar": 11}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 6,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 9.0,
}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2-unusual": (
        "gpt2",
        {
            "activation_function": "gelu",
            "n_inner": 50,
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
            "layer_norm_epsilon": 0.1,
        },
    ),
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral-unwindowed": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WINDOWS | {"max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-unusual": (
        "qwen3",
        WINDOWS
        | {
            "head_dim": 32,
            "attention_bias": True,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": YARN
            | {"truncate": False, "beta_fast": 3, "mscale": 2.0, "mscale_all_dim": 0.5},
        },
    ),
    "llama-d64": ("llama", {"hidden_size": 256, "intermediate_size": 512}),
    "qwen3-d128": ("qwen3", {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}),
    "codegen": ("codegen", {"rotary_dim": 8, "n_head": 4}),
    "codegen-wide": ("codegen", {"n_embd": 1024, "n_layer": 1, "n_inner": 64, "rotary_dim": 64}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {key: value for key, value in GEMMA4.items() if key != "hidden_size_per_layer_input"},
    ),
    "gemma4-d512": ("gemma4_text", GEMMA4 | {"head_dim": 256, "global_head_dim": 512}),
    "gemma4-e": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCABULARY,
            "num_hidden_layers": 6,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "layer_types": ["sliding_attention"] * 3
            + ["full_attention", "sliding_attention", "full_attention"],
        },
    ),
    "glm4": ("glm4", {"head_dim": 16}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.3,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
        },
    ),
    "ministral": ("ministral", LAYER_TYPES | {"head_dim": 16}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 16, "factor": 8.0, "llama_4_scaling_beta": 0.5},
        },
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": (
        "olmo3",
        LAYER_TYPES
        | {
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default"},
            }
        },
    ),
    "phi3": ("phi3", {"head_dim": 16, "partial_rotary_factor": 0.75, "sliding_window": 9}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-d128": (
        "qwen3_5_text",
        HYBRID | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    ),
    "smollm3": ("smollm3", WINDOWS | {"no_rope_layer_interval": 2}),
}
# Older releases of transformers ignore the setting, and take 7.
LIMIT = 1.5 if hasattr(GptOssConfig(), "swiglu_alpha") else 7.0
SIGMOID = {"n_routed_experts": 12, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
GROUPS = SIGMOID | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
SHARED = {"num_experts": 5, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
EXPERTS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 9, "moe_intermediate_size": 24, "norm_topk_prob": True},
    ),
    "qwen3-moe-unusual": (
        "qwen3_moe",
        WINDOWS
        | {"num_experts": 5, "moe_intermediate_size": 20, "num_hidden_layers": 4}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "sliding_window": 7,
            "swiglu_limit": LIMIT,
            "rope_parameters": YARN,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "moe_intermediate_size": 32},
    ),
    "qwen2-moe": ("qwen2_moe", WINDOWS | SHARED),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "qwen3-next": (
        "qwen3_next",
        HYBRID | SHARED | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    ),
    "glm4-moe": (
        "glm4_moe",
        GROUPS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 5, "head_dim": 16, "partial_rotary_factor": 0.5},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        GROUPS
        | LATENT
        | {"n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3-unusual": (
        "deepseek_v3",
        GROUPS | LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        SIGMOID | LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "attention_bias": True},
    ),
}


def with_experts(name, chooses_all=False, **changes):
    family, settings = EXPERTS[name]
    top_k = "top_k_experts" if family == "gemma4_text" else "num_experts_per_tok"
    changes[top_k] = 2
    if chooses_all:
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        changes[top_k] = max(settings.get(key, 0) for key in keys)
        changes |= {"topk_group": settings["n_group"]} if "n_group" in settings else {}
    return random_model(family, **settings | changes)


def model_named(name, **changes):
    """With every expert chosen, so that rounding can't change the choice."""
    if name in EXPERTS:
        return with_experts(name, chooses_all=True, **changes)
    family, settings = MODELS[name]
    return random_model(family, **settings | changes)
