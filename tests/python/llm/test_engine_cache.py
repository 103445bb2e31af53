"""The key/value cache: pages behind a window, and requests that fail beside others."""

import pytest
import torch
from checkpoints import greedy, random_model, random_prompt, save

from fulmen import LLM, SamplingParams

LONG = {"max_position_embeddings": 1024, "sliding_window": 10}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWED = {
    "mistral": LONG,
    "gpt_oss": LONG | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3": LONG
    | {
        "head_dim": 16,
        "use_sliding_window": True,
        "num_hidden_layers": 7,
        "layer_types": [SLIDING] * 5 + [FULL, SLIDING],
    },
}
OVERFLOWS = 299


@pytest.mark.parametrize(
    ("family", "pages", "holds"),
    # In tokens. 60 pages of 4 would hold 240 if none were freed.
    [("mistral", 4, 1000), ("gpt_oss", 60, 464), ("qwen3", 60, 1000)],
)
def test_a_sequence_outgrows_its_pool_and_its_next_turn_is_a_hit(
    llms_on_target, family, pages, holds, tmp_path
):
    model = random_model(family, **WINDOWED[family])
    options = {"dtype": "float32", "reproducible": True, "block_size": 4}
    small = LLM(save(model, tmp_path), num_gpu_blocks_override=pages, **options)
    (first,) = small.generate([random_prompt(holds - 60)], greedy(30, logprobs=0))
    history = first.prompt_token_ids + first.token_ids
    (second,) = small.generate([[*history, 1]], greedy(30, logprobs=0))
    assert second.cached_tokens == holds - 32
    assert small.stats()[:3] == (0, 0, 0)

    roomy = LLM(tmp_path, enable_prefix_caching=False, **options)
    assert roomy.generate([[*history, 1]], greedy(30, logprobs=0)) == [second]
    with torch.no_grad():
        logits = model(torch.tensor([history])).logits[0, -31:-1]
    expected = logits.log_softmax(-1)[range(30), first.token_ids].tolist()
    assert [entry.logprob for entry in first.logprobs] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", WINDOWED)
def test_windows_give_the_same_bits_when_pages_are_short(llms_on_target, dtype, family, tmp_path):
    save(random_model(family, **WINDOWED[family]), tmp_path)
    shared = random_prompt(90)
    prompts = [shared[: 15 * i] + random_prompt(9 + 7 * i, seed=i + 1) for i in range(7)]
    params = SamplingParams(n=2, seed=1, max_tokens=25, ignore_eos=True, logprobs=1)

    def run(**options):
        with LLM(tmp_path, dtype=dtype, reproducible=True, **options) as llm:
            return llm.generate(prompts, params), llm.stats()

    expected, _ = run(enable_prefix_caching=False, async_scheduling=False)
    pages = {"mistral": 16, "gpt_oss": 34, "qwen3": 16}[family]
    crowded, stats = run(
        block_size=3,
        num_gpu_blocks_override=pages,
        max_num_batched_tokens=40,
        async_scheduling=True,
    )
    assert crowded == expected
    assert stats.preemptions > 0
    assert stats.cached_tokens > 0


@pytest.fixture(scope="module", params=["llama", "mistral"])
def overflowing(request, tmp_path_factory):
    """A model in which one token's values pass what fp16 holds."""
    model = random_model(request.param, max_position_embeddings=256, sliding_window=24)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[OVERFLOWS, 0] = 100
        model.model.layers[0].input_layernorm.weight[0] = 1
        model.model.layers[0].self_attn.v_proj.weight[:, 0] = 30000
    return save(model, tmp_path_factory.mktemp("overflowing"))


@pytest.mark.filterwarnings("ignore:a completion ended early")
@pytest.mark.parametrize("ahead", [False, True])
def test_a_request_that_overflows_harms_no_other(llms_on_target, overflowing, ahead):
    params = greedy(6, logit_bias={OVERFLOWS: -float("inf")})
    options = {"dtype": "float16", "reproducible": True, "async_scheduling": ahead}
    llm = LLM(overflowing, **options)
    prefix = random_prompt(64)
    good, bad = [*prefix, 1, 2], [*prefix, OVERFLOWS, 2]
    (expected,) = llm.generate([good], params)
    assert expected.finish_reason == "length"

    def reasons(llm, prompts):
        return [completion.finish_reason for completion in llm.generate(prompts, params)]

    # It leaves what it found, and nothing of its own.
    assert reasons(llm, [bad, bad]) == ["error"] * 2
    (later,) = llm.generate([good], params)
    assert (later, later.cached_tokens) == (expected, 64)
    llm = LLM(overflowing, **options)
    assert reasons(llm, [bad]) == ["error"]
    (later,) = llm.generate([good], params)
    assert (later, later.cached_tokens) == (expected, 0)

    # The others borrow its pages in the same step, or in the one that runs ahead.
    for tokens in (2048, len(bad)):
        llm = LLM(overflowing, max_num_batched_tokens=tokens, **options)
        failed, *others = llm.generate([bad, good, good], params)
        assert (failed.finish_reason, others) == ("error", [expected] * 2)
        assert llm.stats()[:3] == (0, 0, 0)

    # It is cancelled before it fails, or its window leaves the overflow behind.
    for cancels in (True, False):
        llm = LLM(overflowing, max_num_batched_tokens=80, **options)
        with llm.stream(bad + random_prompt(180), params) as stream:
            if cancels:
                llm.dispatcher.step()
            else:
                list(stream)
        assert llm.generate([good], params) == [expected]
        (later,) = llm.generate([good], params)
        assert (later, later.cached_tokens) == (expected, 64)
