"""Drafts from n-grams and from a draft model: they are accepted, and change no bit."""

import dataclasses
import math
import random
import re

import pytest
import torch
from checkpoints import EOS, edit_weights, greedy, random_model, random_prompt, save
from families import model_named

from fulmen import LLM, SamplingParams

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4, "adaptive": False}
# With few tokens to choose from, even a random model repeats itself.
FEW = dict.fromkeys((3, 4, 5), 12.0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model by its name, and with `noise` one that agrees with it on some tokens."""

    def make(name, noise=0.0):
        folder = tmp_path_factory.getbasetemp() / f"speculative-{name}-{noise}"
        if not folder.exists():
            save(model_named(name), folder)
            edit_weights(
                folder, lambda all: [t.mul_(1 + noise * torch.randn_like(t)) for t in all.values()]
            )
        return folder

    return make


def drafting(folder, drafts=3):
    return {"model": folder, "num_speculative_tokens": drafts, "adaptive": False}


def run(folder, prompts, params, **options):
    with LLM(folder, reproducible=True, **options) as llm:
        completions = llm.generate(prompts, params)
        assert llm.stats()[:3] == (0, 0, 0)
        return completions, llm.stats()


SHARED = random_prompt(40)
PROMPTS = [SHARED[: 8 * i] + random_prompt(3 + 5 * i, seed=i + 1) for i in range(5)]
SCHEDULES = [
    {"max_num_seqs": 1, "enable_prefix_caching": False},
    {"block_size": 2, "async_scheduling": True},
    {"block_size": 4, "num_gpu_blocks_override": 32, "max_num_batched_tokens": 17},
]


@pytest.mark.parametrize(
    "name", ["llama3", "mistral", "gemma4-e", "qwen3.5", "qwen3-next", "deepseek-v3"]
)
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_change_no_bit_under_any_schedule(llms_on_target, folders, name, method):
    params = SamplingParams(
        n=2, seed=1, max_tokens=30, ignore_eos=True, logprobs=2, temperature=0.7
    )
    if method == "ngram":
        config, params = NGRAM, dataclasses.replace(params, logit_bias=FEW)
    elif name == "qwen3-next":  # Any model chooses the only likely token.
        config, params = drafting(folders("llama3")), dataclasses.replace(params, logit_bias=FEW)
    else:
        config = drafting(folders(name, noise=0.01))
    plain, _ = run(folders(name), PROMPTS, params)
    for schedule in SCHEDULES:
        drafted, stats = run(folders(name), PROMPTS, params, speculative_config=config, **schedule)
        assert drafted == plain, schedule
        assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_gives_the_bits_of_each_request_alone(llms_on_target, folders, seed):
    """Requests arrive and are cancelled in mid-round, and later ones go on from their text."""
    rng = random.Random(seed)
    folder = folders(("qwen3.5", "mistral", "gemma3")[seed % 3])
    drafter = folders("gemma3" if seed % 8 else "qwen3.5", noise=0.01)
    config = NGRAM if seed % 2 else drafting(drafter, rng.randint(1, 6))
    block_size = rng.choice((1, 2, 3, 8))
    alone = LLM(folder, reproducible=True, enable_prefix_caching=False)
    llm = LLM(
        folder,
        reproducible=True,
        speculative_config=config | {"adaptive": seed % 5 == 0},
        block_size=block_size,
        num_gpu_blocks_override=rng.randint(100, 200) // block_size,
        max_num_seqs=rng.randint(1, 5),
        max_num_batched_tokens=rng.randint(8, 40),
        async_scheduling=rng.random() < 0.7,
    )
    texts, running = [random_prompt(5)], []
    for turn in range(150):
        if turn < 100 and len(running) < 6 and rng.random() < 0.25:
            prompt = rng.choice(texts)[: rng.randint(1, 60)] + rng.choices(list(FEW), k=2)
            options = {"temperature": 1.0, "seed": turn, "priority": rng.randint(0, 1)}
            options |= rng.choice([{}, {}, {"frequency_penalty": 0.2}, {"stop_token_ids": [5]}])
            params = greedy(rng.randint(1, 30), logit_bias=FEW, logprobs=0, **options)
            (expected,) = alone.generate([prompt], params)
            texts.append(prompt + expected.token_ids)
            running.append((llm.stream(prompt, params), iter(expected.logprobs)))
        for entry in rng.sample(running, len(running) // 2 + len(running) % 2):
            stream, expected = entry
            if (wanted := next(expected, None)) is None or rng.random() < 0.04:
                stream.close()
                running.remove(entry)
            else:
                assert next(stream).logprobs == [wanted]
    for stream, _ in running:
        stream.close()
    assert llm.stats()[:3] == (0, 0, 0)
    assert llm.stats().draft_tokens > 0 or seed % 5 == 0


OPTIONS = {
    "greedy": {"temperature": 0},
    "filters": {"top_k": 2, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.2},
    "bad words": {"bad_words": ["\x03\x04\x03", "\x05\x05"]},
    "stop token": {"stop_token_ids": [5], "min_tokens": 13},
    "stop string": {"stop": "\x04\x03\x05"},
    "mask": {"allowed_token_ids": [3, 5, 9]},
    "scored prompt": {"prompt_logprobs": 1},
}


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_every_option_holds_beside_the_others(llms_on_target, folders, method, mode):
    usual = {"seed": 2, "max_tokens": 40, "logprobs": 1, "logit_bias": FEW, "temperature": 1.0}
    params = [SamplingParams(**usual | options) for options in OPTIONS.values()]
    params.append(SamplingParams(max_tokens=20, seed=3, structured_outputs={"regex": "(ab|c)+"}))
    prompts = [random_prompt(20, seed) for seed in range(len(params))]
    config = NGRAM if method == "ngram" else drafting(folders("qwen3", noise=0.01))
    options = {"logprobs_mode": mode, "async_scheduling": True}
    plain, _ = run(folders("qwen3"), prompts, params, **options)
    drafted, stats = run(folders("qwen3"), prompts, params, speculative_config=config, **options)
    assert drafted == plain
    assert stats.accepted_tokens > 20


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_every_option_holds_alone(llms_on_target, folders, method):
    """No neighbour then keeps a round from running ahead."""
    usual = {"seed": 2, "max_tokens": 40, "logprobs": 1, "logit_bias": FEW, "temperature": 1.0}
    config = NGRAM if method == "ngram" else drafting(folders("llama3"))
    options = {"logprobs_mode": "processed_logprobs", "async_scheduling": True, "block_size": 4}
    with (
        LLM(folders("qwen3.5"), reproducible=True, **options) as plain,
        LLM(folders("qwen3.5"), reproducible=True, speculative_config=config, **options) as llm,
    ):
        for seed, (name, own) in enumerate(OPTIONS.items()):
            prompts, params = [[*FEW, *random_prompt(9, seed)]], SamplingParams(**usual | own)
            before = llm.stats().draft_tokens
            assert llm.generate(prompts, params) == plain.generate(prompts, params), name
            assert llm.stats().draft_tokens > before, name


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_structured_output_takes_the_drafts_that_its_grammar_allows(
    llms_on_target, folders, method
):
    folder, prompts = folders("qwen3"), [random_prompt(9)]
    grammar = {"regex": "(ab{1,3}c){9}"}
    bias = dict.fromkeys(b"abc", 12.0)
    params = SamplingParams(
        n=9, max_tokens=50, seed=3, logprobs=1, logit_bias=bias, structured_outputs=grammar
    )
    config = NGRAM if method == "ngram" else drafting(folder)
    options = {"logprobs_mode": "processed_logprobs", "async_scheduling": True}
    drafted, stats = run(folder, prompts, params, speculative_config=config, **options)
    assert drafted == run(folder, prompts, params, **options)[0]
    assert all(re.fullmatch(grammar["regex"], completion.text) for completion in drafted)
    assert stats.accepted_tokens > 0.15 * stats.generated_tokens


def test_ngrams_are_the_same_when_the_device_looks_them_up(llms_on_target, folders):
    params = greedy(60, logit_bias=FEW, temperature=1.0, seed=1, draft_logprobs=0)
    drafts = [
        run(folders("llama3"), [[*FEW, *FEW]], params, speculative_config=NGRAM, **options)[0]
        for options in ({"async_scheduling": False}, {"async_scheduling": True})
    ]
    assert drafts[0][0].drafts == drafts[1][0].drafts != {}


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3.5"])
def test_a_model_accepts_all_of_its_own_drafts(llms_on_target, folders, name, temperature):
    """Which shows that the draft model's cache is right, through chunks, hits and catching up."""
    params = greedy(41, temperature=temperature, n=2)
    options = {"speculative_config": drafting(folders(name)), "block_size": 4}
    options["async_scheduling"] = name != "gemma3"
    with LLM(folders(name), reproducible=True, max_num_batched_tokens=40, **options) as llm:
        llm.generate(PROMPTS, greedy(1))  # These pages lack the draft model's keys.
        for _ in range(2):
            llm.generate(PROMPTS, params)
        stats = llm.stats()
    assert stats.cached_tokens > 0
    assert stats.accepted_tokens == stats.draft_tokens > 0.6 * stats.generated_tokens


def test_a_round_gives_several_tokens_up_to_the_end_of_the_context(llms_on_target, folders):
    folder, prompt = folders("llama3"), [random_prompt(10)]
    plain, _ = run(folder, prompt, greedy(None))
    drafted, stats = run(folder, prompt, greedy(None), speculative_config=drafting(folder, 7))
    assert drafted == plain
    assert len(drafted[0].token_ids) == 118
    assert stats.steps <= 1 + math.ceil(118 / 8) + 7


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_the_cache_keeps_what_was_accepted_and_nothing_else(llms_on_target, folders, name):
    options = {"reproducible": True, "block_size": 4, "async_scheduling": True}
    llm = LLM(folders(name), speculative_config=NGRAM, **options)
    uncached = LLM(folders(name), enable_prefix_caching=False, **options)
    for seed in range(6):
        prompt = random_prompt(9, seed)
        params = greedy(20 + seed, logit_bias=FEW, temperature=1.0, seed=seed)
        (first,) = llm.generate([prompt], params)
        with llm.stream([*prompt, 6], params) as stream:  # It is cancelled in mid-round.
            cut = [next(stream).token_ids[0] for _ in range(8 + seed)]
        for turn in ([*prompt, *first.token_ids, 1, 2], [*prompt, 6, *cut, *first.token_ids]):
            (completion,) = llm.generate([turn], greedy(3, logprobs=1))
            assert [completion] == uncached.generate([turn], greedy(3, logprobs=1))
            if turn[-2:] == [1, 2]:
                assert completion.cached_tokens == (len(turn) - 3) // 4 * 4
    assert llm.stats().accepted_tokens > 20


def test_a_draft_that_overflows_fails_no_request(llms_on_target, folders, tmp_path):
    """Its NaN reaches the tokens before it in the same chunk."""
    target, drafter = (
        save(model_named("llama3"), tmp_path / name) for name in ("target", "drafter")
    )
    edit_weights(target, lambda all: all["model.embed_tokens.weight"][299].fill_(math.inf))

    def always_299(tensors):
        tensors["lm_head.weight"].zero_()[299, 0] = 100
        tensors["model.embed_tokens.weight"][:, 0] = 100
        tensors["model.norm.weight"][0] = 1

    edit_weights(drafter, always_299)
    params = greedy(20, logit_bias={299: -math.inf})
    drafted, stats = run(target, PROMPTS, params, speculative_config=drafting(drafter))
    assert drafted == run(target, PROMPTS, params)[0]
    assert {completion.finish_reason for completion in drafted} == {"length"}
    assert stats.draft_tokens > stats.accepted_tokens == 0


def test_a_draft_model_that_gives_nan_only_wastes_time(llms_on_target, folders, tmp_path):
    save(model_named("llama3"), tmp_path)
    edit_weights(tmp_path, lambda all: all["model.norm.weight"].fill_(math.nan))
    params = [greedy(9, frequency_penalty=0.1 * (i % 2)) for i in range(len(PROMPTS))]
    drafted, _ = run(folders("llama3"), PROMPTS, params, speculative_config=drafting(tmp_path))
    assert drafted == run(folders("llama3"), PROMPTS, params)[0]


def test_drafts_that_fail_are_given_up(folders):
    config = {"model": folders("qwen3")}
    params = greedy(100)
    drafted, stats = run(folders("llama3"), PROMPTS[:2] * 4, params, speculative_config=config)
    assert drafted == run(folders("llama3"), PROMPTS[:2] * 4, params)[0]
    assert 0 < stats.draft_tokens < 0.3 * stats.generated_tokens


def test_quantised_weights_and_cache(llms_on_target, folders):
    folder, params = folders("qwen3-d128"), greedy(20, logprobs=0)
    options = {"quantization": "int8", "kv_cache_dtype": "fp8"}
    config = drafting(folder) | {"quantization": "int8"}
    drafted, stats = run(folder, PROMPTS, params, speculative_config=config, **options)
    assert drafted == run(folder, PROMPTS, params, **options)[0]
    assert stats.accepted_tokens > 0.9 * stats.draft_tokens > 0


def test_two_ranks_draft_and_replay_together(folders):
    params = greedy(20, logit_bias=FEW, logprobs=0, temperature=0.7, seed=1)
    options = {"tensor_parallel_size": 2, "block_size": 4}
    config = drafting(folders("llama3"))
    drafted, stats = run(folders("qwen3.5"), PROMPTS, params, speculative_config=config, **options)
    assert drafted == run(folders("qwen3.5"), PROMPTS, params, **options)[0]
    assert stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "speculative_config is a str; expected a dict"),
        ({}, "has no method and no model"),
        ({"method": "medusa"}, 'method is "medusa"; expected ngram, draft_model, mtp'),
        ({"method": "eagle3"}, "has no model; expected one for eagle3"),
        ({"method": "ngram", "tokens": 3}, "has the key 'tokens'"),
        (
            {"method": "ngram", "num_speculative_tokens": 0},
            "num_speculative_tokens is 0; expected 1 to 64",
        ),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "expected an integer"),
        (
            {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4},
            "prompt_lookup_min is 5; expected 1 to 4",
        ),
        ({"method": "mtp", "quantization": "int2"}, "config.quantization is 'int2'; .* fp8, int8"),
        ({"model": 3}, "model is 3; expected a folder or a hub name"),
    ],
)
def test_a_bad_config_is_refused(folders, config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LLM(folders("llama3"), speculative_config=config)


def test_a_draft_model_that_does_not_fit_is_refused(folders, tmp_path):
    save(random_model("llama", vocab_size=EOS + 1), tmp_path)
    with pytest.raises(ValueError, match="has a vocabulary of 258; expected 300, the target's"):
        LLM(folders("llama3"), speculative_config={"model": tmp_path})
