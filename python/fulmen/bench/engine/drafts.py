"""`fulmen bench drafts`: speculative decoding beside plain decoding of the same requests."""

import argparse
import colorsys
import inspect
import random
import time
from typing import Any, NamedTuple

from fulmen.bench import figures
from fulmen.bench.engine.models import add_model_flags, resolved
from fulmen.bench.engine.workloads import WORKLOADS, Prompts, Workload
from fulmen.bench.flags import add_json, add_listing, names, positive
from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import open_llm, reporting_errors

_QUESTIONS = [
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a short letter that invites a neighbour to dinner.",
]
_TASKS = {
    "edit": "rename a Python function and repeat it; needs real weights",
    "chat": "answer three short requests; needs real weights",
}
# Each of a task's requests runs alone, up to its end token or this many.
_TASK_TOKENS = 256
_LOADS = _TASKS | {name: str(WORKLOADS[name]) for name in ("b1", "b32", "b200")}
# Sampling options under which n-gram lookup always finds a draft, whatever the weights. Either one
# token repeats, or each is one of 100 at random. Other drafters would get the same options and
# random numbers as the model, and so be right in both cases.
_FORCED: dict[str, dict[str, Any]] = {
    "accepted": {"logit_bias": {5: 100}},
    "rejected": {"temperature": 1000, "allowed_token_ids": range(100)},
}


class Run(NamedTuple):
    """Totals. `steps` are those of decoding."""

    tokens: int = 0
    seconds: float = 0
    steps: int = 0
    decode_seconds: float = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = "Times the same requests with --speculative-config, and then without it."
    add_listing(parser, "workloads", _LOADS)
    add_model_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--workload", type=names(*_LOADS), default=["b1"], metavar="LIST", help="default: b1")
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0")
    add("--max-tokens", type=positive, metavar="N", help="default: the workload's")
    about = "also compute the speed if each round gave X tokens"
    add("--assume-tokens", type=float, metavar="X", help=about)
    about = "with ngram: force an output whose drafts are all accepted, or 99%% rejected"
    add("--force-drafts", choices=_FORCED, help=about)
    add_json(add)


def _edits() -> list[str]:
    return [
        "Here is a Python function.\n\n```python\n"
        f"{inspect.getsource(function)}```\n\nRename it to `convert`, and repeat all of its code."
        for function in (colorsys.rgb_to_hls, colorsys.rgb_to_hsv, colorsys.hsv_to_rgb)
    ]


def _time(llm: LLM, prompts: Prompts, params: SamplingParams) -> Run:
    """Decoding is timed from the step in which the last request gets its first token."""
    before, start = llm.stats(), time.perf_counter()
    streams = [llm.stream(prompt, params) for prompt in prompts]
    completions = [next(stream).completion for stream in streams]
    prefilled, middle = llm.stats(), time.perf_counter()
    for stream in streams:
        for _ in stream:
            pass
    after, end = llm.stats(), time.perf_counter()
    return Run(
        sum(len(completion.token_ids) for completion in completions),
        end - start,
        after.steps - prefilled.steps,
        end - middle,
        after.draft_tokens - before.draft_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )


def _measure(llm: LLM, name: str, args: argparse.Namespace) -> Run:
    def sampling(**options: Any) -> SamplingParams:
        usual = {"temperature": args.temperature, "repetition_penalty": 1, "seed": 0}
        return SamplingParams(**usual | _FORCED.get(args.force_drafts, {}) | options)

    rng = random.Random(name)  # So that no workload finds another's prompts in the prefix cache.
    if name in _TASKS:
        texts = _edits() if name == "edit" else _QUESTIONS
        chats = [[{"role": "user", "content": text}] for text in texts]
        batches = [[llm.chat_prompt(chat)] for chat in chats]
        params, batch = sampling(max_tokens=args.max_tokens or _TASK_TOKENS), 1
    else:
        workload = WORKLOADS[name]
        workload = workload._replace(output_len=args.max_tokens or workload.output_len)
        workload.check_fits(llm.info.max_model_len)
        batches = [workload.prompts(rng, llm.info.vocab_size)]
        params = sampling(max_tokens=workload.output_len, ignore_eos=True)
        batch = workload.batch
    warm_up = Workload(batch, 32, min(params.max_tokens or 1, 32))
    prompts = warm_up.prompts(rng, llm.info.vocab_size)
    llm.generate(prompts, sampling(max_tokens=warm_up.output_len, ignore_eos=True))
    runs = [_time(llm, prompts, params) for prompts in batches]
    return Run._make(map(sum, zip(*runs, strict=True)))


def _print(name: str, plain: Run, drafted: Run, assumed: float | None) -> None:
    usual, speed = (run.tokens / run.seconds for run in (plain, drafted))
    print(f"{name}: {speed:,.1f} tokens/s with drafts, {usual:,.1f} without: {speed / usual:.2f}x")
    print(f"  {drafted.accepted_tokens:,} of {drafted.draft_tokens:,} drafts were accepted.")
    if not (plain.steps and drafted.steps):
        return
    step, a_round = (run.decode_seconds / run.steps for run in (plain, drafted))
    print(
        f"  A step has {drafted.draft_tokens / drafted.steps:.1f} drafts, and takes "
        f"{1e3 * a_round:.2f} ms, or {a_round / step:.2f} plain steps."
    )
    if assumed is not None:
        print(
            f"  ASSUMING {assumed:g} tokens a round: {assumed / a_round:,.0f} tokens/s a request."
        )


def _speculative_config(args: argparse.Namespace) -> dict[str, Any]:
    config: dict[str, Any] | None = args.speculative_config
    if not config:
        raise ValueError(
            """there is no --speculative-config; expected one, such as {"method": "ngram"}"""
        )
    if args.force_drafts and config.get("method") != "ngram":
        raise ValueError(f'--force-drafts came with {config}; expected the method "ngram"')
    # In random text, only matches of one token are common.
    return {"prompt_lookup_min": 1} | config if args.force_drafts == "rejected" else config


def _run(given: argparse.Namespace) -> int:
    given.speculative_config = _speculative_config(given)
    runs: dict[str, dict[str, Run]] = {}
    with resolved(given) as args:
        for mode, config in (("drafts", args.speculative_config), ("plain", None)):
            with open_llm(argparse.Namespace(**vars(args) | {"speculative_config": config})) as llm:
                runs[mode] = {name: _measure(llm, name, args) for name in args.workload}
    if given.force_drafts:
        print(f"The output is FORCED so that drafts are {given.force_drafts}.")
    for name in given.workload:
        _print(name, runs["plain"][name], runs["drafts"][name], given.assume_tokens)
    settings = {key: vars(given)[key] for key in ("model", "speculative_config", "force_drafts")}
    totals = {
        mode: {name: run._asdict() for name, run in each.items()} for mode, each in runs.items()
    }
    figures.save(given.json, settings | totals)
    return 0
