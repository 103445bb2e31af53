"""`fulmen bench weights`: how long a trainer waits for an update, and for sleep and waking."""

import argparse
import time
from collections.abc import Callable
from typing import Any

from fulmen.bench import figures
from fulmen.bench.engine.models import add_model_flags, resolved, transformers_model
from fulmen.bench.flags import add_count, add_json
from fulmen.llm import LLM, SamplingParams
from fulmen.llm.command import open_llm, reporting_errors

# The trainer's copy of the weights needs room too.
_ENGINE_SHARE = 0.6


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        "Times an update of all weights from a transformers model on the same device,\n"
        "a sleep at level 2, and waking."
    )
    add_model_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add_count(add, "--rounds", 5, "timed runs")
    add_json(add)


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _time(llm: LLM, weights: dict[str, Any], rounds: int) -> dict[str, list[float]]:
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
        trainer = transformers_model(args, llm, is_random=True)
        info, samples = llm.info, _time(llm, trainer.state_dict(), given.rounds)
    sizes = {"weight_bytes": info.weight_bytes, "cache_bytes": info.pages * info.page_bytes}
    weights, cache = (f"{size / 1e9:.2f} GB" for size in sizes.values())
    print(f"{given.model} on {info.device}: {weights} of weights, {cache} of cache")
    figures.print_medians("seconds", samples, 4)
    run = {"model": given.model, "device": info.device, **sizes, "seconds": samples}
    figures.save(given.json, run)
    return 0
