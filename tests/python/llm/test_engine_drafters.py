"""MTP, EAGLE-3 and DFlash: their logits are their trainers', and they change no bit of a result."""

import functools
import json
import shutil

import pytest
import torch
from adapters import save_adapter
from checkpoints import VOCABULARY, edit_json, edit_weights, greedy, random_prompt, save
from drafters import DRAFTERS, HIDDEN, QWEN_MIXED, Dflash, Eagle3, Mtp, deep
from logits import check_accuracy
from quantized_checkpoints import BLOCK_FP8, in_blocks
from safetensors.torch import save_file
from thread_ranks import two_ranks

from fulmen import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# With few tokens to choose from, even a random drafter is often right.
FEW = dict.fromkeys((3, 4), 12.0)
SHARED = random_prompt(40)
# They share one token more than whole pages, as a page's last entry depends on the next token.
PROMPTS = [SHARED[: 8 * i + 1] + random_prompt(3 + 5 * i, seed=i + 1) for i in range(4)]
ONE_OF_EACH = ["mtp-qwen3.5", "mtp-deepseek-v3", "eagle3", "dflash-z-lab-windows"]


@pytest.fixture(autouse=True)
def eager_references():
    """Where there is a GPU, speculators compiles its models, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By name: the reference, the target's folder and the speculative_config."""

    @functools.cache
    def make(name):
        drafter = DRAFTERS[name]()
        return drafter, *drafter.save(tmp_path_factory.mktemp(name))

    return make


@torch.no_grad()
def check_drafts(drafter, folder, config, dtype=torch.float32, drafts=4, **options):
    """Two prompts, in chunks, of which one starts with pages that another request has left."""
    options = {"max_num_batched_tokens": 19, "block_size": 4, "max_logprobs": -1} | options
    options["async_scheduling"] = True
    config = config | {"num_speculative_tokens": drafts, "adaptive": False}
    params = greedy(24, temperature=1.0, seed=1, logit_bias=FEW, draft_logprobs=VOCABULARY)
    name = str(dtype).removeprefix("torch.")
    with LLM(folder, dtype=name, speculative_config=config, **options) as llm:
        llm.generate([SHARED], greedy(1))
        completions = llm.generate(PROMPTS[::3], params)
        assert llm.stats().accepted_tokens > 0
    rounds = [
        (prompt + completion.token_ids[:done], entries)
        for prompt, completion in zip(PROMPTS[::3], completions, strict=True)
        for done, entries in list(completion.drafts.items())[:3]
    ]
    assert len(rounds) == 6

    def logits_in(dtype):
        reference = drafter.in_dtype(dtype)
        rows = [reference(text, [e.token_id for e in entries]) for text, entries in rounds]
        return torch.cat(rows).double()

    rows = [[e.top.get(t, -torch.inf) for t in range(VOCABULARY)] for _, all in rounds for e in all]
    ours, exact = torch.tensor(rows, dtype=torch.float64), logits_in(torch.float64)
    assert torch.equal(ours.isneginf(), exact.isneginf())
    tables = (ours, logits_in(dtype), exact)
    check_accuracy(*(each[exact.isfinite()].view(len(exact), -1) for each in tables), dtype)


@pytest.mark.parametrize("name", DRAFTERS)
def test_logits_are_those_of_the_reference(llms_on_target, saved, name):
    check_drafts(*saved(name))


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["mtp-glm4-moe", "eagle3-flat", "dflash"])
def test_logits_in_16_bits(llms_on_target, saved, name, precision):
    """Not on hybrids, whose random weights amplify rounding until the reference itself is noise."""
    check_drafts(*saved(name), precision)


def test_eagle3_with_a_window(llms_on_target, tmp_path):
    """For later drafts, training leaves the window where it was for the first."""
    drafter = Eagle3(deep(2), [1, 2], QWEN_MIXED)
    check_drafts(drafter, *drafter.save(tmp_path), drafts=1)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "dflash-fewer-tokens", "dflash2"])
def test_two_ranks(saved, name):
    with two_ranks():
        check_drafts(*saved(name), threads=1)


