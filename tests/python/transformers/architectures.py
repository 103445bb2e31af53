"""Holds any of transformers' architectures to eager attention, shrunk and with random weights.

As a program it goes through all of them, or those named, and takes a few minutes.
"""

import collections
import copy
import inspect
import re
import sys
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import fulmen.transformers  # noqa: F401
from fulmen import _core

WIDTH, LENGTH, VOCABULARY, PIXELS = 64, 12, 128, 32
# The first pattern that matches the whole of a setting's name gives its value.
SMALL = {
    r"mamba_n_heads|mamba_num_heads|ssm_heads": 8,
    r"mamba_d_head|mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 16,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"(mamba_)?n_groups|attn_layer_offset|index_kpool": 1,
    r"attention_head_dim": 32,
    r"(.*_)?vocab(ulary)?_size(_.*)?": VOCABULARY,
    r"(.*_)?(token_id|token_index)|(pad|bos|eos|unk|mask)_index": 1,
    r"(.*_)?(num_key_value_heads|n_kv_heads|num_kv_heads|key_value_heads)": 4,
    r"(.*_)?(attention_heads|num_heads|n_heads?)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|kv_channels|dim_head": 16,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|hidden_dim)|d_model|n_embd|dim": WIDTH,
    r"upsample_groups|projection_(size|dim)|(prompt_embed|output_channel)s?": WIDTH,
    r".*intermediate_size.*|.*ffn_(hidden_)?(dim|size)|d_ff|n_inner|mlp_dim|.*lora_rank": 32,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r".*experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|index_topk_blocks|index_block_size": 2,
    r"n_group|topk_group|first_k_dense_replace|index_local_blocks": 1,
    r"sliding_window|attention_chunk_size|index_topk|keep_window_size|local_attention": 4,
    r"image_size": PIXELS,
    r"image_embedding_size": PIXELS // 8,
    r"num_pos_feats": WIDTH // 2,
    r"patch_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# Some defaults leave these open, and can't be built.
REQUIRED = r"vocab_size|head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
DERIVED = ("out_features", "out_indices", "stage_names")
DEPTH = r"(num_|n_)?((hidden|encoder|decoder)_)*layers?|(en|de)coder_num_hidden_layers|depth"

# With eager attention the first gives NaN, and in 5.17 the second isn't causal without a mask.
HELD_TO_SDPA = ("nemotron_asr_streaming_encoder", "moshi")
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "esm": {"pad_token_id": 1, "mask_token_id": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mobilebert": {"true_hidden_size": WIDTH, "intra_bottleneck_size": WIDTH},
    "parakeet_encoder": {"subsampling_conv_channels": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "sam": {"prompt_encoder_config": {"image_size": PIXELS, "patch_size": 8, "hidden_size": WIDTH}},
    "swin": {"depths": [2], "num_heads": [4], "window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(settings):
    depths = {n for name, n in settings.items() if re.fullmatch(DEPTH, name) and type(n) is int}
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
    result = {}
    for name, value in settings.items():
        if name in DERIVED:
            continue
        if value is None and re.fullmatch(REQUIRED, name):
            value = 1
        if name == "per_layer_config" and value:
            value = {kept.index(int(n)): shrunk(x) for n, x in value.items() if int(n) in kept}
        elif name == "rope_parameters" and re.search(
            "vl|omni|glm4v|ocr", settings.get("model_type", "")
        ):
            value = value and value | {"mrope_section": [2, 3, 3]}
        elif isinstance(value, dict) and name != "id2label":
            value = shrunk(value)
        elif type(value) is int and re.fullmatch(DEPTH, name):
            value = min(value, len(kept))
        elif type(value) is int and value > 0:
            value = next((n for key, n in SMALL.items() if re.fullmatch(key, name)), value)
        elif isinstance(value, list) and len(value) in depths and len(value) > kept[-1]:
            value = [value[layer] for layer in kept]
        result[name] = value
    if "qk_rope_head_dim" in result:
        result |= {name: n for name, n in (("head_dim", 8), ("qk_head_dim", 16)) if name in result}
    return result


def model_class(name):
    for table in ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_MAPPING_NAMES"):
        if found := getattr(modeling_auto, table).get(name):
            kind = getattr(transformers, found if isinstance(found, str) else found[0])
            if "CAUSAL" not in table or not transformers.CONFIG_MAPPING[name]().is_encoder_decoder:
                return kind
    raise KeyError(name)


def build(name, implementation, **changes):
    kind = model_class(name)
    settings = shrunk(kind.config_class().to_dict()) | SPECIAL.get(name, {}) | changes
    config = kind.config_class.from_dict(settings)
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config), attn_implementation=implementation)
    if size.num_parameters() > 3e7:
        raise MemoryError(f"{size.num_parameters()} parameters are left")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation=implementation, dtype=torch.float32)
    for weight in model.parameters():
        if weight.dim() >= 2 and weight.is_floating_point():  # Large enough for attention to count.
            weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.numel() else 1)
    return model.eval()


