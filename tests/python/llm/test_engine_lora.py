"""LoRA adapters, as PEFT saves them, against PEFT."""

import json
import shutil

import pytest
import torch
from adapters import check_against_peft, save_adapter, scored
from checkpoints import edit_json, edit_weights, greedy, random_model, random_prompt, save
from families import model_named
from integer_checkpoints import ACT_ORDER, AWQ, save_integers
from safetensors.torch import load_file, save_file
from servers import TEMPLATE
from thread_ranks import two_ranks

import fulmen
from fulmen import LLM, LoRARequest
from fulmen.compat import vllm
from fulmen.compat.vllm.lora.request import LoRARequest as VllmRequest
from fulmen.llm import lora

OPTIONS = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 20, "max_logprobs": -1}
OPTIONS |= {"max_num_batched_tokens": 43, "block_size": 4, "max_num_seqs": 8, "dtype": "float32"}
PROMPT = random_prompt(30)
# PEFT's "all-linear" would take in routed experts or kv_b_proj.
TARGETS = {
    "qwen2-moe": [
        "q_proj",
        "shared_expert.up_proj",
        "shared_expert.down_proj",
        "shared_expert_gate",
    ],
    "deepseek-v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "qwen3-next": r".*(_attn\..*_proj.*)",
}


def open_llm(folder, **options):
    return LLM(folder, **OPTIONS | options)


def same_bits(ours, theirs):
    return all(a[0] == b[0] and torch.equal(a[1], b[1]) for a, b in zip(ours, theirs, strict=True))


@pytest.fixture(scope="module")
def model():
    return random_model("llama", hidden_size=64, intermediate_size=96, mlp_bias=True)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    patterns = {
        # Where keys overlap, PEFT can only load what it saved if they were in sorted order.
        "rank_pattern": {"^model.layers.0.mlp.down_proj": 1, r"layers\.1\..*": 3, "up_proj": 20},
        "alpha_pattern": {"layers.0.self_attn.v_proj": 30, "_proj": 99},
    }
    kinds = {
        "plain": {"task_type": "CAUSAL_LM", "lora_dropout": 0.1},
        "patterns": patterns | {"use_rslora": True, "size": 0.3},
        "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]},
        "bf16": {"r": 16, "dtype": torch.bfloat16, "init_lora_weights": "gaussian"},
    }
    root = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(model, root / name, seed, **settings)
        for seed, (name, settings) in enumerate(kinds.items())
    ]


def test_a_batch_of_adapters_and_none_follows_peft(llms_on_target, dtype, folder, adapters):
    with open_llm(folder, dtype=str(dtype), async_scheduling=True) as llm:
        check_against_peft(llm, folder, [*adapters, None, adapters[0]], dtype)


@pytest.mark.parametrize(
    "name", ["gpt2", "codegen", "phi3", "olmo2", "gemma4", "gemma4-e", "qwen3.5", *TARGETS]
)
def test_each_layout_of_projections_follows_peft(llms_on_target, name, tmp_path):
    model = model_named(name)
    folder = save(model, tmp_path / "model")
    adapter = save_adapter(model, tmp_path / "a", target_modules=TARGETS.get(name, "all-linear"))
    with open_llm(folder) as llm:
        check_against_peft(llm, folder, [adapter])
    if llms_on_target.on_gpu:
        return
    with two_ranks(), open_llm(folder, threads=1) as llm:
        check_against_peft(llm, folder, [adapter])


@pytest.mark.parametrize("r", [12, 40])
def test_wide_layers_take_several_tasks(llms_on_target, dtype, r, tmp_path):
    model = random_model("llama", num_hidden_layers=1, intermediate_size=1100)
    folder, adapter = save(model, tmp_path / "model"), save_adapter(model, tmp_path / "a", r=r)
    with open_llm(folder, dtype=str(dtype), max_lora_rank=64) as llm:
        check_against_peft(llm, folder, [adapter, None], dtype)


