"""What every family must combine with, and the forms in which the newer ones are published."""

import json

import pytest
import torch
import transformers
from checkpoints import edit_json, edit_weights, greedy, random_model, random_prompt, save
from families import EXPERTS, LAYER_TYPES, MODELS, YARN, model_named
from logits import PROMPT, all_logprobs, check_against_transformers
from quantized_checkpoints import BLOCK_FP8, check_same_model, in_blocks
from thread_ranks import two_ranks
from updates import bits, fresh_bits, open_llm

import fulmen
from fulmen import LLM

NEWER = [
    *("gemma4", "gemma4-e", "gemma4-moe", "qwen3.5", "qwen3.5-moe", "qwen3-next"),
    *("gemma2", "gemma3", "glm4", "granite", "ministral3", "olmo3", "phi3", "smollm3"),
    *("qwen2-moe", "glm4-moe", "minimax-m2", "deepseek-v3", "deepseek-v3-unusual"),
]


@pytest.fixture(scope="module", params=NEWER)
def model(request):
    return model_named(request.param, hidden_size=64, intermediate_size=96)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


def test_an_fp8_cache_is_close(llms_on_target, folder):
    rows = len(PROMPT) - 1  # Which are the same whatever is generated.
    exact = all_logprobs(folder, dtype="float32")[1][:rows]
    error = all_logprobs(folder, dtype="float32", kv_cache_dtype="fp8")[1][:rows] - exact
    assert 0 < error.norm() / exact.norm() < 0.04


def test_weights_are_rounded_at_load(llms_on_target, model, folder, tmp_path):
    exact = ("kv_b_proj.", "in_proj_a.", "in_proj_b.", "in_proj_ba.", "router.")

    def round_layers(tensors):
        for name, weight in tensors.items():
            is_layer = any(part in name for part in ("_proj", ".experts.", "input_gate"))
            if is_layer and weight.ndim > 1 and not any(part in name for part in exact):
                weight.copy_(fulmen.quantize(weight, "int8").dequantize())

    edit_weights(save(model, tmp_path), round_layers)
    check_same_model(folder, tmp_path, quantization="int8")


def test_a_checkpoint_in_block_fp8(llms_on_target, model, tmp_path):
    folder, plain, numbers = save(model, tmp_path / "fp8"), save(model, tmp_path / "plain"), {}

    def quantize(tensors):
        layers = [name for name in tensors if "_proj" in name or ".experts." in name]
        for name in [name for name in layers if tensors[name].ndim == 2]:
            stored, numbers[name] = in_blocks(tensors[name])
            tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}

    edit_weights(folder, quantize)
    edit_weights(plain, lambda tensors: tensors.update(numbers))
    edit_json(folder / "config.json", quantization_config=BLOCK_FP8)
    check_same_model(folder, plain)


def test_two_ranks_give_what_one_does(folder):
    tokens, expected = all_logprobs(folder)
    with two_ranks():
        sharded_tokens, logprobs = all_logprobs(folder, threads=1)
    assert sharded_tokens == tokens
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)


def test_a_request_s_bits_don_t_depend_on_its_chunks(llms_on_target, folder):
    options = {"dtype": "bfloat16", "reproducible": True}
    whole = all_logprobs(folder, max_num_batched_tokens=64, **options)[1]
    assert torch.equal(all_logprobs(folder, **options)[1], whole)


@pytest.mark.parametrize(
    "name", [*NEWER, "gpt-oss", "mixtral", "qwen3", "mistral", "gemma4-unified"]
)
def test_settings_that_are_left_out_are_transformers_defaults(name, tmp_path):
    model = model_named(name)
    folder = save(model, tmp_path)
    expected = all_logprobs(folder)[1]
    settings = json.loads((folder / "config.json").read_text())
    usual = transformers.AutoConfig.for_model(settings["model_type"]).to_dict()
    same = [key for key in settings if key != "model_type" and usual.get(key, ...) == settings[key]]
    edit_json(folder / "config.json", without=same)
    assert torch.equal(all_logprobs(folder)[1], expected), same


