"""`fulmen bench serve`: a running server's throughput and latencies at a given request rate."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.bench import figures
from fulmen.bench.engine.routes import ROUTES
from fulmen.bench.flags import add_json, add_load_flags, positive
from fulmen.llm.command import reporting_errors
from fulmen.server.command import API_KEY_VARIABLE

if TYPE_CHECKING:
    from fulmen.bench.engine.traffic import Outcome

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_USUAL_LOAD = {"num_prompts": 200, "input_len": 128, "output_len": 128}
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


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        "Streams greedy completions of random prompts from a server, once it is ready. "
        "Arrivals are Poisson, and a latency counts from when its request is sent."
    )
    add = parser.add_argument
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    add("--route", choices=ROUTES, default="completions", help="default: %(default)s")
    add("--model", help="default: the server's first")
    add("--api-key", metavar="KEY", help=f"or set {API_KEY_VARIABLE}")
    add(
        "--ready-check-timeout-sec",
        type=int,
        default=600,
        metavar="N",
        help="how long to wait for the server to start (default: %(default)s)",
    )
    add(
        "--request-rate",
        type=_rate,
        default=math.inf,
        metavar="X",
        help="requests per second (default: inf, all at once)",
    )
    add("--max-concurrency", type=positive, metavar="N", help="the most requests open at once")
    add_load_flags(add, _USUAL_LOAD, "requests in all")
    add("--seed", type=int, metavar="N", help="default: random, so that no prompt is in the cache")
    add(
        "--offline",
        type=Path,
        metavar="FILE",
        help="from bench engine --json: send the largest batch in it, and compare the throughputs",
    )
    add_json(add)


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
    if latencies := {title: summary[key] for key, title in _LATENCIES.items() if summary[key]}:
        figures.print_table("milliseconds", latencies, 2)


def _offline_run(path: Path) -> tuple[dict[str, int], float]:
    """The sizes of its largest batch of unrelated prompts, and the output tokens/s."""
    try:
        runs = json.loads(path.read_bytes())["workloads"].values()
        plain = [run for run in runs if not run["shared_len"] and run["output_len"] > 1]
        run = max(plain, key=lambda each: each["batch"])
        sizes = (run["batch"], run["input_len"], run["output_len"])
        return dict(zip(_USUAL_LOAD, sizes, strict=True)), run["tokens_per_s"]["fulmen"]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            f"--offline: {path} has no run of `fulmen bench engine` that decodes unrelated prompts"
        ) from None


def _run(args: argparse.Namespace) -> int:
    import asyncio

    from fulmen.bench.engine.traffic import Load, send

    sizes = {name: value for name in _USUAL_LOAD if (value := getattr(args, name))}
    offline = None
    if args.offline:
        if sizes or args.max_concurrency or args.request_rate != math.inf:
            raise ValueError("--offline sets the whole load; give no sizes, rate or concurrency")
        sizes, offline = _offline_run(args.offline)
    settings: dict[str, Any] = vars(args) | _USUAL_LOAD | sizes
    load = Load(*(settings[name] for name in Load._fields))
    key = args.api_key or os.environ.get(API_KEY_VARIABLE)
    url = args.base_url.rstrip("/").removesuffix("/v1")
    outcomes, seconds = asyncio.run(send(url, key, args.model, load, args.ready_check_timeout_sec))
    summary = summarize(outcomes, seconds)
    _print(summary)
    if offline:
        summary["share_of_offline"] = share = summary["output_tokens_per_s"] / offline
        print(
            f"{load.num_prompts} streams of {load.route} keep {share:.1%} of the offline throughput"
        )
    rate = None if load.request_rate == math.inf else load.request_rate
    figures.save(args.json, load._asdict() | {"request_rate": rate} | summary)
    for outcome in outcomes:
        if outcome.error is not None:
            print(f"The first failure: {outcome.error}")
            return 1
    return 0
