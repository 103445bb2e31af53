"""`fulmen bench drafts`: speculative decoding beside plain decoding of the same requests."""

import argparse
import colorsys
import functools
import inspect
import json
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import fulmen
from fulmen.bench.engine.offline import resolved
from fulmen.bench.engine.workloads import WORKLOADS, Prompts, Workload
from fulmen.bench.flags import names, output_file, positive
from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import add_engine_flags, open_llm, reporting_errors

_QUESTIONS = [
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a short letter that invites a neighbour to dinner.",
]
_TASKS = ("edit", "chat")
# Each of a task's requests runs alone, up to its end token or this many.
_TASK_TOKENS = 256
_LOADS = (*_TASKS, "b1", "b32", "b200")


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
    parser.description = (
        "Times a model with --speculative-config and then without it. The tasks edit and chat need "
        "real weights. The other workloads, and shapes, are those of `fulmen bench engine`."
    )
    add_engine_flags(parser)
    add = parser.add_argument_group("load").add_argument
    about = f"of {', '.join(_LOADS)} (default: b1)"
    add("--workload", type=names(*_LOADS), default=["b1"], metavar="LIST", help=about)
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0")
    add("--max-tokens", type=positive, metavar="N", help="default: the workload's")
    add("--assume-tokens", type=float, metavar="X", help="also give the speed at X tokens a round")
    add("--json", type=output_file, metavar="FILE", help="also save the figures")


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
    sampling: Callable[..., SamplingParams] = functools.partial(
        SamplingParams, temperature=args.temperature, repetition_penalty=1, seed=0
    )
    if name in _TASKS:
        texts = _edits() if name == "edit" else _QUESTIONS
        chats = [[{"role": "user", "content": text}] for text in texts]
        batches = [[llm.chat_prompt(chat)] for chat in chats]
        params, batch = sampling(max_tokens=args.max_tokens or _TASK_TOKENS), 1
    else:
        workload = WORKLOADS[name]
        batches = [workload.prompts(random.Random(0), llm.info.vocab_size)]
        params = sampling(max_tokens=args.max_tokens or workload.output_len, ignore_eos=True)
        batch = workload.batch
    warm_up = Workload(batch, 32, min(params.max_tokens or 1, 32))
    prompts = warm_up.prompts(random.Random(1), llm.info.vocab_size)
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


def _run(given: argparse.Namespace) -> int:
    if not given.speculative_config:
        raise ValueError(
            """there is no --speculative-config; expected one, such as {"method": "ngram"}"""
        )
    runs: dict[str, dict[str, Run]] = {}
    with resolved(given) as args:
        for mode, config in (("drafts", args.speculative_config), ("plain", None)):
            with open_llm(argparse.Namespace(**vars(args) | {"speculative_config": config})) as llm:
                runs[mode] = {name: _measure(llm, name, args) for name in args.workload}
    for name in given.workload:
        _print(name, runs["plain"][name], runs["drafts"][name], given.assume_tokens)
    if given.json:
        report = {
            "Fulmen": fulmen.__version__,
            "model": given.model,
            "speculative_config": given.speculative_config,
        }
        report |= {
            mode: {name: run._asdict() for name, run in each.items()} for mode, each in runs.items()
        }
        given.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0