def test_mtp_in_a_multimodal_checkpoint(saved, tmp_path):
    """As Qwen3.5 is published."""
    drafter, folder, config = saved("mtp-qwen3.5")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    text = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    whole = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(whole))

    def rename(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.visual.pos_embed.weight"] = torch.ones(2, 2)

    edit_weights(tmp_path, rename)
    check_drafts(drafter, tmp_path, config)


def test_mtp_in_a_file_that_the_index_adds_to_the_single_one(saved, tmp_path):
    """As llm-compressor has saved it, beside a file of the vision tower that users may omit."""
    drafter, folder, config = saved("mtp-qwen3.5")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    places = {"model.visual.pos_embed.weight": "model_visual.safetensors"}

    def move_head(tensors):
        head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
        save_file(head, tmp_path / "model_mtp.safetensors")
        places.update(dict.fromkeys(head, "model_mtp.safetensors"))
        places.update(dict.fromkeys(tensors, "model.safetensors"))

    edit_weights(tmp_path, move_head)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=places)
    check_drafts(drafter, tmp_path, config)


def test_eagle3_of_another_width(tmp_path):
    drafter = Eagle3(deep(2), [1, 2], {"hidden_size": 32}, target_hidden_size=HIDDEN)
    drafter.network.fc = torch.nn.Linear(2 * HIDDEN, 32, bias=False)
    check_drafts(drafter, *drafter.save(tmp_path))


def test_eagle3_on_the_final_states(tmp_path):
    drafter = Eagle3(deep(2), [2], flat={"eagle_config": {"use_aux_hidden_state": False}})
    saved = drafter.save(tmp_path)
    drafter.network.fc = drafter.target.model.norm
    check_drafts(drafter, *saved)


def test_mtp_in_block_fp8_and_in_a_folder_of_its_own(llms_on_target, tmp_path):
    drafter = Mtp("qwen3.5", hidden_size=256, intermediate_size=256)
    stored = {}
    for name, layer in drafter.layer.model.layers[0].named_modules():
        if name.endswith("_proj"):
            tensors, layer.weight.data = in_blocks(layer.weight.data)
            stored |= {f"mtp.layers.0.{name}.{key}": value for key, value in tensors.items()}
    folder, config = drafter.save(tmp_path)
    edit_weights(folder, lambda tensors: tensors.update(stored))
    edit_json(folder / "config.json", quantization_config=BLOCK_FP8)
    check_drafts(drafter, folder, config, fp8_activations=False)
    check_drafts(drafter, save(drafter.target, tmp_path / "tuned"), config | {"model": folder})


SCHEDULES = [
    {"block_size": 2, "async_scheduling": True},
    {"block_size": 4, "num_gpu_blocks_override": 24, "max_num_batched_tokens": 17},
]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "eagle3-flat", "dflash", "dflash2"])
def test_drafts_change_no_bit_under_any_schedule(llms_on_target, saved, name):
    _, folder, config = saved(name)
    params = greedy(30, temperature=0.7, seed=1, n=2, logprobs=2, logit_bias=FEW)
    with LLM(folder, reproducible=True) as llm:
        plain = llm.generate(PROMPTS, params)
    options = {"reproducible": True, "speculative_config": config | {"adaptive": False}}
    for schedule in SCHEDULES:
        with LLM(folder, **options, **schedule) as llm:
            assert llm.generate(PROMPTS, params) == plain, schedule
            stats = llm.stats()
        assert 0 < stats.accepted_tokens < stats.draft_tokens
        assert stats.preemptions if "num_gpu_blocks_override" in schedule else stats.cached_tokens


@pytest.mark.parametrize("name", ["mtp-qwen3.5", "dflash-z-lab-windows"])
def test_drafts_change_no_bit_of_structured_output(llms_on_target, saved, name):
    _, folder, config = saved(name)
    grammar = {"regex": "(ab{1,3}c){6}"}
    bias = dict.fromkeys(b"abc", 12.0)
    params = SamplingParams(n=2, seed=1, logprobs=1, logit_bias=bias, structured_outputs=grammar)
    with LLM(folder, reproducible=True) as llm:
        plain = llm.generate(PROMPTS, params)
    config = config | {"adaptive": False}
    with LLM(folder, reproducible=True, speculative_config=config, **SCHEDULES[0]) as llm:
        assert llm.generate(PROMPTS, params) == plain
        assert llm.stats().accepted_tokens > 0


