"""`fulmen bench engine`: output tokens per second, beside transformers on the same model."""

import argparse
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import add_engine_flags, open_llm, reporting_errors
from fulmen.llm.hub import Source

Prompts = list[list[int]]
# Gives each prompt's greedy tokens, this many of them.
Generate = Callable[[Prompts, int], Prompts]


def add_flags(parser: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = "Times greedy decoding of random prompts, prefill included."
    add_engine_flags(parser)
    add = parser.add_argument_group("load").add_argument
    for flag, default, about in (
        ("--batch", 1, "requests at once"),
        ("--input-len", 16, "tokens in each prompt"),
        ("--output-len", 64, "tokens in each completion"),
        ("--rounds", 5, "turns for each contender"),
    ):
        add(flag, type=positive, default=default, metavar="N", help=f"{about} (default: {default})")
    add("--no-peer", action="store_true", help="don't time transformers")


def _fulmen(llm: LLM) -> Generate:
    def generate(prompts: Prompts, count: int) -> Prompts:
        params = SamplingParams(
            temperature=0, repetition_penalty=1, max_tokens=count, ignore_eos=True
        )
        return [completion.token_ids for completion in llm.generate(prompts, params)]

    return generate


def _transformers(args: argparse.Namespace, llm: LLM) -> Generate:
    import torch
    import transformers

    if args.threads:
        torch.set_num_threads(args.threads)
    dummy = args.load_format == "dummy"
    folder = Source(args.model, args.revision, args.download_dir).model_folder(
        with_weights=not dummy
    )
    family: Any = transformers.AutoModelForCausalLM
    dtype = getattr(torch, llm.info.dtype)
    if dummy:
        model = family.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    else:
        model = family.from_pretrained(folder, dtype=dtype)
    model = model.to(llm.info.device).eval()

    def generate(prompts: Prompts, count: int) -> Prompts:
        ids = torch.tensor(prompts, device=llm.info.device)
        tokens: Prompts = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=None,
            pad_token_id=0,
        )[:, ids.shape[1] :].tolist()
        return tokens

    return generate


def _run(args: argparse.Namespace) -> int:
    with open_llm(args) as llm:
        if args.input_len + args.output_len > llm.info.max_model_len:
            raise ValueError(
                f"--input-len and --output-len exceed the context, {llm.info.max_model_len} tokens"
            )
        contenders = {"fulmen": _fulmen(llm)}
        if not args.no_peer:
            if all(map(importlib.util.find_spec, ("torch", "transformers"))):
                contenders["transformers"] = _transformers(args, llm)
            else:
                print("Timing Fulmen alone: its peer needs pip install torch transformers.")
        rates = _take_turns(contenders, args, llm.info.vocab_size)

    print(f"batch {args.batch}, {args.input_len} tokens in and {args.output_len} out")
    print(f"{'output tokens/s':16}{'median':>10}{'least':>10}{'most':>10}")
    for name, samples in rates.items():
        print(
            f"{name:16}{statistics.median(samples):10.1f}{min(samples):10.1f}{max(samples):10.1f}"
        )
    if "transformers" in rates:
        ratio = statistics.median(rates["fulmen"]) / statistics.median(rates["transformers"])
        print(f"Fulmen runs at {ratio:.2f}x the speed of transformers.")
    return 0


def _take_turns(
    contenders: dict[str, Generate], args: argparse.Namespace, vocabulary: int
) -> dict[str, list[float]]:
    """Every round has new prompts, so that the prefix cache serves none of them."""
    rng = random.Random(0)

    def new_prompts() -> Prompts:
        return [rng.choices(range(vocabulary), k=args.input_len) for _ in range(args.batch)]

    prompts = new_prompts()
    count = min(4, args.output_len)
    ours, *others = [generate(prompts, count) for generate in contenders.values()]
    if others and args.load_format != "dummy":
        same = sum(a == b for a, b in zip(ours, others[0], strict=True))
        print(f"The first {count} tokens equal transformers' for {same} of {args.batch} prompts.")

    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        prompts = new_prompts()
        for name in rng.sample(list(contenders), len(contenders)):
            time.sleep(0.05)  # Lets the last contender's threads stop spinning.
            start = time.perf_counter()
            made = sum(map(len, contenders[name](prompts, args.output_len)))
            rates[name].append(made / (time.perf_counter() - start))
    return rates
