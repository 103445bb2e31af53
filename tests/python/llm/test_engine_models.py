"""Every family against transformers, through the log-probabilities of the whole vocabulary."""

import contextlib

import pytest
import torch
from capabilities import present_gpu
from checkpoints import VOCABULARY, edit_json, greedy, random_model, random_prompt, save
from families import EXPERTS, LLAMA3, MODELS, YARN, with_experts
from logits import (
    PROMPT,
    all_logprobs,
    check_accuracy,
    check_against_transformers,
    reference_logits,
)
from transformers import AttentionInterface, AutoModelForCausalLM

from fulmen import LLM


def check_on_target(target, name, folder, dtype):
    is_wide = name in ("glm4-moe-lite", "gemma4-d512") and dtype == torch.float16
    is_refused = is_wide and target.on_gpu and not present_gpu().has("head dims above 256")
    with pytest.raises(ValueError, match="sm_80") if is_refused else contextlib.nullcontext():
        check_against_transformers(folder, dtype)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(llms_on_target, dtype, name, tmp_path):
    family, settings = MODELS[name]
    folder = save(random_model(family, **settings).to(dtype), tmp_path)
    check_on_target(llms_on_target, name, folder, dtype)


@pytest.mark.parametrize("name", EXPERTS)
def test_logits_with_experts_match_transformers(llms_on_target, dtype, name, tmp_path):
    """In 16 bits a near tie of the router's may go either way, so every expert is chosen."""
    model = with_experts(name, chooses_all=dtype != torch.float32)
    check_on_target(llms_on_target, name, save(model.to(dtype), tmp_path), dtype)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "minimax-m2"])
def test_experts_may_be_stored_as_transformers_holds_them(name, tmp_path):
    model = with_experts(name)
    stacked = save(model, tmp_path / "stacked", save_original_format=False)
    assert torch.equal(all_logprobs(stacked)[1], all_logprobs(save(model, tmp_path / "apart"))[1])


def test_a_long_prompt_with_prefix_hits_matches_transformers(tmp_path):
    rope = LLAMA3 | {"rope_theta": 500000.0, "original_max_position_embeddings": 512}
    model = random_model("llama", max_position_embeddings=4096, rope_parameters=rope)
    prompt = random_prompt(3000)
    with LLM(save(model, tmp_path), max_num_batched_tokens=700, max_logprobs=-1) as llm:
        llm.generate([prompt[:1700]], greedy(1))
        (completion,) = llm.generate([prompt], greedy(1, logprobs=VOCABULARY))
    assert completion.cached_tokens == 1696
    ours = torch.tensor([completion.logprobs[0].top[token] for token in range(VOCABULARY)])
    exact = reference_logits(tmp_path, torch.float64, [*prompt, 0])[-1]
    assert (ours - exact.log_softmax(-1)).abs().max() <= 2e-5 * exact.abs().max()


def causal_attention(_module, q, k, v, _mask, scaling, **_options):
    """With repeated heads, torch needs no score matrix in any dtype."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling)
    return out.transpose(1, 2), None


def test_two_llama_3_layers_match_transformers_over_a_long_context(llms_on_target, tmp_path):
    """At full width and 32k tokens on the GPU, and a sixteenth of both on the CPU."""
    device, shrink = llms_on_target.device, 1 if llms_on_target.on_gpu else 16
    length, shared = 32768 // shrink, 20000 // shrink // 16 * 16
    AttentionInterface.register("causal", causal_attention)
    with torch.device(device):
        model = random_model(
            "llama",
            hidden_size=4096 // shrink,
            intermediate_size=14336 // shrink,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=131072,
            rope_parameters=LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
        )
    save(model.bfloat16(), tmp_path)
    prompt = random_prompt(length)
    with LLM(tmp_path, max_logprobs=-1, kv_cache_memory_bytes=1 << 29) as llm:
        llm.generate([prompt[: shared + 5]], greedy(1))
        (completion,) = llm.generate([prompt], greedy(8, logprobs=VOCABULARY))
    assert completion.cached_tokens == shared
    ours = torch.tensor([[e.top[t] for t in range(VOCABULARY)] for e in completion.logprobs])

    @torch.no_grad()
    def logits(dtype):
        options = {"dtype": dtype, "attn_implementation": "causal"}
        model = AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(device)
        tokens = torch.tensor([prompt + completion.token_ids[:-1]], device=device)
        return model(tokens, logits_to_keep=8, use_cache=False).logits[0].float().cpu()

    check_accuracy(ours, logits(torch.bfloat16), logits(torch.float32), torch.bfloat16)


@pytest.mark.parametrize("scaling", [LLAMA3, YARN, {"rope_type": "linear", "factor": 2}, {}])
def test_every_spelling_of_rope_gives_the_same_model(scaling, tmp_path):
    theta = {"rope_theta": 777.0}
    folder = save(random_model("llama", rope_parameters=scaling | theta), tmp_path)
    tokens, expected = all_logprobs(folder)
    old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for spelling in (
        theta | {"rope_scaling": scaling or None},
        theta | {"rope_scaling": old},
        theta | {"rope_scaling": old | scaling},
        theta | {"rope_parameters": scaling},
        {"rope_scaling": None, "rope_parameters": old | theta},
        {"rope_scaling": scaling, "rope_parameters": theta},
    ):
        keys = ["rope_parameters", "rope_scaling", "rope_theta"]
        edit_json(folder / "config.json", without=keys, **spelling)
        assert torch.equal(all_logprobs(folder)[1], expected), spelling
    edit_json(folder / "config.json", rope_parameters=None)
    assert not torch.equal(
        all_logprobs(folder)[1][: len(tokens) // 2], expected[: len(tokens) // 2]
    )


def test_scaling_lengthens_the_context(tmp_path):
    folder = save(random_model("qwen2"), tmp_path)
    edit_json(folder / "config.json", rope_scaling={"type": "yarn", "factor": 4})
    with LLM(folder) as llm:
        assert llm.info.max_model_len == 512
        assert len(llm.generate([random_prompt(500)], greedy(99))[0].token_ids) == 12


@pytest.mark.parametrize("name", ["llama2", "llama-d64"])
def test_an_fp8_cache_is_smaller_and_close(llms_on_target, name, tmp_path):
    family, settings = MODELS[name]
    folder = save(random_model(family, **settings).half(), tmp_path)
    assert LLM(folder, kv_cache_dtype="fp8").info.page_bytes * 2 == LLM(folder).info.page_bytes
    rows = len(PROMPT) - 1
    exact = all_logprobs(folder)[1][:rows]
    error = all_logprobs(folder, kv_cache_dtype="fp8")[1][:rows] - exact
    assert 0 < error.norm() / exact.norm() < 0.04
