"""Teaches a small chat model to add, by GRPO: TRL trains it, and Fulmen's engine samples for it.

    pip install trl
    python examples/grpo.py

Each step prints the share of right answers, and the largest gap between the log-probabilities that
the engine reported and those that the trainer's loss is made of. The gap is 0.
"""

import argparse
import random
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import fulmen
import fulmen.transformers


def sums(count: int, largest: int) -> Any:
    rng = random.Random(0)
    pairs = [(rng.randint(1, largest), rng.randint(1, largest)) for _ in range(count)]
    system = {"role": "system", "content": "Be brief."}
    prompts = [[system, {"role": "user", "content": f"What is {a}+{b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(a + b) for a, b in pairs]})


def is_right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reply's last number must be the sum."""
    numbers = (re.findall(r"\d+", completion[0]["content"]) for completion in completions)
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


class Rollouts:
    """TRL's `rollout_func`. It gets each prompt once for each completion that is wanted."""

    def __init__(self, llm: fulmen.LLM) -> None:
        self.llm = llm

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        self.llm.update_weights(trainer.model.named_parameters())
        params = fulmen.SamplingParams(
            temperature=trainer.temperature, max_tokens=trainer.max_completion_length, logprobs=0
        )
        samples = self.llm.chat(prompts, params)
        return {
            "prompt_ids": [x.prompt_token_ids for x in samples],
            "completion_ids": [x.token_ids for x in samples],
            "logprobs": [[token.logprob for token in x.logprobs or ()] for x in samples],
        }


class ExactTrainer(GRPOTrainer):  # type: ignore[misc]
    """TRL scores tokens with a head and a softmax of its own, whose last bits differ."""

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, count: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        with self.accelerator.autocast():
            logits = model(input_ids, attention_mask, logits_to_keep=count + 1).logits[:, :-1]
        logprobs = fulmen.token_logprobs(
            logits, input_ids[:, -count:], temperature=self.temperature
        )
        self.logprobs = logprobs.detach()
        entropies = torch.special.entr((logits.detach() / self.temperature).softmax(-1)).sum(-1)
        return logprobs, entropies, None

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], **options: Any) -> Any:
        loss = super().compute_loss(model, inputs, **options)
        gaps = self.logprobs - inputs["sampling_per_token_logps"]
        largest = gaps[inputs["completion_mask"].bool()].abs().max()
        self._metrics["train"]["gap"].append(largest.item())
        return loss

    def log(self, logs: dict[str, float], *others: Any) -> None:
        super().log(logs, *others)
        if "reward" in (last := self.state.log_history[-1]):
            print(f"{last['step']:4}  reward {last['reward']:.3f}  gap {last['gap']:g}", flush=True)


def train(settings: argparse.Namespace) -> list[dict[str, float]]:
    """Returns each step's metrics."""
    # The optimiser works on float32 weights. Autocast and the engine round them to the same bits.
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    fulmen.transformers.patch(model, exact=True)
    llm = fulmen.LLM(
        settings.model,
        device=settings.device,
        dtype="bfloat16",
        reproducible=True,
        logprobs_mode="processed_logprobs",
        generation_config="vllm",  # No top-k or penalty that the trainer doesn't know of.
        kv_cache_memory_bytes=256 << 20,
        seed=0,
    )
    with llm, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=settings.device == "cpu",
            bf16=True,
            max_steps=settings.steps,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=settings.prompts * settings.samples,
            num_generations=settings.samples,
            max_completion_length=settings.tokens,
            temperature=settings.temperature,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = ExactTrainer(
            model,
            reward_funcs=is_right,
            args=config,
            train_dataset=sums(settings.steps * settings.prompts, settings.largest),
            processing_class=AutoTokenizer.from_pretrained(settings.model),
            rollout_func=Rollouts(llm),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [metrics for metrics in trainer.state.log_history if "reward" in metrics]


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=20)
    add("--prompts", type=int, default=4, help="in each step")
    add("--samples", type=int, default=8, help="for each prompt")
    add("--tokens", type=int, default=10, help="at most, in each sample")
    add("--temperature", type=float, default=0.8)
    add("--largest", type=int, default=9, help="of the numbers to add")
    add("--learning-rate", type=float, default=1e-5)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    train(parse())
