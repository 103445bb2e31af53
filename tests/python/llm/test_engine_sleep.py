"""Sleep gives the memory back, and nothing is generated until all of it has returned."""

import os
from pathlib import Path

import pytest
import torch
from checkpoints import greedy, random_model, random_prompt, save
from families import model_named
from updates import PROMPT, bits, fresh_bits, open_llm, trained


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


def bytes_in_use(target):
    if target.on_gpu:
        return -torch.cuda.mem_get_info()[0]
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("level", [1, 2])
def test_the_memory_is_given_back(llms_on_target, level, tmp_path):
    wide = {
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "head_dim": 256,
        "hidden_size": 64,
    }
    random_model("llama", **wide, num_hidden_layers=1).config.save_pretrained(tmp_path)
    options = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 3}}
    with open_llm(tmp_path, **options, num_gpu_blocks_override=24) as llm:
        llm.generate([random_prompt(96)], greedy(0, prompt_logprobs=0))
        awake = bytes_in_use(llms_on_target)
        llm.sleep(level)
        freed = awake - bytes_in_use(llms_on_target)
        cache, weights = llm.info.pages * llm.info.page_bytes, llm.info.weight_bytes
    assert min(cache, weights) > 16 << 20
    assert freed > 0.9 * (cache + weights * (level == 2 or llms_on_target.on_gpu))


def test_it_wakes_in_trls_order(llms_on_target, model, folder):
    with open_llm(folder, async_scheduling=True) as llm:
        expected = bits(llm)
        for _ in range(2):
            llm.sleep(level=2)
            with pytest.raises(RuntimeError, match="weights and kv_cache are asleep; call wake_up"):
                bits(llm)
            llm.wake_up(tags=["weights"])
            *pairs, last = model.named_parameters()
            for pair in pairs:
                llm.update_weights([pair])
            assert llm.is_sleeping()
            with pytest.raises(RuntimeError, match="kv_cache is asleep"):
                bits(llm)
            llm.wake_up(tags=["kv_cache"])
            assert not llm.is_sleeping()
            with pytest.raises(RuntimeError, match=r"lacks lm_head\.weight, after a sleep"):
                bits(llm)
            llm.update_weights([last])
            assert bits(llm) == expected


def test_calls_may_repeat_and_the_deeper_sleep_counts(llms_on_target, folder):
    with open_llm(folder) as llm:
        expected = bits(llm)
        for call in (llm.wake_up, llm.sleep, llm.sleep, llm.wake_up, llm.wake_up):
            call()
        assert llm.generate([PROMPT], greedy(1))[0].cached_tokens == 0
        assert bits(llm) == expected
        for levels in ((1, 2), (2, 1)):
            for level in levels:
                llm.sleep(level)
            llm.wake_up()
            with pytest.raises(RuntimeError, match="lacks 21 weights"):
                bits(llm)
            llm.update_weights(llm.folder)
            assert bits(llm) == expected
        llm.sleep()


@pytest.mark.parametrize("name", ["llama3", "qwen3.5"])
def test_a_draft_model_keeps_its_weights(llms_on_target, name, tmp_path):
    model = model_named(name)
    old, new = save(model, tmp_path / "old"), save(trained(model), tmp_path / "new")
    drafter = save(trained(model_named("llama3")), tmp_path / "drafter")
    drafting = {"model": drafter, "num_speculative_tokens": 2, "adaptive": False}
    with open_llm(old, speculative_config=drafting, num_gpu_blocks_override=32) as llm:
        llm.sleep(2)
        llm.update_weights(model.named_parameters())
        llm.wake_up()
        assert bits(llm) == fresh_bits(new)
        stats = llm.stats()
    assert stats.draft_tokens > 0
    assert (stats.accepted_tokens == stats.draft_tokens) == (name == "llama3")


def test_bad_calls_change_nothing(folder):
    with open_llm(folder) as llm:
        with pytest.raises(ValueError, match="level is 3; expected 1 or 2"):
            llm.sleep(3)
        with pytest.raises(ValueError, match=r"tags is \['cache'\]; expected a list of"):
            llm.wake_up(["cache"])
        stream = llm.stream(PROMPT, greedy(3))
        with pytest.raises(RuntimeError, match="sleep came while 1 completions are open"):
            llm.sleep()
        assert len(list(stream)) == 3
