"""`fulmen bench weights`: how long a trainer waits for an update, and for sleep and waking."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import fulmen
from fulmen.bench.engine.offline import resolved
from fulmen.bench.flags import output_file, positive
from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import add_engine_flags, open_llm, reporting_errors

# The trainer's copy of the weights needs room too.
_ENGINE_SHARE = 0.6


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        "Times an update of all weights from a transformers model on the same device, a sleep at "
        "level 2, and waking. MODEL may name a shape, as in `fulmen bench engine`."
    )
    add_engine_flags(parser)
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="default: 5")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the figures")


def _trainers_weights(llm: LLM) -> Any:
    """Random ones."""
    import torch
    import transformers

    family: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(llm.folder)
    with torch.device(llm.info.device):
        return family.from_config(config, dtype=getattr(torch, llm.info.dtype)).state_dict()


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _time(llm: LLM, rounds: int) -> dict[str, list[float]]:
    weights = _trainers_weights(llm)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True)
    llm.update_weights(weights)
    expected = llm.generate([[0, 1, 2]], params)[0].logprobs
    calls: dict[str, Callable[[], None]] = {
        "sleep": lambda: llm.sleep(2),
        "wake_up": llm.wake_up,
        "update_weights": lambda: llm.update_weights(weights),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_seconds(call))
        if llm.generate([[0, 1, 2]], params)[0].logprobs != expected:
            raise RuntimeError("the same weights gave other log-probabilities after a sleep")
    both = map(sum, zip(samples["sleep"], samples["wake_up"], strict=True))
    return samples | {"sleep + wake_up": list(both)}


def _run(given: argparse.Namespace) -> int:
    with resolved(given) as args, open_llm(args, gpu_memory_utilization=_ENGINE_SHARE) as llm:
        info, samples = llm.info, _time(llm, given.rounds)
    sizes = {"weight_bytes": info.weight_bytes, "cache_bytes": info.pages * info.page_bytes}
    weights, cache = (f"{size / 1e9:.2f} GB" for size in sizes.values())
    print(f"{given.model} on {info.device}: {weights} of weights, {cache} of cache")
    print(f"{'seconds':16}{'median':>10}{'least':>10}{'most':>10}")
    for name, seconds in samples.items():
        figures = (statistics.median(seconds), min(seconds), max(seconds))
        print(f"{name:16}" + "".join(f"{figure:10.4f}" for figure in figures))
    if given.json:
        run = {"Fulmen": fulmen.__version__, "model": given.model, "device": info.device}
        given.json.write_text(json.dumps(run | sizes | {"seconds": samples}, indent=2) + "\n")
    return 0
