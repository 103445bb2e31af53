"""Requests: sampling options, reproducibility under every schedule, limits and cancellation."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from checkpoints import EOS, VOCABULARY, greedy, random_model, random_prompt, save

from fulmen import LLM, SamplingParams

SHARED = random_prompt(40)
PROMPTS = [SHARED[: 8 * i] + random_prompt(3 + 5 * i, seed=i + 1) for i in range(6)]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llm(folder, llms_on_target):
    with LLM(folder, reproducible=True, block_size=4) as llm:
        yield llm
        assert llm.stats()[:3] == (0, 0, 0)


def seeded(seed, max_tokens=30, **options):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **options)


@pytest.mark.parametrize("penalties", [{}, PENALTIES], ids=["plain", "penalties"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_reproducible_mode_gives_the_same_bits_under_every_schedule(
    llms_on_target, dtype, family, penalties, tmp_path
):
    wide = {"n_embd": 320} if family == "gpt2" else {"hidden_size": 256, "intermediate_size": 1104}
    folder = save(random_model(family, **wide), tmp_path)
    params = [
        seeded(i, n=1 + i % 2, logprobs=2, prompt_logprobs=None if i % 3 else 1, **penalties)
        for i in range(len(PROMPTS))
    ]

    def run(**options):
        options = {"async_scheduling": True} | options
        with LLM(folder, dtype=dtype, reproducible=True, **options) as llm:
            return llm.generate(PROMPTS, params), llm.stats()

    alone, stats = run(
        max_num_seqs=1,
        enable_prefix_caching=False,
        threads=1,
        async_scheduling=False,
        enforce_eager=True,
    )
    assert stats.cached_tokens == 0
    batched, stats = run(block_size=8)
    assert batched == alone
    assert stats.cached_tokens > 0
    assert run(max_num_batched_tokens=7, block_size=3)[0] == alone
    for caching in (True, False):
        # The longest request needs all 25 pages.
        crowded, stats = run(
            block_size=4, num_gpu_blocks_override=25, enable_prefix_caching=caching
        )
        assert crowded == alone
        assert stats.preemptions > 0
        assert (stats.generated_tokens, stats.pages_in_use) == (9 * 30, 0)


def test_running_ahead_changes_no_completion_however_it_ends(llms_on_target, folder):
    stops = list(range(0, 256, 12))
    params = [
        seeded(i, 1 + 3 * i % 20, min_tokens=min(i % 4, 3 * i % 20), stop_token_ids=stops)
        for i in range(48)
    ]

    def run(ahead):
        options = {"block_size": 2, "num_gpu_blocks_override": 90, "max_num_batched_tokens": 24}
        with LLM(folder, reproducible=True, async_scheduling=ahead, **options) as llm:
            first = llm.generate(PROMPTS * 8, params)
            # These are served from the pages that the completions left.
            later = llm.generate([c.prompt_token_ids + c.token_ids for c in first[::-1]], seeded(1))
            assert llm.stats()[:3] == (0, 0, 0)
            return first + later

    expected = run(False)
    assert {c.finish_reason for c in expected} == {"stop", "length"}
    assert run(True) == expected


@pytest.mark.gpu
def test_a_gpu_is_the_default_and_takes_float32_when_asked(target, folder):
    usual = "bfloat16" if target.takes_bfloat16() else "float16"
    assert LLM(folder, device="auto").info[1:3] == ("cuda:0", usual)
    assert LLM(folder, device="auto", dtype="float32").info[1:3] == ("cuda:0", "float32")
    with pytest.raises(RuntimeError, match="raise gpu_memory_utilization"):
        LLM(folder, device="cuda", gpu_memory_utilization=0)


@pytest.mark.gpu
def test_graphs_give_the_bits_of_eager_steps(llms_on_target, tmp_path):
    model = random_model("llama", hidden_size=256, max_position_embeddings=1024)
    params = [seeded(i, 100 * (i + 1), logprobs=2) for i in range(len(PROMPTS))]
    eager = LLM(save(model, tmp_path), enforce_eager=True).generate(PROMPTS, params)
    assert LLM(tmp_path).generate(PROMPTS, params) == eager


def test_a_batch_of_unequal_prompts_gives_transformers_tokens(model, folder):
    completions = LLM(folder, max_num_batched_tokens=32).generate(
        PROMPTS, greedy(20, repetition_penalty=1.5)
    )
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=20,
            do_sample=False,
            repetition_penalty=1.5,
            eos_token_id=None,
        )
        assert completion.prompt_token_ids + completion.token_ids == expected[0].tolist()


def test_a_prefix_that_is_evicted_while_its_request_waits_is_computed_again(folder):
    with LLM(folder, reproducible=True, block_size=4, num_gpu_blocks_override=12) as llm:
        (expected,) = llm.generate([SHARED], greedy(5))
        (hit,) = llm.generate([SHARED], greedy(5))
        _, evicted = llm.generate([random_prompt(44, seed=9), SHARED], greedy(5))
    assert (expected.cached_tokens, hit.cached_tokens, evicted.cached_tokens) == (0, 36, 0)
    assert expected == hit == evicted


def test_a_seeded_request_ignores_unseeded_ones(llm):
    (expected,) = llm.generate([SHARED], seeded(-5))
    first, ours, last = llm.generate([SHARED] * 3, [seeded(None), seeded(-5), seeded(None)])
    assert ours == expected
    assert first != last
    assert llm.generate([SHARED], seeded(-5 + 2**32)) != [expected]


def test_the_engines_seed_fixes_unseeded_requests(folder):
    def run(seed):
        return LLM(folder, seed=seed).generate([SHARED] * 2, seeded(None))

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


def test_n_completions_come_in_order_and_differ(llm):
    completions = llm.generate(PROMPTS[:2], seeded(1, n=3))
    assert [(c.prompt_token_ids, c.index) for c in completions] == [
        (prompt, index) for prompt in PROMPTS[:2] for index in range(3)
    ]
    assert len({tuple(c.token_ids) for c in completions}) == 6


def test_draws_follow_transformers_distribution(model, folder):
    scores = model(torch.tensor([PROMPTS[0]])).logits[:, -1].detach()
    for warper in (
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.85),
        transformers.MinPLogitsWarper(0.04),
    ):
        scores = warper(None, scores)
    draws = 4000
    params = seeded(3, 1, n=draws, temperature=1.5, top_k=40, top_p=0.85, min_p=0.04)
    counts = Counter(c.token_ids[0] for c in LLM(folder).generate([PROMPTS[0]], params))
    assert len(counts) > 5
    for token, p in enumerate(scores.softmax(-1)[0].tolist()):
        assert abs(counts[token] - draws * p) <= 4.5 * math.sqrt(draws * p * (1 - p))


def test_penalties_and_biases_follow_their_formulas(llms_on_target, folder):
    bias = {3: 4.0, 5: 3.5, 9: -math.inf}
    params = greedy(
        60, logprobs=VOCABULARY, logit_bias=bias, frequency_penalty=0.3, presence_penalty=-1
    )
    (completion,) = LLM(folder, max_logprobs=-1).generate([[3, 3, 5]], params)
    counts = Counter()
    for token, entry in zip(completion.token_ids, completion.logprobs, strict=True):
        scores = {
            t: score + bias.get(t, 0) - 0.3 * counts[t] + (counts[t] > 0)
            for t, score in entry.top.items()
        }
        assert token == max(scores, key=scores.get)
        counts[token] += 1
    assert max(counts.values()) > 2


def test_penalties_let_steps_run_ahead(folder):
    llm = LLM(folder, block_size=1, async_scheduling=True)
    with llm.stream([1], greedy(9, **PENALTIES)) as stream:
        next(stream)
        assert llm.stats().pages_in_use == 2  # The second step has its page.


def test_processed_logprobs_are_those_of_transformers_processors(llms_on_target, model, folder):
    options = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.5}
    params = seeded(1, 12, logprobs=20, prompt_logprobs=1, **options)
    llm = LLM(folder, dtype="float32", logprobs_mode="processed_logprobs", async_scheduling=True)
    (completion,) = llm.generate([PROMPTS[1]], params)
    (raw,) = LLM(folder, dtype="float32").generate([PROMPTS[1]], params)
    assert (completion.token_ids, completion.prompt_logprobs) == (
        raw.token_ids,
        raw.prompt_logprobs,
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    for i, entry in enumerate(completion.logprobs):
        ids = torch.tensor([PROMPTS[1] + completion.token_ids[:i]])
        scores = processors(ids, model(ids).logits[:, -1].detach()).log_softmax(-1)[0].tolist()
        expected = {token: score for token, score in enumerate(scores) if score > -math.inf}
        assert entry.top == pytest.approx(expected, abs=1e-3)
        assert entry.logprob == entry.top[entry.token_id]
    with pytest.raises(ValueError, match="logprobs_mode is 'raw_logits'; expected one of"):
        LLM(folder, logprobs_mode="raw_logits")


def test_a_tiny_temperature_and_top_k_of_1_are_greedy(llm):
    (expected,) = llm.generate([SHARED], greedy(30, logprobs=2))
    for options in ({"temperature": 1e-4}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}):
        assert llm.generate([SHARED], seeded(1, logprobs=2, **options)) == [expected]
    assert all(math.isfinite(p) for entry in expected.logprobs for p in entry.top.values())


def test_min_tokens_bans_the_stop_tokens_for_a_while(llm):
    def tokens(**options):
        params = SamplingParams(
            temperature=0, logit_bias={EOS: 100, 7: 50}, max_tokens=6, **options
        )
        return llm.generate([SHARED], params)[0].token_ids

    assert tokens() == [EOS]
    assert tokens(min_tokens=3) == [7, 7, 7, EOS]
    assert tokens(ignore_eos=True) == [EOS] * 6
    first, last = tokens(min_tokens=1, stop_token_ids=[7])
    assert (first in (7, EOS), last) == (False, EOS)


def test_a_prompt_can_be_scored_without_generating(llm):
    prompt = random_prompt(128)
    for _ in range(2):  # The second time, its pages are cached.
        (completion,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert (completion.token_ids, completion.finish_reason) == ([], "length")
        assert completion.prompt_logprobs[0] is None
        assert [entry.token_id for entry in completion.prompt_logprobs[1:]] == prompt[1:]
    assert llm.generate([[1]], greedy(1, prompt_logprobs=1))[0].prompt_logprobs == [None]


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_the_context_ends_a_completion(llm, max_tokens):
    (completion,) = llm.generate([random_prompt(120)], greedy(max_tokens))
    assert (len(completion.token_ids), completion.finish_reason) == (8, "length")


def test_what_can_never_fit_is_refused_at_once_and_others_are_served(folder):
    with LLM(folder, block_size=4, num_gpu_blocks_override=5) as llm:
        served = llm.stream([1, 2], greedy(None))
        with pytest.raises(ValueError, match=r"needs 21 tokens in the .* cache, which holds 20"):
            llm.stream(random_prompt(21))
        with pytest.raises(ValueError, match="needs 21 tokens"):
            llm.stream([1, 2], greedy(20))
        assert len(list(served)) == 19


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([], {}, ValueError, "prompt is empty"),
        ([1, 300], {}, ValueError, "prompt has the token 300; expected 0 to 299"),
        ([-1], {}, ValueError, "prompt has the token -1"),
        ([1] * 128, {}, ValueError, "prompt has 128 tokens; the model's context is 128"),
        ([1.5], {}, TypeError, r"prompt is \[1.5\]; expected a list of token ids"),
        (None, {}, TypeError, "prompt is None"),
        ("a\ud800", {}, ValueError, "lone surrogate at index 1"),
        ([1], {"temperature": math.nan}, ValueError, "temperature is nan"),
        ([1], {"temperature": math.inf}, ValueError, "temperature is inf"),
        ([1], {"temperature": -1}, ValueError, "temperature is -1"),
        ([1], {"temperature": "hot"}, TypeError, "temperature is 'hot'; expected a number"),
        ([1], {"top_p": 1.5}, ValueError, "top_p is 1.5; expected 0 to 1"),
        ([1], {"top_k": -2}, ValueError, "top_k is -2"),
        ([1], {"min_p": math.nan}, ValueError, "min_p is nan"),
        ([1], {"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ([1], {"presence_penalty": 3}, ValueError, "presence_penalty is 3"),
        ([1], {"logit_bias": {300: 1}}, ValueError, "logit_bias has the token 300"),
        ([1], {"logit_bias": {1: math.inf}}, ValueError, r"logit_bias\[1\] is inf"),
        ([1], {"logit_bias": {"1": 1}}, TypeError, "logit_bias is {'1': 1}"),
        ([1], {"stop_token_ids": [300]}, ValueError, "stop_token_ids has the token 300"),
        ([1], {"stop": [""]}, ValueError, "stop has an empty string"),
        ([1], {"stop": [1]}, TypeError, r"stop is \[1\]"),
        ([1], {"n": 0}, ValueError, "n is 0"),
        ([1], {"n": 10**30}, ValueError, "n is 1000"),
        ([1], {"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ([1], {"max_tokens": 2, "min_tokens": 3}, ValueError, "min_tokens is 3; expected 0 to 2"),
        ([1], {"logprobs": 21}, ValueError, "logprobs is 21; expected 0 to 20"),
    ],
)
def test_a_bad_request_is_named_and_harms_no_other(llm, prompt, options, error, message):
    other = llm.stream([1], greedy(3))
    with pytest.raises(error, match=rf"prompts\[1\]: .*{message}"):
        llm.generate([[1], prompt], [greedy(3), SamplingParams(**options)])
    assert llm.stats().waiting == 1
    assert len(list(other)) == 3


def test_prompts_may_be_flat_or_arrays_or_absent(llm):
    expected = llm.generate([[1, 2, 3]], greedy(3))
    assert llm.generate([1, 2, 3], greedy(3)) == expected
    assert llm.generate(torch.tensor([[1, 2, 3]]).numpy(), greedy(3)) == expected
    assert llm.generate([], greedy(3)) == []
    with pytest.raises(ValueError, match="params has 2 entries"):
        llm.generate("Hello", [greedy(1)] * 2)
    with pytest.raises(TypeError, match="params is a dict"):
        llm.generate("Hello", {"max_tokens": 1})


def test_closing_or_dropping_a_stream_cancels_its_request(folder):
    llm = LLM(folder, block_size=4)
    closed, dropped = llm.stream(SHARED, greedy(50)), llm.stream([1], greedy(50))
    next(closed)
    queued = llm.stream([2], greedy(50))
    assert llm.stats()[:3] == (2, 1, 11)
    queued.close()
    closed.close()
    assert llm.stats()[:3] == (1, 0, 1)
    assert list(closed) == list(queued) == []
    del dropped
    assert llm.stats()[:3] == (0, 0, 0)


def test_streams_are_batched_and_keep_their_own_tokens(llm):
    expected = llm.generate(PROMPTS, seeded(1))
    before = llm.stats().steps
    streams = [llm.stream(prompt, seeded(1)) for prompt in PROMPTS]
    for stream, completion in zip(streams, expected, strict=True):
        deltas = list(stream)
        assert [t for delta in deltas for t in delta.token_ids] == completion.token_ids
        assert [delta.finish_reason for delta in deltas] == [None] * 29 + ["length"]
        assert "".join(deltas) == completion.text
    assert llm.stats().steps - before == 30


def test_threads_share_one_engine(llm):
    def work(i):
        with llm.stream(PROMPTS[i % 6], seeded(i)) as dropped:
            next(dropped)
        return llm.generate([PROMPTS[i % 6]], seeded(i))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(48))) == [work(i) for i in range(48)]


def test_an_interrupt_fails_the_open_requests_and_leaves_the_engine_usable(llm, monkeypatch):
    def interrupt(*_args, **_options):
        raise KeyboardInterrupt

    expected = llm.generate([SHARED], greedy(5))
    bystander = llm.stream([1], greedy(5))
    with monkeypatch.context() as patch:
        patch.setattr("fulmen.llm.text.Detokenizer.push", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([SHARED], greedy(5))
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        next(bystander)
    assert llm.generate([SHARED], greedy(5)) == expected


def test_a_closed_llm_says_so(folder):
    with LLM(folder) as llm:
        stream = llm.stream([1])
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(stream)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hello")
