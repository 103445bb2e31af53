"""Decode steps that read a shared prefix once give what steps that read it for each sequence do."""

import pytest
import torch
from checkpoints import greedy, random_model, random_prompt, save

from fulmen import LLM

# Wide heads, so that these few tokens are enough bytes for the engine to share them.
WIDE = {
    "max_position_embeddings": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
}


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_runs_of_different_prefixes_and_a_sequence_alone(llms_on_target, family, tmp_path):
    model = random_model(family, **WIDE)
    starts = [random_prompt(500)] * 14 + [random_prompt(40, seed=1)]
    starts += [random_prompt(330, seed=2)] * 6
    prompts = [start + random_prompt(1 + 3 * i, seed=3 + i) for i, start in enumerate(starts)]
    llm = LLM(save(model, tmp_path), dtype="float32", num_gpu_blocks_override=200)
    llm.generate([prompts[0], prompts[-1]], greedy(1))
    results = llm.generate(prompts, greedy(6, logprobs=0))
    assert results[5].cached_tokens >= 496

    for index in (0, 13, 14, 20):
        result = results[index]
        with torch.no_grad():
            logits = model(torch.tensor([prompts[index] + result.token_ids])).logits[0, -7:-1]
        expected = logits.log_softmax(-1)[range(6), result.token_ids].tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=2e-3)
