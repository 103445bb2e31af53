"""Checkpoints in the forms that people have them, damaged ones, and the engine's options."""

import math
import shutil
import struct
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import EOS, edit_json, edit_weights, greedy, random_model, save

from fulmen import LLM, SamplingParams

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a mödel")


def answer(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.generate("Hello", greedy(8, logprobs=3))


def test_shards_give_the_same_model(original, tmp_path):
    sharded = save(random_model("llama"), tmp_path, max_shard_size="20KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 5
    assert answer(sharded) == answer(original)
    shards[2].unlink()
    with pytest.raises(ValueError, match=shards[2].name):
        LLM(sharded)


def test_unaligned_tensors_give_the_same_model(original, folder):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header, data = content[8 : 8 + length], content[8 + length :]
    path.write_bytes(struct.pack("<Q", length + 1) + header + b" " + data)
    assert answer(folder) == answer(original)


def test_converting_at_load_rounds_as_torch_does(original, tmp_path):
    rounded = save(random_model("llama").bfloat16(), tmp_path)
    assert answer(original, dtype="bfloat16") == answer(rounded)
    assert answer(original, dtype=torch.bfloat16) != answer(original)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_dtype_comes_from_the_config_or_else_the_weights(folder, key):
    edit_json(folder / "config.json", without=["dtype"], **{key: "float16"})
    assert LLM(folder).info.dtype == "float16"
    edit_json(folder / "config.json", without=[key])
    edit_weights(
        folder, lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()})
    )
    assert LLM(folder).info.dtype == "bfloat16"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", ["wte.weight", "lm_head.weight"])
def test_gpt2_loads_without_its_prefix_and_with_its_masks(tmp_path, table):
    folder = save(random_model("gpt2"), tmp_path)
    expected = answer(folder)

    def to_old_form(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors[table] = tensors.pop("wte.weight")
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)

    edit_weights(folder, to_old_form)
    assert answer(folder) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(DOWN), f"tensor {DOWN} is missing"),
        (lambda t: t.pop("lm_head.weight"), "tensor lm_head.weight is missing"),
        (
            lambda t: t.update({DOWN: t[DOWN].T.contiguous()}),
            rf"{DOWN} has shape \[72, 48\]; expected \[48, 72\]",
        ),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.int8)}), f"{DOWN} has dtype I8"),
    ],
)
def test_a_bad_tensor_is_named(folder, edit, message):
    edit_weights(folder, edit)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_a_file_that_is_cut_short_names_a_tensor(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"cut short: tensor model\.norm\.weight"):
        LLM(folder)


def test_weights_that_the_config_leaves_out_get_a_warning(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"9 of the stored tensors, such as model\.layers\.1"):
        LLM(folder)


@pytest.mark.parametrize(
    "name", ["model.layers.1.mlp.down_proj.bias", "model.embed_norm.weight", "lm_head.bias"]
)
def test_a_weight_inside_the_model_is_never_passed_over(folder, name):
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(48)}))
    with pytest.raises(ValueError, match=f"tensor {name} has no place in the model"):
        LLM(folder)


