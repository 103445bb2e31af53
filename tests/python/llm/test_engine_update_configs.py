"""An update from a folder takes the same model in any spelling, and refuses any other."""

import json
import shutil

import pytest
import torch
from checkpoints import edit_json, random_model, save
from families import YARN, model_named
from transformers import AutoModelForCausalLM
from updates import bits, fresh_bits, open_llm, trained

FAMILIES = [
    *("gpt2", "codegen", "llama3", "granite", "phi3", "smollm3", "ministral3", "olmo3", "gemma2"),
    *("gemma3", "gemma4-e", "gemma4-moe", "glm4", "gpt-oss", "qwen2-moe", "qwen3-moe-unusual"),
    *("qwen3-next", "deepseek-v3", "glm4-moe", "minimax-m2"),
]
OTHER_WORDS = {
    "silu": "gelu_new",
    "gelu_new": "silu",
    "gelu_pytorch_tanh": "silu",
    "sliding_attention": "full_attention",
    "full_attention": "sliding_attention",
    "llama3": "linear",
    "yarn": "linear",
}


def changes(value):
    """Copies of a JSON value with one thing changed, and the path to that."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (([key, *path], value | {key: new}) for path, new in changes(member))
    elif isinstance(value, list) and value:
        yield from ((path, [new, *value[1:]]) for path, new in changes(value[0]))
    elif isinstance(value, bool):
        yield [], not value
    elif isinstance(value, int | float):
        yield [], value // 2 if isinstance(value, int) else value * 3
    elif isinstance(value, str) and value in OTHER_WORDS:
        yield [], OTHER_WORDS[value]


@pytest.mark.filterwarnings("ignore:.*has no place for")
@pytest.mark.parametrize("name", FAMILIES)
def test_no_setting_that_changes_the_results_gets_through(name, tmp_path):
    file = save(model_named(name), tmp_path) / "config.json"
    settings = json.loads(file.read_text())
    settings.pop("dtype")
    with open_llm(tmp_path, device="cpu") as llm:
        before = bits(llm)
        for path, changed in changes(settings):
            file.write_text(json.dumps(changed))
            try:
                llm.update_weights(tmp_path)
            except ValueError:
                continue
            if path != ["tie_word_embeddings"]:  # The stored tensors decide that.
                assert fresh_bits(tmp_path, device="cpu") == before, path
        assert bits(llm) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps = 1e-05; expected rms_norm_eps = 1e-06"),
        ({"rope_parameters": {"rope_theta": 5e5}}, r"rope_theta .* = 5e\+05; expected rope_theta"),
        ({"rope_scaling": YARN}, "rope_scaling"),
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, "num_attention_heads = 2"),
        ({"num_hidden_layers": 1}, "num_hidden_layers = 1"),
        ({"model_type": "granite"}, "model_type = granite; expected llama"),
    ],
)
def test_another_model_is_refused_by_name_before_any_weight_changes(change, message, tmp_path):
    model = random_model("llama")
    with open_llm(save(model, tmp_path / "old")) as llm:
        before, new = bits(llm), save(trained(model), tmp_path / "new")
        edit_json(new / "config.json", without=["head_dim"], **change)
        with pytest.raises(ValueError, match=f"config.json describes another model, .*{message}"):
            llm.update_weights(new)
        assert bits(llm) == before


def test_a_head_that_was_trained_apart_is_refused_before_any_weight_changes(tmp_path):
    with open_llm(save(random_model("llama", tie_word_embeddings=True), tmp_path / "old")) as llm:
        before = bits(llm)
        with pytest.raises(ValueError, match="tie_word_embeddings"):
            llm.update_weights(save(random_model("llama"), tmp_path / "new"))
        assert bits(llm) == before


THETA = {"rope_theta": 500.0, "torch_dtype": "float32"}
GEMMA3 = THETA | {"rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
SLIDES = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("name", "older", "options"),
    [
        ("llama2", THETA, {"quantization": "int8"}),
        ("llama2", THETA, {"hf_overrides": {"rope_scaling": YARN, "rms_norm_eps": 0.1}}),
        ("llama2", THETA, {"hf_overrides": {"rope_theta": 70.0}}),
        ("qwen2", THETA | {"use_sliding_window": False, "sliding_window": 9}, {}),
        ("qwen2", THETA | {"use_sliding_window": False}, {"hf_overrides": SLIDES}),
        ("qwen2-moe", THETA | {"rope_scaling": YARN}, {}),
        ("mistral", THETA | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("gemma3", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, {}),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": YARN}, {}),
        ("gpt-oss", THETA, {}),
        ("smollm3", THETA, {}),
    ],
)
def test_what_a_trainer_saves_again_is_taken(name, older, options, tmp_path):
    old = save(model_named(name), tmp_path / "old")
    filled_in = ["rope_parameters", "dtype", "no_rope_layers", *["layer_types"] * (name != "olmo3")]
    edit_json(old / "config.json", without=filled_in, **older)
    model = trained(AutoModelForCausalLM.from_pretrained(old, dtype=torch.bfloat16))
    model.config.update({"use_cache": False, "pad_token_id": 3, "eos_token_id": 4})
    new = save(model, tmp_path / "new")
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    with open_llm(old, dtype="float32", **options) as llm:
        llm.update_weights(new)
        updated = bits(llm)
        (new / "config.json").unlink()
        llm.update_weights(old)
        llm.update_weights(new)
        assert bits(llm) == updated
    shutil.copy(old / "config.json", new)
    assert updated == fresh_bits(new, dtype="float32", **options)


def test_a_trainer_may_save_the_overrides_too(tmp_path):
    old = save(random_model("llama"), tmp_path / "old")
    new = save(trained(random_model("llama", rope_parameters=YARN)), tmp_path / "new")
    with open_llm(old, hf_overrides={"rope_scaling": YARN}) as llm:
        llm.update_weights(new)
        assert bits(llm) == fresh_bits(new)
        edit_json(new / "config.json", rms_norm_eps=0.1)
        with pytest.raises(ValueError, match=r"rms_norm_eps = 0\.1"):
            llm.update_weights(new)
