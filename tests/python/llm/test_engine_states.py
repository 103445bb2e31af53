"""Recurrent states: they survive every schedule, and their snapshots serve later turns."""

import pytest
from checkpoints import greedy, random_prompt, save
from families import model_named

from fulmen import LLM, SamplingParams


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(model_named("qwen3.5"), tmp_path_factory.mktemp("hybrid"))


def test_every_schedule_gives_the_same_bits(llms_on_target, dtype, folder):
    shared = random_prompt(40)
    prompts = [shared[: 8 * i] + random_prompt(3 + 5 * i, seed=i + 1) for i in range(6)]
    params = SamplingParams(n=2, seed=1, max_tokens=30, ignore_eos=True, logprobs=1)

    def run(**options):
        with LLM(folder, dtype=dtype, reproducible=True, **options) as llm:
            return llm.generate(prompts, params), llm.stats()

    alone, _ = run(max_num_seqs=1, enable_prefix_caching=False, async_scheduling=False)
    batched, stats = run(block_size=4, async_scheduling=True)
    assert batched == alone
    assert stats.cached_tokens > 0
    crowded, stats = run(
        block_size=4, num_gpu_blocks_override=25, max_num_batched_tokens=7, async_scheduling=True
    )
    assert crowded == alone
    assert stats.preemptions > 0


def test_later_turns_and_choices_start_from_snapshots(llms_on_target, folder):
    options = {"reproducible": True, "block_size": 4, "async_scheduling": True}
    llm = LLM(folder, **options)
    prompt = random_prompt(30)
    first, twin = llm.generate([prompt], greedy(24, n=2))
    assert (first.cached_tokens, twin.cached_tokens) == (0, 28)

    uncached = LLM(folder, enable_prefix_caching=False, **options)
    for turn, cached in [
        (prompt + first.token_ids + [1, 2], 52),
        ([*prompt, 1, 2, 3], 28),
        ([*prompt[:17], 1, 2, 3, 4, 5], 0),
        ([*prompt[:17], 6, 7, 8, 9, 10], 16),
    ]:
        (completion,) = llm.generate([turn], greedy(4, logprobs=1))
        assert [completion] == uncached.generate([turn], greedy(4, logprobs=1))
        assert completion.cached_tokens == cached


def test_a_cache_too_small_for_one_state_is_refused(folder):
    one_page = LLM(folder, block_size=1, num_gpu_blocks_override=1).info.page_bytes
    with pytest.raises(ValueError, match="for one recurrent state and one page"):
        LLM(folder, block_size=1, kv_cache_memory_bytes=one_page)
