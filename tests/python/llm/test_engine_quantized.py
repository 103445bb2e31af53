"""Quantised checkpoints as they are published, and weights that are rounded at load."""

import functools
import json
import math
import pydoc_data.topics
import sys

import pytest
import torch
from checkpoints import GPT2, edit_json, edit_weights, folder_of, random_model, random_prompt, save
from logits import PROMPT, all_logprobs
from products import FP8
from quantized_checkpoints import (
    BLOCK_FP8,
    FORMATS,
    MOE,
    WIDE,
    check_same_model,
    in_blocks,
    save_gpt_oss_in_mxfp4,
    save_twice,
    written_by_compressed_tensors,
)
from transformers import AutoModelForCausalLM

import fulmen
from fulmen import LLM, SamplingParams

# compressed-tensors' names for its schemes.
SCHEMES = {
    **dict.fromkeys(("FP8", "FP8_DYNAMIC", "FP8_BLOCK"), "fp8"),
    **{"W8A8": "int8", "NVFP4": "nvfp4", "NVFP4A16": "nvfp4", "MXFP4A16": "mxfp4"},
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.filterwarnings("error:.*has no place for")
def test_what_compressed_tensors_writes_loads_as_it_is(scheme, tmp_path):
    folder, plain = written_by_compressed_tensors(random_model("llama", **WIDE), scheme, tmp_path)
    check_same_model(folder, plain)
    with LLM(folder, quantization=SCHEMES[scheme]) as llm, LLM(plain) as whole:
        assert llm.info.quantization == SCHEMES[scheme]
        assert llm.info.weight_bytes < whole.info.weight_bytes / 2


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_block_fp8(llms_on_target, dtype, family, tmp_path):
    model = random_model(family, **WIDE if family == "llama" else MOE | {"hidden_size": 192})
    exponents = family == "llama"
    folders = save_twice(
        model, tmp_path, lambda w: in_blocks(w, exponents), quantization_config=BLOCK_FP8
    )
    check_same_model(*folders, dtype)


def as_modelopt_nvfp4(weight):
    values, scales, blocks = quantized = fulmen.quantize(weight, "nvfp4")
    one = scales.mean()
    stored = {
        "weight": values,
        "weight_scale": blocks,
        "weight_scale_2": one,
        "input_scale": one.clone(),
    }
    return stored, quantized._replace(scales=one.expand_as(scales)).dequantize()


def as_modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(FP8)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def as_modelopt_blocks(weight):
    stored, numbers = in_blocks(weight)
    scales = stored.pop("weight_scale_inv")[:, None, :, None].contiguous()
    return stored | {"weight_scale": scales}, numbers


def as_modelopt(format, weight):
    values, scales, blocks = quantized = fulmen.quantize(weight, format)
    stored = {"weight": values, "weight_scale": scales if blocks is None else blocks}
    return stored, quantized.dequantize()


# By quant_algo: the writer of a layer, and the group_size that comes with it.
MODELOPT = {
    "FP8": (as_modelopt_fp8, 16),
    "FP8_PB_WO": (as_modelopt_blocks, 128),
    "W8A16": (functools.partial(as_modelopt, "int8"), None),
    "NVFP4": (as_modelopt_nvfp4, 16),
    "W4A16_NVFP4": (as_modelopt_nvfp4, 16),
    "MXFP4": (functools.partial(as_modelopt, "mxfp4"), 32),
}


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("method", MODELOPT)
@pytest.mark.filterwarnings("error:.*has no place for")
def test_modelopt(method, place, tmp_path):
    convert, size = MODELOPT[method]
    model = random_model("qwen3_moe", **MOE | {"hidden_size": 192 if size == 128 else 64})
    folder, plain = save_twice(model, tmp_path, convert)
    settings = {"quant_algo": method, "group_size": size, "kv_cache_quant_algo": "FP8"}
    if place == "config.json":
        edit_json(folder / place, quantization_config=settings | {"quant_method": "modelopt"})
    else:
        edit_json(folder / place, quantization=settings)
    check_same_model(folder, plain)


def test_modelopt_mixes_formats_by_layer(llms_on_target, tmp_path):
    """FP8 attention beside 4-bit experts, as NVIDIA publishes Qwen's."""

    def convert(weight):
        is_expert = MOE["moe_intermediate_size"] in weight.shape
        return (as_modelopt_nvfp4 if is_expert else as_modelopt_fp8)(weight)

    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    }
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    config = mixed | {"quantized_layers": layers}
    model = random_model("qwen3_moe", **MOE)
    folder, plain = save_twice(model, tmp_path, convert, quantization_config=config)
    check_same_model(folder, plain)
    rows = len(PROMPT) - 1
    exact, rounded = (all_logprobs(folder, fp8_activations=on)[1][:rows] for on in (False, True))
    assert 0 < (rounded - exact).abs().mean() < exact.std() / 4
    layers["lm_head"] = {"quant_algo": "MXFP8"}
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=r'lm_head\.quant_algo is "MXFP8"'):
        LLM(folder)


