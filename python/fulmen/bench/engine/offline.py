"""`fulmen bench engine`: tokens per second under some workloads, alone or beside transformers."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fulmen.bench import figures
from fulmen.bench.engine.models import add_model_flags, resolved, transformers_model
from fulmen.bench.engine.workloads import WORKLOADS, Prompts, Workload
from fulmen.bench.flags import add_count, add_json, add_listing, add_load_flags, names, positive
from fulmen.llm import LLM, LoRARequest, SamplingParams
from fulmen.llm.command import open_llm, reporting_errors

# Rounding to bf16 moves a log-probability by about 0.1, and a wrong model by several.
LARGEST_DIFFERENCE = 0.5
# The warm-up is one long prompt, and then the whole batch with few tokens in and out.
WARM_UP_PROMPT = 4096
WARM_UP_TOKENS = 32
# A request with so many is still running after its second, even if the engine is a step ahead.
_CACHE_PROBE_TOKENS = 8
_USUAL_LOAD = {"batch": 1, "input_len": 16, "output_len": 64}


class Contender(NamedTuple):
    generate: Callable[[Prompts, int], Prompts]
    """Each prompt's greedy tokens, this many of them."""
    score: Callable[[list[int]], list[float]]
    """The log-probability of each token but the first."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        "Times greedy decoding of random prompts, prefill included.\n"
        "transformers is timed too, except with --workload or a model shape."
    )
    add_listing(parser, "workloads", WORKLOADS)
    add_model_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--workload", type=names(*WORKLOADS, "all"), metavar="LIST", help="see below; or all")
    add_load_flags(add, _USUAL_LOAD, "requests at once")
    add("--rounds", type=positive, metavar="N", help="timed runs (default: 5; with --workload, 1)")
    add("--loras", type=positive, metavar="N", help="also time N random adapters in one batch")
    add_count(add, "--lora-rank", 16, "their rank")
    add("--cache-per-request", action="store_true", help="also report one request's KV cache")
    add("--no-peer", action="store_true", help="don't time transformers")
    add_json(add)


def _fulmen(llm: LLM, adapters: Sequence[LoRARequest] = ()) -> Contender:
    """The prompts take the adapters in turn."""

    def generate(prompts: Prompts, count: int) -> Prompts:
        params = SamplingParams(
            temperature=0, repetition_penalty=1, max_tokens=count, ignore_eos=True
        )
        each = [*itertools.islice(itertools.cycle(adapters or [None]), len(prompts))]
        return [made.token_ids for made in llm.generate(prompts, params, lora_request=each)]

    def score(tokens: list[int]) -> list[float]:
        (scored,) = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return [entry.logprob for entry in scored.prompt_logprobs or () if entry]

    return Contender(generate, score)


def _transformers(args: argparse.Namespace, llm: LLM) -> Contender:
    import torch

    if args.threads:
        torch.set_num_threads(args.threads)
    model = transformers_model(args, llm, is_random=args.load_format == "dummy").eval()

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


def _workloads(args: argparse.Namespace) -> dict[str, Workload]:
    given = {name: value for name in _USUAL_LOAD if (value := getattr(args, name))}
    if not args.workload:
        return {"custom": Workload(**_USUAL_LOAD | given)}
    if given:
        raise ValueError(
            "--workload sets --batch, --input-len and --output-len; give one or the other"
        )
    return (
        WORKLOADS if "all" in args.workload else {name: WORKLOADS[name] for name in args.workload}
    )


@contextlib.contextmanager
def _random_adapters(args: argparse.Namespace) -> Iterator[list[LoRARequest]]:
    """With random weights, the engine makes up an adapter's too, for every layer that takes one."""
    if args.loras and args.load_format != "dummy":
        raise ValueError("--loras times random weights; expected a shape, or --load-format dummy")
    settings = {"peft_type": "LORA", "r": args.lora_rank, "lora_alpha": args.lora_rank}
    with tempfile.TemporaryDirectory(prefix="adapters-") as root:
        folders = [Path(root, str(i)) for i in range(args.loras or 0)]
        for folder in folders:
            folder.mkdir()
            (folder / "adapter_config.json").write_text(json.dumps(settings))
        yield [LoRARequest(folder.name, folder) for folder in folders]


def _contenders(
    args: argparse.Namespace, llm: LLM, adapters: list[LoRARequest]
) -> dict[str, Contender]:
    contenders = {"fulmen": _fulmen(llm)}
    if adapters:
        contenders["with adapters"] = _fulmen(llm, adapters)
    if args.no_peer or args.workload:
        return contenders
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("Timing Fulmen alone: its peer needs pip install torch transformers.")
        return contenders
    contenders["transformers"] = _transformers(args, llm)
    if args.load_format != "dummy":
        count = min(32, llm.info.max_model_len)
        tokens = random.Random(1).choices(range(llm.info.vocab_size), k=count)
        _check(*(contender.score(tokens) for contender in contenders.values()))
    return contenders


