"""`fulmen bench serve`: a running server's throughput and latencies at a given request rate."""

import argparse
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.llm.command import reporting_errors
from fulmen.server.command import API_KEY_VARIABLE

if TYPE_CHECKING:
    from fulmen.bench.engine.traffic import Outcome

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_LATENCIES = {
    "first_token_ms": "first token",
    "per_token_ms": "per later token",
    "between_tokens_ms": "between tokens",
    "request_ms": "whole request",
}


def _rate(text: str) -> float:
    if not (rate := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number or inf, got {text!r}")
    return rate


def add_flags(parser: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        "Streams greedy completions of random prompts from a server that is already running. "
        "Requests arrive at random times, and their latencies count from when they are sent."
    )
    add = parser.add_argument
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    add("--model", help="default: the server's first")
    add("--api-key", metavar="KEY", help=f"or set {API_KEY_VARIABLE}")
    add("--request-rate", type=_rate, default=math.inf, metavar="X", help="a second (default: inf)")
    add("--max-concurrency", type=positive, metavar="N", help="requests open at once")
    for flag, default, about in (
        ("--num-prompts", 200, "requests in all"),
        ("--input-len", 128, "tokens in each prompt"),
        ("--output-len", 128, "tokens in each completion"),
    ):
        add(flag, type=positive, default=default, metavar="N", help=f"{about} (default: {default})")
    add("--seed", type=int, metavar="N", help="default: random, so that no prompt is in the cache")
    add("--json", type=Path, metavar="FILE", help="also save the figures")


def spread(seconds: Sequence[float]) -> dict[str, float] | None:
    """The mean and the nearest-rank percentiles, in milliseconds."""
    if not seconds:
        return None
    ordered = sorted(value * 1e3 for value in seconds)
    ranks = {name: math.ceil(len(ordered) * share / 100) for name, share in _PERCENTILES.items()}
    return {"mean": sum(ordered) / len(ordered)} | {k: ordered[r - 1] for k, r in ranks.items()}


def summarize(outcomes: "Sequence[Outcome]", seconds: float) -> dict[str, Any]:
    good = [outcome for outcome in outcomes if outcome.error is None]
    return {
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "seconds": seconds,
        "requests_per_s": len(good) / seconds,
        "output_tokens_per_s": sum(each.output_tokens for each in good) / seconds,
        "total_tokens_per_s": sum(each.output_tokens + each.input_tokens for each in good)
        / seconds,
        "first_token_ms": spread([each.times[0] - each.sent for each in good]),
        "per_token_ms": spread(
            [
                (each.times[-1] - each.times[0]) / (each.output_tokens - 1)
                for each in good
                if each.output_tokens > 1
            ]
        ),
        "between_tokens_ms": spread(
            [b - a for each in good for a, b in zip(each.times, each.times[1:], strict=False)]
        ),
        "request_ms": spread([each.times[-1] - each.sent for each in good]),
    }


def _print(summary: dict[str, Any]) -> None:
    print(
        "{completed} requests in {seconds:.2f} s, and {failed} failed\n"
        "{requests_per_s:.2f} requests/s, {output_tokens_per_s:.1f} output tokens/s, "
        "{total_tokens_per_s:.1f} tokens/s with the prompts".format(**summary)
    )
    print(f"{'milliseconds':16}" + "".join(f"{name:>10}" for name in ("mean", *_PERCENTILES)))
    for key, title in _LATENCIES.items():
        if summary[key]:
            print(f"{title:16}" + "".join(f"{value:10.2f}" for value in summary[key].values()))


def _run(args: argparse.Namespace) -> int:
    import asyncio

    from fulmen.bench.engine.traffic import Load, send

    if args.json and not args.json.parent.is_dir():
        raise ValueError(f"--json: there is no folder {args.json.parent}")
    load = Load(*(getattr(args, name) for name in Load._fields))
    key = args.api_key or os.environ.get(API_KEY_VARIABLE)
    url = args.base_url.rstrip("/").removesuffix("/v1")
    outcomes, seconds = asyncio.run(send(url, key, args.model, load))
    summary = summarize(outcomes, seconds)
    _print(summary)
    if args.json:
        rate = None if load.request_rate == math.inf else load.request_rate
        saved = load._asdict() | {"request_rate": rate} | summary
        args.json.write_text(json.dumps(saved, indent=2) + "\n")
    for outcome in outcomes:
        if outcome.error is not None:
            print(f"The first failure: {outcome.error}")
            return 1
    return 0