@pytest.mark.filterwarnings("error:.*has no place for")
def test_other_spellings_of_fp8(tmp_path):
    """MiniMax-M2's, and that of compressed-tensors' early releases."""

    def convert(weight):
        stored, numbers = as_modelopt_fp8(weight)
        zeros = {f"{of}_zero_point": torch.zeros(1).to(FP8) for of in ("weight", "input")}
        return stored | zeros, numbers

    folder, plain = save_twice(random_model("llama"), tmp_path, convert)
    for settings in ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, group(actorder=False)):
        edit_json(folder / "config.json", quantization_config=settings)
        check_same_model(folder, plain)


def test_gpt_oss_in_mxfp4(llms_on_target, dtype, tmp_path):
    check_same_model(*save_gpt_oss_in_mxfp4(tmp_path), dtype)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_weights_are_rounded_at_load_as_quantize_rounds_them(
    llms_on_target, family, format, tmp_path
):
    model = random_model(family, **WIDE if family == "llama" else MOE)
    folders = save_twice(
        model, tmp_path, lambda w: ({"weight": w}, fulmen.quantize(w, format).dequantize())
    )
    check_same_model(*folders, torch.float16, quantization=format)


def prompt_scores(folder, prompt, **options):
    with LLM(folder, quantization="fp8", **options) as llm:
        (scored,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in scored.prompt_logprobs[1:]])


def rounded_rows(x):
    return fulmen.quantize(x.reshape(-1, x.shape[-1]), "fp8").dequantize().view_as(x)


@pytest.mark.parametrize("kind", ["rows", "blocks", "parallel mlp", "experts", "experts, short"])
@torch.no_grad()
def test_fp8_activations_are_each_token_s_inputs_rounded(
    llms_on_target, kind, tmp_path, monkeypatch
):
    has_blocks = kind not in ("rows", "parallel mlp")
    if kind == "parallel mlp":
        model = random_model("codegen", rotary_dim=8, n_layer=1)
    elif kind.startswith("experts"):
        sizes = MOE | {"hidden_size": 256, "moe_intermediate_size": 256}
        model = random_model("qwen3_moe", **sizes, num_hidden_layers=1)
    else:
        model = random_model("llama", **WIDE, num_hidden_layers=1)
    if has_blocks:
        folder, _ = save_twice(model, tmp_path, in_blocks, quantization_config=BLOCK_FP8)
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "plain", experts_implementation="eager"
        )
    else:
        folder = save(model, tmp_path)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = layer.weight if has_blocks else rounded_rows(layer.weight)
            layer.register_forward_pre_hook(lambda _, inputs: rounded_rows(*inputs))

    def linear(x, weight, bias=None, plain=torch.nn.functional.linear):
        is_expert = not isinstance(weight, torch.nn.Parameter)
        return plain(rounded_rows(x) if is_expert else x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    ids = torch.tensor(prompt := random_prompt(40 if kind.endswith("short") else 100))
    expected = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]

    # A value that lies near a tie may be rounded the other way, so not every token agrees.
    rounded, exact = (
        (prompt_scores(folder, prompt, dtype="float32", fp8_activations=on) - expected)
        .abs()
        .median()
        for on in (True, False)
    )
    assert rounded < exact / 2


def test_fp8_activations_follow_the_options_and_never_the_step(llms_on_target, tmp_path):
    folder = save(random_model("llama", **WIDE, max_position_embeddings=256), tmp_path)
    for length in (20, 140):
        scores = functools.partial(prompt_scores, folder, random_prompt(length), dtype="float16")
        exact, rounded = scores(fp8_activations=False), scores(fp8_activations=True)
        assert 0 < (rounded - exact).abs().mean() < exact.std() / 4
        assert torch.equal(scores(), rounded if llms_on_target.backend == "sm90" else exact)
    for options in ({}, {"fp8_activations": True}):
        fixed = functools.partial(scores, reproducible=True, **options)
        assert torch.equal(fixed(), fixed(max_num_batched_tokens=19))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_checkpoint_of_fp8_weights_alone_keeps_its_activations(llms_on_target, key, tmp_path):
    model = random_model("llama", **WIDE)
    folder, plain = save_twice(model, tmp_path, as_modelopt_fp8, **{key: group(strategy="tensor")})
    check_same_model(folder, plain, torch.float16, fp8_activations=None)