@pytest.mark.parametrize("form", ["int8", "nvfp4"])
def test_adapters_lie_over_quantised_weights(
    llms_on_target, form, model, folder, adapters, tmp_path
):
    def round_layers(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = fulmen.quantize(tensors[name], form).dequantize().float()

    edit_weights(save(model, tmp_path), round_layers)
    with open_llm(folder, quantization=form) as llm:
        check_against_peft(llm, tmp_path, adapters[:2])


@pytest.mark.parametrize("scheme", [AWQ, ACT_ORDER], ids=["awq", "desc_act"])
def test_adapters_lie_over_integer_checkpoints(llms_on_target, scheme, tmp_path):
    model = random_model("llama", hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    folder, plain = save_integers(model, tmp_path, **scheme)
    each = [save_adapter(model, tmp_path / "a"), None]
    with open_llm(folder) as llm:
        check_against_peft(llm, plain, each)
    with open_llm(folder, dtype="float16", reproducible=True) as llm:
        assert same_bits(scored(llm, each[::-1])[:1], scored(llm, [None]))
    if not llms_on_target.on_gpu:
        with two_ranks(), open_llm(folder, threads=1) as llm:
            check_against_peft(llm, plain, each)


def test_reproducible_bits_ignore_the_neighbours_and_the_slots(
    llms_on_target, dtype, folder, adapters
):
    options = {"dtype": str(dtype), "reproducible": True}
    each = [*adapters, None, *adapters[::-1]]
    prompts = [random_prompt(9 + 5 * i, seed=i) for i in range(len(each))]
    alone = []
    for adapter, prompt in zip(each[:5], prompts, strict=False):
        with open_llm(folder, enable_lora=adapter is not None, **options) as llm:
            alone += scored(llm, [adapter], [prompt])
    with open_llm(folder, **options) as llm:
        together = scored(llm, each, prompts)
    assert same_bits(together[:5], alone)
    tight = {"max_loras": 2, "max_lora_rank": 64, "num_gpu_blocks_override": 15}
    with open_llm(folder, async_scheduling=True, **options, **tight) as llm:
        assert same_bits(scored(llm, each, prompts), together)


def test_a_step_without_adapters_is_that_of_a_plain_engine(llms_on_target, folder, adapters):
    with open_llm(folder, dtype="bfloat16", enable_lora=False) as llm:
        expected = scored(llm, [None] * 3)
    with open_llm(folder, dtype="bfloat16") as llm:
        scored(llm, adapters)
        assert same_bits(scored(llm, [None] * 3), expected)


def test_a_graph_of_decode_steps_serves_later_adapters(llms_on_target, folder, adapters):
    def tokens(llm, adapter):
        return llm.generate([PROMPT], greedy(12), lora_request=adapter)[0].token_ids

    order = [adapters[2], None, adapters[0], adapters[1], adapters[2]]
    with open_llm(folder, max_loras=1) as llm, open_llm(folder, enforce_eager=True) as eager:
        assert [tokens(llm, each) for each in order] == [tokens(eager, each) for each in order]


def test_requests_wait_for_a_slot_and_a_cancelled_one_frees_it(folder, adapters):
    with open_llm(folder, max_loras=1) as llm:
        first, second, base = (
            llm.stream(PROMPT, greedy(40), lora_request=each) for each in (*adapters[:2], None)
        )
        next(base)
        assert llm.stats()[:2] == (2, 1)
        first.close()
        *_, last = second
        (alone,) = llm.generate([PROMPT], greedy(40), lora_request=adapters[1])
        assert last.completion.token_ids == alone.token_ids


@pytest.mark.parametrize("settling", [lora._SETTLING_NS, 0])
def test_prefixes_follow_the_weights_not_the_name_or_path(
    folder, adapters, tmp_path, monkeypatch, settling
):
    monkeypatch.setattr(lora, "_SETTLING_NS", settling)

    def run(adapter, **params):
        (made,) = llm.generate([PROMPT], greedy(6, **params), lora_request=adapter)
        return made.cached_tokens, made.token_ids

    mine = LoRARequest("same", tmp_path)
    with open_llm(folder) as llm:
        expected = [run(each)[1] for each in (adapters[0], adapters[3])]
        assert expected[0] != expected[1]
        assert [run(None)[0], run(None, cache_salt="1:")[0]] == [0, 0]
        for adapter, tokens in zip((adapters[0], adapters[3]), expected, strict=True):
            shutil.copytree(adapter.path, tmp_path, dirs_exist_ok=True)
            assert [run(mine), run(mine)] == [(0, tokens), (28, tokens)]
        assert run(LoRARequest("same", adapters[0].path)) == (28, expected[0])
        edit_json(tmp_path / "adapter_config.json", lora_alpha=500)
        assert run(mine)[0] == 0


def test_a_running_request_keeps_its_weights(folder, adapters, tmp_path):
    shutil.copytree(adapters[0].path, tmp_path / "a")
    with open_llm(folder, max_loras=1, max_cpu_loras=1) as llm:
        stream = llm.stream(PROMPT, greedy(8), lora_request=LoRARequest("a", tmp_path / "a"))
        shutil.rmtree(tmp_path / "a")
        expected = llm.generate([PROMPT] * 2, greedy(8), lora_request=adapters[:2])[0]
        assert list(stream)[-1].completion.token_ids == expected.token_ids


def test_adapters_outlast_sleep_and_lie_over_updated_weights(
    llms_on_target, model, folder, adapters
):
    with open_llm(folder, reproducible=True) as llm:
        expected = scored(llm, adapters)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(model.named_parameters())
        assert same_bits(scored(llm, adapters), expected)


def test_drafts_change_no_token_of_an_adapter(llms_on_target, folder, adapters):
    params, each = greedy(24, logit_bias={1: 9, 2: 9}), [*adapters, None]
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    with open_llm(folder, reproducible=True) as llm:
        expected = llm.generate([PROMPT] * 5, params, lora_request=each)
    with open_llm(folder, reproducible=True, speculative_config=drafts) as llm:
        made = llm.generate([PROMPT] * 5, params, lora_request=each)
        assert llm.stats().accepted_tokens > 0
    assert [x.token_ids for x in made] == [x.token_ids for x in expected]


def test_names_match_whatever_stands_before_the_language_model(folder, adapters, tmp_path):
    path = shutil.copytree(adapters[0].path, tmp_path / "a") / "adapter_model.safetensors"
    tensors = {
        k.replace(".layers.", ".language_model.layers."): v for k, v in load_file(path).items()
    }
    tower = {"base_model.model.model.vision_tower.q_proj.lora_A.weight": torch.ones(8, 4)}
    save_file(tensors | tower, tmp_path / "new")
    (tmp_path / "new").replace(path)
    with open_llm(folder, reproducible=True) as llm:
        ours, theirs = scored(llm, [LoRARequest("a", path.parent), adapters[0]], [PROMPT] * 2)
    assert same_bits([ours], [theirs])


def test_an_adapter_may_have_the_keys_of_layers_that_share_a_cache(tmp_path):
    """Gemma 4's checkpoints store those projections, and transformers once made layers of them."""
    model = model_named("gemma4-e")
    folder, adapter = save(model, tmp_path / "model"), save_adapter(model, tmp_path / "a")
    path = adapter.path / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in [name for name in tensors if "layers.3.self_attn.k_proj" in name]:
        tensors[name.replace("layers.3.", "layers.5.")] = tensors[name].clone()
    save_file(tensors, path)
    with open_llm(folder) as llm:
        check_against_peft(llm, folder, [adapter])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
        ({"bias": "all"}, 'bias is "all"'),
        ({"lora_bias": True}, "lora_bias is true"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication is"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens is"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"rank_pattern": {"o_proj": 21}}, "rank 21 in .*o_proj; expected at most 20"),
        ({"size": 1e7}, "not finite in float16"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(model, folder, tmp_path, settings, message):
    adapter = save_adapter(model, tmp_path, **settings)
    with open_llm(folder, dtype="float16") as llm:
        with pytest.raises(ValueError, match=f"adapter '{adapter.name}': .*{message}"):
            llm.generate([PROMPT] * 2, greedy(1), lora_request=[None, adapter])
        assert llm.stats().steps == 0


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("deepseek-v3", ["kv_b_proj"], "has weights for .*kv_b_proj"),
        ("qwen3-moe", "all-linear", "target_parameters is|has weights for .*experts"),
    ],
)
def test_layers_that_take_no_adapter_are_named(name, targets, message, tmp_path):
    model = model_named(name)
    adapter = save_adapter(model, tmp_path / "a", target_modules=targets)
    with open_llm(save(model, tmp_path / "model")) as llm, pytest.raises(ValueError, match=message):
        llm.generate([PROMPT], greedy(1), lora_request=adapter)


