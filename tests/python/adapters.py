"""Random LoRA adapters, written by PEFT, and its logits with them."""

import copy
import warnings

import peft
import torch
from checkpoints import VOCABULARY, greedy, random_prompt
from logits import check_accuracy
from transformers import AutoConfig, AutoModelForCausalLM

from fulmen import LoRARequest


def save_adapter(model, folder, seed=0, size=1.0, dtype=torch.float32, **settings):
    """By default on all linear layers, and large enough that each shows in the logits."""
    settings = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
        torch.manual_seed(seed)
        for name, tensor in adapted.named_parameters():
            if "lora_" in name and tensor.requires_grad:
                scale = size / 4 if "lora_B" in name else 1
                tensor.data = (torch.randn(tensor.shape) * scale / tensor.shape[-1] ** 0.5).to(
                    dtype
                )
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, folder)


@torch.no_grad()
def peft_logits(folder, adapter, dtype, tokens):
    eager = AutoConfig.from_pretrained(folder).model_type == "gemma2"  # SDPA can't cap scores.
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        experts_implementation="eager",
        attn_implementation="eager" if eager else None,
    )
    if adapter is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = peft.PeftModel.from_pretrained(
                model, adapter.path, autocast_adapter_dtype=False
            )
    return model(torch.tensor([tokens[:-1]])).logits[0].double()


def scored(llm, adapters, prompts=None):
    """For each adapter, in one batch: the tokens, and log-probabilities as in `all_logprobs`."""
    prompts = prompts or [random_prompt(21 + 3 * i, seed=i) for i in range(len(adapters))]
    params = greedy(5, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY)
    results = []
    for made in llm.generate(prompts, params, lora_request=adapters):
        entries = made.prompt_logprobs[1:] + made.logprobs
        rows = [[entry.top[token] for token in range(VOCABULARY)] for entry in entries]
        tokens = made.prompt_token_ids + made.token_ids
        results.append((tokens, torch.tensor(rows, dtype=torch.float64)))
    return results


def check_against_peft(llm, folder, adapters, dtype=torch.float32):
    for adapter, (tokens, ours) in zip(adapters, scored(llm, adapters), strict=True):
        exact = peft_logits(folder, adapter, torch.float64, tokens)
        check_accuracy(ours, peft_logits(folder, adapter, dtype, tokens), exact, dtype)