@pytest.mark.filterwarnings("error:.*has no place for")
@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("outer", "name"),
    [
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4-e"),
        ("gemma4_unified", "gemma4-unified"),
        ("qwen3_5", "qwen3.5"),
        ("mistral3", "ministral3"),
    ],
)
def test_a_multimodal_checkpoint_runs_as_its_text_model(outer, name, original_format, tmp_path):
    text = model_named(name, tie_word_embeddings=outer.startswith("gemma"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 48}
    config = transformers.AutoConfig.for_model(
        outer,
        text_config=text.config.to_dict(),
        vision_config=None if outer.startswith("gemma4") else vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    folder = save(whole, tmp_path / "whole", save_original_format=original_format)
    assert torch.equal(all_logprobs(folder)[1], all_logprobs(save(text, tmp_path / "text"))[1])
    for load_format in ("auto", "dummy"):  # An update passes over the same tensors.
        with open_llm(folder, load_format=load_format) as llm:
            llm.update_weights(folder)
            llm.update_weights(whole.state_dict())
            assert bits(llm) == fresh_bits(folder)


def test_gemma_3_s_older_spelling_of_its_layers(tmp_path):
    folder = save(model_named("gemma3"), tmp_path)
    expected = all_logprobs(folder)[1]
    edit_json(
        folder / "config.json",
        without=["rope_parameters", "layer_types"],
        rope_theta=900.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window_pattern=2,
    )
    assert torch.equal(all_logprobs(folder)[1], expected)
    assert LLM(folder).info.max_model_len == 128


def test_olmo_3_s_one_set_of_rope_parameters_scales_only_its_full_layers(tmp_path):
    """As transformers 5.0 to 5.2 saved it."""
    rope = YARN | {"rope_theta": 700.0}
    plain = {"rope_type": "default", "rope_theta": 700.0}
    by_type = {"full_attention": rope, "sliding_attention": plain}
    folder = save(model_named("olmo3", rope_parameters=by_type), tmp_path)
    expected = all_logprobs(folder)[1]
    edit_json(folder / "config.json", rope_parameters=rope)
    assert torch.equal(all_logprobs(folder)[1], expected)


def test_smollm3_s_layer_types_decide_its_windows(tmp_path):
    folder = save(model_named("smollm3"), tmp_path)
    edit_json(folder / "config.json", use_sliding_window=False)
    check_against_transformers(folder, torch.float32)


@pytest.mark.parametrize("name", ["mixtral", "phi3", "ministral3", "qwen3-moe", "mistral"])
def test_layer_types_count_only_where_transformers_reads_them(name, tmp_path):
    folder = save(model_named(name, head_dim=16), tmp_path)
    edit_json(folder / "config.json", use_sliding_window=True, **LAYER_TYPES)
    check_against_transformers(folder, torch.float32)


def test_a_mistral_in_a_multimodal_checkpoint_ignores_layer_types(tmp_path):
    folder = save(model_named("mistral", sliding_window=6), tmp_path)
    expected = all_logprobs(folder)[1]
    text = json.loads((folder / "config.json").read_text()) | LAYER_TYPES
    edit_json(folder / "config.json", without=text, model_type="mistral3", text_config=text)
    assert transformers.AutoConfig.from_pretrained(folder).text_config.model_type == "mistral"
    assert torch.equal(all_logprobs(folder)[1], expected)


@pytest.mark.parametrize("name", ["qwen2", "qwen2-moe", "qwen3"])
def test_layer_types_may_not_contradict_use_sliding_window(name, tmp_path):
    folder = save(model_named(name), tmp_path)
    edit_json(folder / "config.json", use_sliding_window=False, **LAYER_TYPES)
    with pytest.raises(ValueError, match=r"layer_types\[0\] is .* use_sliding_window is false"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "rope", "message"),
    [
        ("qwen3", {"full_attention": YARN}, "rope_parameters.full_attention is an object"),
        ("gemma3", YARN, 'expected settings for "full_attention"'),
        ("gpt-oss", None, "rope_parameters is null"),
    ],
)
def test_rope_settings_of_another_family_s_form_are_refused(name, rope, message, tmp_path):
    folder = save(model_named(name), tmp_path)
    edit_json(folder / "config.json", rope_parameters=rope)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_gemma_4_s_published_spelling_of_its_heads(tmp_path):
    folder = save(model_named("gemma4"), tmp_path)
    expected = all_logprobs(folder)[1]
    heads = {"global_head_dim": 64, "num_global_key_value_heads": 1}
    edit_json(folder / "config.json", without=["per_layer_config"], **heads)
    assert torch.equal(all_logprobs(folder)[1], expected)


def test_narrow_layers_share_their_pages_with_no_room_wasted(tmp_path):
    types = ["sliding_attention", "sliding_attention", "full_attention"]
    folder = save(model_named("gemma4", num_hidden_layers=3, layer_types=types), tmp_path)
    with LLM(folder, block_size=1, dtype="float32") as llm:
        assert llm.info.page_bytes == 2 * 4 * (2 * 16 + 2 * 16 + 1 * 64)


@pytest.mark.parametrize("trained", [64, 32])
def test_longrope_follows_max_model_len(llms_on_target, trained, tmp_path):
    factors = {
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 3.0, 5.0, 7.0, 9.0],
    }
    rope = factors | {"rope_type": "longrope"}
    model = random_model("phi3", rope_parameters=rope, original_max_position_embeddings=trained)
    folder = save(model, tmp_path)
    assert LLM(folder).info.max_model_len == trained
    check_against_transformers(folder, torch.float32, max_model_len=64)