def _run(given: argparse.Namespace) -> int:
    workloads = _workloads(given)
    # A cache for more sequences than the batch would only take the peer's memory.
    options = {} if given.workload else {"max_num_seqs": workloads["custom"].batch}
    if given.loras:
        options |= {"enable_lora": True, "max_loras": given.loras, "max_lora_rank": given.lora_rank}
    rounds, rng = given.rounds or (1 if given.workload else 5), random.Random(0)
    start = time.perf_counter()
    with (
        resolved(given) as args,
        _random_adapters(args) as adapters,
        open_llm(args, **options) as llm,
    ):
        loaded = time.perf_counter()
        for workload in workloads.values():
            workload.check_fits(llm.info.max_model_len)
        _fulmen(llm).generate([[0] * min(each.input_len for each in workloads.values())], 1)
        waited = time.perf_counter() - loaded
        print(f"Loaded in {loaded - start:.2f} s; the first token took {waited:.3f} s more.")
        contenders = _contenders(args, llm, adapters)
        results: dict[str, dict[str, Any]] = {}
        for name, workload in workloads.items():
            rates = _take_turns(contenders, workload, rounds, rng, llm.info.vocab_size)
            _print(workload, rates)
            medians = {who: statistics.median(samples) for who, samples in rates.items()}
            results[name] = {**workload._asdict(), "tokens_per_s": medians, "samples": rates}
            if given.cache_per_request:
                results[name]["cache_bytes"] = held = _cache_bytes(llm, workload, rng)
                print(f"After its prompt, one request holds {held / 2**30:.3g} GiB of KV cache.")
        weights = llm.info.quantization or llm.info.dtype

    if given.workload:
        row = (f"{name} {each['tokens_per_s']['fulmen']:,.0f}" for name, each in results.items())
        print(f"{given.model}, {weights}, tokens/s: {'; '.join(row)}")
    figures.save(given.json, {"model": given.model, "weights": weights, "workloads": results})
    return 0


def _cache_bytes(llm: LLM, workload: Workload, rng: random.Random) -> int:
    """The pages that a request holds once it decodes, when those behind windows have been freed."""
    length = max(1, min(workload.input_len, llm.info.max_model_len - _CACHE_PROBE_TOKENS))
    prompt = rng.choices(range(llm.info.vocab_size), k=length)
    params = SamplingParams(max_tokens=_CACHE_PROBE_TOKENS, ignore_eos=True)
    with llm.stream(prompt, params) as stream:
        list(itertools.islice(stream, 2))
        return llm.stats().pages_in_use * llm.info.page_bytes


def _print(workload: Workload, rates: dict[str, list[float]]) -> None:
    print(workload)
    figures.print_medians(f"{'input' if workload.counts_input else 'output'} tokens/s", rates, 1)
    if "with adapters" in rates:
        share = statistics.median(rates["with adapters"]) / statistics.median(rates["fulmen"])
        print(f"With adapters it keeps {share:.0%} of its speed.")
    if "transformers" in rates:
        ratio = statistics.median(rates["fulmen"]) / statistics.median(rates["transformers"])
        print(f"Fulmen runs at {ratio:.2f}x the speed of transformers.")


def _take_turns(
    contenders: dict[str, Contender],
    workload: Workload,
    rounds: int,
    rng: random.Random,
    vocabulary: int,
) -> dict[str, list[float]]:
    batch, input_len, output_len, _ = workload
    brief = [
        Workload(1, min(input_len, WARM_UP_PROMPT), 1),
        Workload(batch, min(input_len, WARM_UP_TOKENS), min(output_len, WARM_UP_TOKENS)),
    ]
    # The peer gets a whole round, as torch's attention may plan anew for each new length.
    for name, contender in contenders.items():
        for warm_up in [workload] if name == "transformers" else brief:
            contender.generate(warm_up.prompts(rng, vocabulary), warm_up.output_len)

    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        prompts = workload.prompts(rng, vocabulary)
        for name in rng.sample(list(contenders), len(contenders)):
            time.sleep(0.05)  # Lets the last contender's threads stop spinning.
            start = time.perf_counter()
            made = sum(map(len, contenders[name].generate(prompts, output_len)))
            seconds = time.perf_counter() - start
            if made != batch * output_len:
                raise RuntimeError(f"{name} made {made} tokens of {batch * output_len}")
            rates[name].append((batch * input_len if workload.counts_input else made) / seconds)
    return rates