@pytest.mark.filterwarnings("error")
def test_layers_that_only_draft_are_left_unread(folder):
    edit_json(folder / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    assert answer(folder)[0].token_ids


def test_an_adapter_beside_the_weights_is_refused(folder):
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    with pytest.raises(ValueError, match=r"adapter_config\.json describes an adapter"):
        LLM(folder)


def test_codegen2_is_refused(tmp_path):
    folder = save(random_model("codegen", rotary_dim=8), tmp_path)
    edit_json(folder / "config.json", head_dim=12)
    with pytest.raises(ValueError, match=r"head_dim is 12.*CodeGen2"):
        LLM(folder)


def test_what_is_never_read_may_be_odd(original, folder):
    limits = [-math.inf, math.nan, 'a "NaN" \\', math.inf]
    edit_json(folder / "config.json", time_step_limit=limits)
    edit_json(folder / "model.safetensors.index.json", weight_map={DOWN: "gone.safetensors"})
    assert answer(folder) == answer(original)


def test_a_link_to_nothing_is_no_absent_file(folder):
    (folder / "hf_quant_config.json").symlink_to("nowhere")
    with pytest.raises((ValueError, OSError), match=r"hf_quant_config\.json"):
        LLM(folder)


def test_the_files_may_change_once_the_model_is_loaded(folder):
    with LLM(folder, enable_prefix_caching=False) as llm:
        expected = llm.generate("Hello", greedy(8))
        assert str(folder) not in Path("/proc/self/maps").read_text()
        (folder / "model.safetensors").write_bytes(b"")
        assert llm.generate("Hello", greedy(8)) == expected


def test_weights_that_are_not_finite_end_the_request_and_say_so(folder):
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][7].fill_(torch.nan))
    with LLM(folder, num_gpu_blocks_override=2, enable_prefix_caching=False) as llm:
        expected = llm.generate([[1, 2]], greedy(4))
        with pytest.warns(RuntimeWarning, match="not finite"):
            bad, *good = llm.generate([[7] * 9, [1, 2], [1, 2]], greedy(4))
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert good == expected * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, 'model_type is "bert"; expected one of codegen, deepseek_v3, '),
        ({"rope_scaling": {"type": "mrope", "factor": 2}}, 'rope_scaling.type is "mrope"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor is missing"),
        ({"is_causal": False}, "is_causal is false; expected true"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config is an object"),
        ({"transformers_weights": "other.safetensors"}, 'transformers_weights is "other'),
        ({"architectures": ["LlamaModel"]}, r'architectures\[0\] is "LlamaModel"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "a model that generates text"),
        ({"rms_norm_eps": math.inf}, 'rms_norm_eps is "Infinity"; expected a number'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            'quant_method is "bitsandbytes"',
        ),
        ({"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3; expected a divisor"),
        ({"head_dim": 520}, "head_dim is 520"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "300"}, 'vocab_size is "300"'),
        ({"dtype": "float64"}, 'dtype is "float64"'),
    ],
)
def test_a_bad_setting_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        LLM(folder)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cuda:99"}, RuntimeError, "can't run on cuda:99"),
        ({"device": "tpu"}, ValueError, "device is 'tpu'"),
        ({"dtype": "int4"}, ValueError, "dtype is 'int4'; expected one of auto"),
        ({"kv_cache_dtype": "float16"}, ValueError, "kv_cache_dtype is float16"),
        ({"load_format": "pt"}, ValueError, "load_format is 'pt'"),
        ({"max_model_len": 129}, ValueError, "max_model_len is 129; expected at most 128"),
        ({"max_num_seqs": 0}, ValueError, "max_num_seqs is 0"),
        ({"max_num_seqs": 2**40}, ValueError, "max_num_seqs is 1099511627776"),
        ({"block_size": "16"}, TypeError, "block_size is '16'"),
        ({"kv_cache_memory_bytes": 10}, ValueError, "expected at least one page, 6144"),
    ],
)
def test_a_bad_option_is_named(original, options, error, message):
    with pytest.raises(error, match=message):
        LLM(original, **options)


def test_the_context_may_be_what_the_cache_holds(original):
    for pages, context in ((3, 48), (99, 128)):
        assert (
            LLM(original, max_model_len=-1, num_gpu_blocks_override=pages).info.max_model_len
            == context
        )


def test_a_missing_folder_or_file_is_named(folder):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        LLM(folder / "nothing")
    with pytest.raises(NotADirectoryError, match="expected the folder"):
        LLM(str(folder / "model.safetensors"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pickled weights.*save_pretrained"):
        LLM(folder)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        LLM(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"config\.json: No such file"):
        LLM(folder, skip_tokenizer_init=True)


def test_dummy_weights_need_only_the_config(original, tmp_path):
    shutil.copy(original / "config.json", tmp_path)
    with LLM(tmp_path, load_format="dummy") as llm:
        assert llm.info.weight_bytes == LLM(original).info.weight_bytes
        (completion,) = llm.generate([[1, 2]], greedy(5))
        assert (len(completion.token_ids), completion.text) == (5, "")
        with pytest.raises(ValueError, match=r"text prompts need a tokenizer.*tokenizer\.json"):
            llm.generate("Hello")
    assert answer(tmp_path, load_format="dummy", tokenizer=original)[0].prompt_token_ids[1] == 72


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_of_several_end_tokens_stops(folder, file):
    tokens = answer(folder)[0].token_ids
    edit_json(folder / file, eos_token_id=[EOS, tokens[3], 10**6])
    (completion,) = LLM(folder).generate("Hello", SamplingParams(temperature=0))
    assert completion.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert (completion.finish_reason, completion.stop_reason) == ("stop", tokens[3])


def test_unset_options_follow_the_generation_config(original, folder):
    defaults = {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.3}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    edit_json(folder / "generation_config.json", do_sample=True, **defaults)

    def sample(folder, **options):
        return LLM(folder).generate("Hello", SamplingParams(max_tokens=30, seed=1, **options))

    assert sample(folder) == sample(original, **defaults)
    assert sample(folder, **neutral) == sample(original) != sample(folder)


def test_loading_shows_progress_on_a_terminal(original, monkeypatch, capsys):
    LLM(original)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    LLM(original)
    assert "Loading weights" in capsys.readouterr().err


def resident_bytes(kind):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"Rss{kind}:")[1].split()[0]) * 1024


def test_weights_are_held_once_and_the_cache_takes_memory_as_it_is_used(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4}
    folder = save(random_model("llama", **sizes).bfloat16(), tmp_path)
    before = sum(map(resident_bytes, ("Anon", "File", "Shmem")))
    with LLM(folder, kv_cache_memory_bytes=2**32) as llm:
        llm.generate("Hello", greedy(4))
        taken = sum(map(resident_bytes, ("Anon", "File", "Shmem"))) - before
    assert llm.info.pages * llm.info.page_bytes == 2**32
    assert taken < 1.3 * llm.info.weight_bytes
