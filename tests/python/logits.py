"""The engine's log-probabilities of the whole vocabulary, and transformers' beside them."""

import torch
from checkpoints import VOCABULARY, greedy, random_prompt
from transformers import AutoConfig, AutoModelForCausalLM

from fulmen import LLM

PROMPT = random_prompt(45)


def all_logprobs(folder, **options):
    """The tokens, and a row for each but the first: from chunks of the prompt, then decodes."""
    options = {
        "max_num_batched_tokens": 19,
        "block_size": 4,
        "max_logprobs": -1,
        "max_num_seqs": 1,
    } | options
    with LLM(folder, **options) as llm:
        params = greedy(12, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY)
        (completion,) = llm.generate([PROMPT], params)
    entries = completion.prompt_logprobs[1:] + completion.logprobs
    tokens = PROMPT + completion.token_ids
    assert [(e.token_id, e.logprob) for e in entries] == [
        (token, e.top[token]) for token, e in zip(tokens[1:], entries, strict=True)
    ]
    rows = [[entry.top[token] for token in range(VOCABULARY)] for entry in entries]
    return tokens, torch.tensor(rows, dtype=torch.float64)


@torch.no_grad()
def reference_logits(folder, dtype, tokens):
    caps_scores = AutoConfig.from_pretrained(folder).model_type == "gemma2"  # Which SDPA can't.
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        experts_implementation="eager",
        attn_implementation="eager" if caps_scores else None,
    )
    return model(torch.tensor([tokens[:-1]])).logits[0].double()


def check_accuracy(ours, theirs, exact, dtype):
    """The accuracy rule: twice transformers' own error in this dtype, and one rounding step."""
    step = (2e-5 if dtype == torch.float32 else torch.finfo(dtype).eps) * exact.abs().max()
    their_error = (theirs.log_softmax(-1) - exact.log_softmax(-1)).abs().max()
    assert (ours - exact.log_softmax(-1)).abs().max() <= 2 * their_error + step


def check_against_transformers(folder, dtype, **options):
    tokens, ours = all_logprobs(folder, dtype=str(dtype).removeprefix("torch."), **options)
    exact = reference_logits(folder, torch.float64, tokens)
    check_accuracy(ours, reference_logits(folder, dtype, tokens), exact, dtype)