def test_bad_requests_and_files_are_explained(folder, adapters, tmp_path):
    def refused(error, message, request):
        with pytest.raises(error, match=message):
            llm.generate([PROMPT], greedy(1), lora_request=request)

    with open_llm(folder, enable_lora=False) as llm:
        refused(ValueError, "without enable_lora", adapters[0])
    with pytest.raises(ValueError, match="max_loras is 0"):
        open_llm(folder, max_loras=0)
    mine, config = LoRARequest("a", tmp_path / "a"), tmp_path / "a" / "adapter_config.json"
    with open_llm(folder) as llm:
        refused(TypeError, "lora_request is a str", "name")
        refused(ValueError, "lora_request has 4 entries", adapters)
        refused(FileNotFoundError, "there is no folder", mine)
        refused(ValueError, "has no adapter_config.json", LoRARequest("a", folder))
        save_adapter(random_model("llama"), mine.path)
        refused(ValueError, r"have shapes \[8, 72\] and \[48, 8\]; expected \[8, 96\]", mine)
        settings = json.loads(config.read_text())
        for change in ({"peft_type": "IA3"}, {"from_a_later_peft": 2}, {"rank_pattern": {"(": 1}}):
            config.write_text(json.dumps(settings | change))
            refused(ValueError, next(iter(change)), mine)
        config.write_text(json.dumps(settings))
        (mine.path / "adapter_model.safetensors").rename(mine.path / "adapter_model.bin")
        refused(ValueError, "only pickled weights", mine)


def test_chat_and_vllm_s_interface_take_adapters(folder, adapters):
    messages, options = [{"role": "user", "content": "Hi"}], OPTIONS | {"chat_template": TEMPLATE}
    llm = vllm.LLM(folder, **options, lora_dtype="auto", fully_sharded_loras=True)
    prompt = llm.engine.chat_prompt(messages)
    expected = llm.engine.generate([prompt] * 2, greedy(6), lora_request=[adapters[0], None])
    assert expected[0].token_ids != expected[1].token_ids
    (reply,) = llm.engine.chat(messages, greedy(6), lora_request=adapters[0])
    *_, last = llm.engine.stream_chat(messages, greedy(6), lora_request=adapters[0])
    request = VllmRequest("a", 1, str(adapters[0].path))
    params = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    (output,) = llm.chat(messages, params, lora_request=request)
    assert output.lora_request == request
    for made in (reply, last.completion, output.outputs[0]):
        assert made.token_ids == expected[0].token_ids