@pytest.mark.parametrize("name", ["mtp-qwen3.5", "eagle3-flat", "dflash2"])
def test_drafts_change_no_bit_with_an_adapter_and_8_bits(llms_on_target, saved, name, tmp_path):
    drafter, folder, config = saved(name)
    adapters = [None, save_adapter(drafter.target, tmp_path)] * 2
    params = greedy(12, logprobs=0, logit_bias=FEW)
    options = {"quantization": "int8", "kv_cache_dtype": "fp8", "enable_lora": True}
    results = []
    for own in (None, config | {"quantization": "fp8", "adaptive": False}):
        with LLM(folder, reproducible=True, speculative_config=own, **options) as llm:
            results.append(llm.generate(PROMPTS, params, lora_request=adapters))
            assert own is None or llm.stats().accepted_tokens > 0
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["mtp-deepseek-v3", "eagle3-flat", "dflash2"])
def test_drafts_are_the_same_after_a_sleep_and_an_update(llms_on_target, saved, name):
    _, folder, config = saved(name)
    options = {"dtype": "float16", "reproducible": True, "max_num_seqs": 1}
    if name == "mtp-deepseek-v3":  # It then has a rounded copy of the model's head too.
        config = config | {"quantization": "int8"}
    with LLM(folder, speculative_config=config | {"adaptive": False}, **options) as llm:
        # The scores of this prompt take more than one round of logits.
        (before,) = llm.generate([SHARED], greedy(8, draft_logprobs=5, prompt_logprobs=0))
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(folder)
        (after,) = llm.generate([SHARED], greedy(8, draft_logprobs=5))
    assert after.drafts == before.drafts != {}


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_drafter_that_has_learnt_a_text_is_accepted(llms_on_target, method, tmp_path):
    """speculators' own loss decides which states and tokens go with which answers."""
    target, taps, prompt = deep(2), [1, 2], random_prompt(4)
    kind = Eagle3 if method == "eagle3" else Dflash
    drafter = kind(target, taps, {"num_hidden_layers": 1}, known=VOCABULARY)
    with LLM(save(target, tmp_path / "target")) as llm:
        (plain,) = llm.generate([prompt], greedy(36))
    drafter.learn(prompt + plain.token_ids)
    folder, config = drafter.save(tmp_path)
    with LLM(folder, dtype="float32", speculative_config=config | {"adaptive": False}) as llm:
        llm.generate([prompt], greedy(31))
        stats = llm.stats()
    assert stats.accepted_tokens > 0.9 * stats.draft_tokens > 20


def add_tensor(name, tensor):
    return lambda folder: edit_weights(folder, lambda tensors: tensors.update({name: tensor}))


def drop_tensor(name):
    return lambda folder: edit_weights(folder, lambda tensors: tensors.pop(name))


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def own(**changes):
    return setting(dflash_config={"mask_token_id": 1} | changes)


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


