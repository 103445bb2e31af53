"""`fulmen bench engine`: output tokens per second, beside transformers on the same model."""

import argparse
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import add_engine_flags, open_llm, reporting_errors
from fulmen.llm.hub import Source

Prompts = list[list[int]]

# Rounding to bf16 moves a log-probability by about 0.1, and a wrong model by several.
LARGEST_DIFFERENCE = 0.5
WARM_UP_TOKENS = 96


class Contender(NamedTuple):
    generate: Callable[[Prompts, int], Prompts]
    """Each prompt's greedy tokens, this many of them."""
    score: Callable[[list[int]], list[float]]
    """The log-probability of each token but the first."""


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


def _fulmen(llm: LLM) -> Contender:
    def generate(prompts: Prompts, count: int) -> Prompts:
        params = SamplingParams(
            temperature=0, repetition_penalty=1, max_tokens=count, ignore_eos=True
        )
        return [completion.token_ids for completion in llm.generate(prompts, params)]

    def score(tokens: list[int]) -> list[float]:
        (scored,) = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return [entry.logprob for entry in scored.prompt_logprobs or () if entry]

    return Contender(generate, score)


def _transformers(args: argparse.Namespace, llm: LLM) -> Contender:
    import torch
    import transformers

    if args.threads:
        torch.set_num_threads(args.threads)
    dummy = args.load_format == "dummy"
    folder = Source(args.model, args.revision, args.download_dir).folder(with_weights=not dummy)
    family: Any = transformers.AutoModelForCausalLM
    dtype = getattr(torch, llm.info.dtype)
    if dummy:
        with torch.device(llm.info.device):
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

    def score(tokens: list[int]) -> list[float]:
        ids = torch.tensor(tokens, device=llm.info.device)
        with torch.no_grad():
            logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
        chosen: list[float] = logprobs.gather(1, ids[1:, None])[:, 0].tolist()
        return chosen

    return Contender(generate, score)


def _check(ours: list[float], theirs: list[float]) -> None:
    difference = statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    finding = f"log-probabilities differ from transformers' by {difference:.1e} on average"
    if not difference <= LARGEST_DIFFERENCE:
        raise RuntimeError(finding)
    print(f"Checked: {finding}.")


def _run(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    # A cache for more sequences than the batch would only take the peer's memory.
    with open_llm(args, max_num_seqs=args.batch) as llm:
        loaded = time.perf_counter()
        if args.input_len + args.output_len > llm.info.max_model_len:
            raise ValueError(
                f"--input-len and --output-len exceed the context, {llm.info.max_model_len} tokens"
            )
        contenders = {"fulmen": _fulmen(llm)}
        contenders["fulmen"].generate([[0] * args.input_len], 1)
        waited = time.perf_counter() - loaded
        print(f"Loaded in {loaded - start:.2f} s; the first token took {waited:.3f} s more.")
        if not args.no_peer:
            if all(map(importlib.util.find_spec, ("torch", "transformers"))):
                contenders["transformers"] = _transformers(args, llm)
            else:
                print("Timing Fulmen alone: its peer needs pip install torch transformers.")
        if len(contenders) > 1 and args.load_format != "dummy":
            count = min(32, llm.info.max_model_len)
            tokens = random.Random(1).choices(range(llm.info.vocab_size), k=count)
            _check(*(contender.score(tokens) for contender in contenders.values()))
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
    contenders: dict[str, Contender], args: argparse.Namespace, vocabulary: int
) -> dict[str, list[float]]:
    """Every round has new prompts, so that the prefix cache serves none of them."""
    rng = random.Random(0)

    def new_prompts(length: int = args.input_len) -> Prompts:
        return [rng.choices(range(vocabulary), k=length) for _ in range(args.batch)]

    # The peer gets a whole round, as torch's attention may plan anew for each new length.
    for name, contender in contenders.items():
        most = WARM_UP_TOKENS if name == "fulmen" else args.input_len + args.output_len
        contender.generate(new_prompts(min(args.input_len, most)), min(args.output_len, most))

    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        prompts = new_prompts()
        for name in rng.sample(list(contenders), len(contenders)):
            time.sleep(0.05)  # Lets the last contender's threads stop spinning.
            start = time.perf_counter()
            made = sum(map(len, contenders[name].generate(prompts, args.output_len)))
            rates[name].append(made / (time.perf_counter() - start))
    return rates