def runs(model):
    """Ways to call the model, by name. Each returns tensors."""
    names = inspect.signature(model.forward).parameters
    ids = torch.randint(2, VOCABULARY, (2, LENGTH))
    mask = torch.tensor([[1, 0, 0] + [1] * (LENGTH - 3), [1] * (LENGTH - 2) + [0] * 2])
    bins = getattr(model.config, "num_mel_bins", 80)
    frames = 2 * getattr(model.config, "max_source_positions", 0)
    inputs = {
        "pixel_values": torch.randn(2, 3, PIXELS, PIXELS),
        "input_values": torch.randn(2, 2000),
        "input_features": torch.randn(2, bins, frames) if frames else torch.randn(2, 64, bins),
    }
    first = next(iter(names))
    main = {first: inputs[first]} if first in inputs else {}
    if "grid_thw" in names and "input_ids" not in names:  # Two images, as rows of patches.
        patch = next(x.weight[0].numel() for x in model.modules() if hasattr(x, "weight"))
        main = {first: torch.randn(24, patch), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in names else {}
    text = {"input_ids": ids, **decoder}
    if "pixel_values" in names and (hasattr(model, "get_text_features") or main):
        text["pixel_values"] = inputs["pixel_values"]

    def generate(model):
        options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        options |= {"min_new_tokens": 2, "max_new_tokens": 2, "attention_mask": mask[1:].flip(1)}
        return model.generate(ids[:1], **options).logits

    def padded(model):
        results = floats_in(model(**text, attention_mask=mask))
        return [x[mask.bool()] if x.shape[:2] == mask.shape else x for x in results]

    found = {"plain": lambda model: floats_in(model(**(main | decoder if main else text)))}
    if "input_ids" in names:
        found["padded"] = padded
    if model.can_generate():
        found["generate"] = generate
    return found


def floats_in(output):
    values = output.values() if isinstance(output, dict) else output
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]


def differences(ours, theirs):
    """The largest error, as a share of the largest value."""
    pairs = [(a.nan_to_num(), b.nan_to_num()) for a, b in zip(ours, theirs, strict=True)]
    return max(float((a - b).abs().max() / b.abs().max().clamp(min=1e-9)) for a, b in pairs)


def attempt(call, *arguments, **keywords):
    torch.manual_seed(1)
    try:
        return call(*arguments, **keywords)
    except Exception as error:
        return error


@torch.no_grad()
def verdict(name, **changes):
    """A word, and details. Only "wrong" and "fails" are faults."""
    eager = attempt(build, name, "sdpa" if name in HELD_TO_SDPA else "eager", **changes)
    if isinstance(eager, Exception):
        return "unbuilt", repr(eager)
    ours = attempt(build, name, "fulmen", **changes)
    if isinstance(ours, Exception):
        refused = isinstance(ours, ValueError) and "fulmen" in str(ours)
        with_sdpa = not isinstance(attempt(build, name, "sdpa", **changes), Exception)
        return "refused" if refused and not with_sdpa else "fails", repr(ours)
    ours.load_state_dict(eager.state_dict())
    ours.set_experts_implementation("fulmen")
    done = []
    with mock.patch.object(_core, "attention", wraps=_core.attention) as kernel:
        for way, run in runs(eager).items():
            expected = attempt(run, eager)
            if isinstance(expected, Exception) or not expected:
                continue
            results = attempt(run, ours)
            if isinstance(results, Exception):
                return "fails", f"{way}: {results!r}"
            if not (error := differences(results, expected)) < 1e-4:
                return "wrong", f"{way}: {error:.2g}"
            done.append(way)
    if not done:
        return "unrun", repr(expected)
    return "same" if kernel.called else "unused", " ".join(done)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    tables = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    counts = collections.Counter()
    for name in sys.argv[1:] or sorted(tables):
        word, details = verdict(name)
        counts[word] += 1
        print(f"{word:8} {name:32} {details[:200]}", flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] + counts["fails"] > 0)