FAULTS = [
    ("eagle3-flat", setting(vocab_size=301), "vocab_size is 301; expected 300, the target"),
    ("eagle3-flat", setting(hidden_size=64), "hidden_size is 64; expected 48, the target"),
    ("eagle3-flat", setting(target_hidden_size=64), "target_hidden_size is 64; expected 48"),
    ("eagle3-flat", setting(draft_vocab_size=301), "expected an integer from 1 to 300"),
    ("eagle3-flat", setting(model_type="deepseek_v3"), 'model_type is "deepseek_v3"'),
    ("eagle3-flat", setting(architectures=["EagleLlamaForCausalLM"]), "expected an EAGLE-3"),
    ("eagle3-flat", setting(eagle_config={"use_last_layernorm": False}), "expected true"),
    ("eagle3-flat", add_tensor("mask_hidden", torch.ones(3)), "mask_hidden has no place"),
    ("eagle3-flat", add_tensor("d2t", torch.full((120,), 181)), "d2t has 181 at 119"),
    ("eagle3-flat", add_tensor("d2t", -torch.arange(120)), "d2t has -1 at 1; expected"),
    ("eagle3-flat", add_tensor("d2t", torch.zeros(120)), "d2t is F32 of shape"),
    ("eagle3-flat", drop_tensor("d2t"), "d2t is missing"),
    ("eagle3-flat", pickled, "only pickled weights.*save_file"),
    ("eagle3", setting(eagle_aux_hidden_state_layer_ids=[0, 2, 4]), "target model has 3 layers"),
    ("eagle3", setting(eagle_aux_hidden_state_layer_ids=[0, 2, 2]), "more than the one before"),
    ("eagle3", setting(eagle_aux_hidden_state_layer_ids=None), "3 layers; expected at least 7"),
    ("eagle3", setting(speculators_model_type="peagle"), 'speculators_model_type is "peagle"'),
    ("dflash", setting(speculators_model_type="dspark"), 'speculators_model_type is "dspark"'),
    (
        "dflash2",
        setting(selector_top_k=33),
        "selector_top_k is 33; expected an integer from 1 to 32",
    ),
    ("dflash2", setting(conv_group_size=7), "conv_group_size is 7; expected a divisor"),
    ("dflash2", setting(selector_rank=None), "candidate_selector.* has no place"),
    ("dflash", setting(sample_from_anchor=True), "sample_from_anchor is true; expected false"),
    ("dflash", setting(mask_token_id=None), "mask_token_id is missing"),
    ("dflash-z-lab", setting(num_target_layers=8), "is 8; expected 7, the target model's number"),
    ("dflash-z-lab", setting(architectures=["Qwen3DSparkModel"]), '"Qwen3DSparkModel"'),
    ("dflash-z-lab", own(attention_value_scale=0.5), "attention_value_scale is 0.5"),
    ("dflash-z-lab", own(mask_token_id=300), "mask_token_id is 300; expected"),
    ("dflash-z-lab", own(target_layer_ids=[1, 7]), "is 7; expected at most 6"),
    ("dflash-z-lab", own(target_layer_ids=[1, 2]), r"fc.weight has shape \[48, 144\]"),
    ("dflash-z-lab", lambda folder: (folder / "mask_embedding.pt").touch(), "would be left out"),
    ("mtp-qwen3.5", setting(mtp_num_hidden_layers=2), "mtp_num_hidden_layers is 2; expected 1"),
    ("mtp-qwen3.5", setting(num_hidden_layers=4), "is 4; expected 3, the target model's"),
    ("mtp-qwen3.5", add_tensor("mtp.gate.weight", torch.ones(HIDDEN)), "mtp.gate.weight has no"),
    ("mtp-qwen3.5", drop_tensor("mtp.fc.weight"), "mtp.fc.weight is missing"),
    ("mtp-qwen3.5", setting(model_type="llama"), "expected a model with an MTP head"),
]


@pytest.mark.parametrize(("name", "edit", "message"), FAULTS, ids=[row[2] for row in FAULTS])
def test_a_drafter_that_is_not_followed_or_does_not_fit_is_refused(
    saved, name, edit, message, tmp_path
):
    _, folder, config = saved(name)
    shutil.copytree(config.get("model", folder), tmp_path, dirs_exist_ok=True)
    edit(tmp_path)
    with pytest.raises(ValueError, match=message):
        LLM(folder, speculative_config=config | {"model": tmp_path})


def test_the_wrong_method_is_refused(saved, tmp_path):
    _, folder, config = saved("eagle3")
    with pytest.raises(ValueError, match=r'holds a drafter of another kind; expected "eagle3"'):
        LLM(folder, speculative_config=config | {"method": "dflash"})
    with pytest.raises(ValueError, match="holds a plain language model"):
        LLM(folder, speculative_config={"method": "eagle3", "model": folder})
    with pytest.raises(ValueError, match="expected a checkpoint that has kept its MTP head"):
        LLM(folder, speculative_config={"method": "mtp"})