@pytest.mark.parametrize(("trained", "length"), [(64, None), (32, 57)])
def test_dynamic_rope_follows_max_model_len(llms_on_target, trained, length, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    model = random_model("llama", rope_parameters=rope, max_position_embeddings=trained)
    tokens, ours = all_logprobs(save(model, tmp_path), dtype="float32", max_model_len=length)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(ours.float(), expected, rtol=0, atol=1e-4)


def test_a_model_of_windows_alone_outruns_its_cache(llms_on_target, tmp_path):
    folder = save(model_named("gemma3", layer_types=["sliding_attention"] * 2), tmp_path)
    prompt, options = random_prompt(100), {"block_size": 4, "reproducible": True}
    with (
        LLM(folder, **options) as large,
        LLM(folder, num_gpu_blocks_override=5, **options) as small,
    ):
        assert small.generate([prompt], greedy(20)) == large.generate([prompt], greedy(20))


def test_a_latent_cache_holds_only_the_latent_vector(tmp_path):
    settings = EXPERTS["deepseek-v3"][1]
    with LLM(save(model_named("deepseek-v3"), tmp_path), block_size=1, dtype="float32") as llm:
        assert llm.info.page_bytes == 2 * 4 * (
            settings["kv_lora_rank"] + settings["qk_rope_head_dim"]
        )


def test_hf_overrides_stand_for_config_json(tmp_path):
    folder = save(model_named("llama3"), tmp_path / "llama3")
    rope = MODELS["llama-linear"][1]["rope_parameters"]
    expected = all_logprobs(save(model_named("llama-linear"), tmp_path / "linear"))[1]
    edit_json(folder / "config.json", architectures=["LlamaModel"], rope_scaling={"type": "yarn"})
    overrides = {"rope_parameters": rope, "architectures": None}
    assert torch.equal(all_logprobs(folder, hf_overrides=overrides)[1], expected)
    with pytest.raises(ValueError, match="hf_overrides: vocab_size is 0"):
        LLM(folder, hf_overrides=overrides | {"vocab_size": 0})