def test_an_fp8_cache_takes_the_checkpoint_s_scales(tmp_path):
    def enlarge_values(tensors, scale=None):
        for name in [name for name in tensors if name.endswith("v_proj.weight")]:
            if scale:
                tensors[name.replace("v_proj.weight", "v_scale")] = torch.tensor([scale])
            else:
                tensors[name] *= 4096
                tensors[name.replace("v_proj", "o_proj")] /= 4096

    folder = save(random_model("llama"), tmp_path)
    usual = all_logprobs(folder, kv_cache_dtype="fp8")[1]
    edit_weights(folder, enlarge_values)
    assert (all_logprobs(folder, kv_cache_dtype="fp8")[1] - usual).abs().max() > 0.5
    edit_weights(folder, lambda tensors: enlarge_values(tensors, 4096.0))
    torch.testing.assert_close(all_logprobs(folder, kv_cache_dtype="fp8")[1], usual)


def test_random_weights_of_a_quantised_checkpoint_are_in_its_format(llms_on_target, tmp_path):
    folder, _ = save_gpt_oss_in_mxfp4(tmp_path)
    with LLM(folder, load_format="dummy", dtype="float16", max_model_len=64) as llm:
        (completion,) = llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))
        assert (llm.info.quantization, completion.finish_reason) == ("mxfp4", "length")


def group(**weights):
    usual = {"num_bits": 8, "type": "float", "strategy": "channel"}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"weights": usual | weights}},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, 'quant_method is "hqq"; expected one of "fp8"'),
        ({"bits": 4}, "quant_method is missing"),
        (BLOCK_FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size\[0\] is 1; expected 128"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
        (group() | {"format": "marlin-24"}, 'format is "marlin-24"'),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (group() | {"transform_config": {"config_groups": {}}}, "transform_config is an object"),
        (group(type="int", num_bits=4), "num_bits is 4; expected 8 for integers"),
        (group(symmetric=False), "symmetric is false"),
        (group(strategy="group", group_size=32), 'strategy is "group"'),
        (group(num_bits=4, strategy="group", group_size=64), "group_size is 64; expected 32"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{Q}_scale_inv"), f"tensor {Q}_scale is missing"),
        (lambda t: t.update({f"{Q}_scale_inv": torch.ones(3, 2)}), r"has shape \[3, 2\]; expected"),
        (lambda t: t.update({f"{Q}_scale_inv": torch.ones(0)}), r"has shape \[0\]; expected"),
        (lambda t: t[f"{Q}_scale_inv"].fill_(math.nan), "a scale that is not finite"),
        (lambda t: t.update({Q: t[Q].float()}), "q_proj and .*k_proj are quantised in different"),
        (lambda t: t.update({Q: t[Q].to(torch.float8_e5m2)}), "has dtype F8_E5M2"),
    ],
)
def test_a_damaged_layer_is_named(edit, message, tmp_path):
    folder, _ = save_twice(
        random_model("llama", **WIDE), tmp_path, in_blocks, quantization_config=BLOCK_FP8
    )
    edit_weights(folder, edit)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_formats_that_cannot_be_had_are_refused(tmp_path):
    folder, plain = save_twice(
        random_model("llama"), tmp_path, in_blocks, quantization_config=BLOCK_FP8
    )
    with pytest.raises(ValueError, match='quantization is "nvfp4"; expected none or "fp8"'):
        LLM(folder, quantization="nvfp4")
    with pytest.raises(ValueError, match="q_proj has 48 inputs; expected a multiple of 32"):
        LLM(plain, quantization="mxfp4")
    with pytest.raises(ValueError, match="quantization is 'awq'; expected one of"):
        LLM(plain, quantization="awq")
    with pytest.raises(ValueError, match="fp8_activations came with no FP8 weights"):
        LLM(plain, quantization="int8", fp8_activations=True)


@pytest.mark.heavy
@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the bounds are for Python 3.12's text")
def test_gpt2_s_perplexity_survives_fp8_and_is_pytorch_s_in_fp4():
    folder, text = folder_of(GPT2), pydoc_data.topics.topics["execmodel"]

    def perplexity(format, **options):
        with LLM(folder, quantization=format, **options) as llm:
            tokens = llm.tokenizer.encode(" ".join(text.split()))[:512]
            (scored,) = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return tokens, math.exp(-sum(x.logprob for x in scored.prompt_logprobs[1:]) / 511)

    bound = 1.02 * perplexity(None)[1]
    for rounds_inputs in (False, True):
        assert perplexity("fp8", fp8_activations=rounds_inputs)[1] <= bound
    for format in ("mxfp4", "nvfp4"):
        tokens, ours = perplexity(format)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
            False
        )
        for weight in (x for x in model.transformer.h.parameters() if x.ndim == 2):
            weight.copy_(fulmen.quantize(weight.T.clone(), format).dequantize().T)
        ids = torch.tensor([tokens])
        assert ours == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=0.02)
