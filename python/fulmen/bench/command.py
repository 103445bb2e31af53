"""`fulmen bench`: its subcommands, and how a benchmark of kernels is run and reported."""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fulmen.bench import runner, tables
from fulmen.bench.attention import command as attention
from fulmen.bench.attention.suites import SUITES
from fulmen.bench.cases import Case, Catalogue, Method, Sample
from fulmen.bench.decode.suites import DECODE
from fulmen.bench.delta.suites import DELTA
from fulmen.bench.engine import drafts, models, offline, rl, serve, weights
from fulmen.bench.flags import (
    Add,
    add_count,
    add_device,
    add_json,
    add_listing,
    names,
    output_file,
    positive,
)
from fulmen.bench.gemm.suites import GEMM
from fulmen.bench.records import Report
from fulmen.bench.training import command as training
from fulmen.bench.worker import Worker

CHART_SUFFIXES = (".png", ".svg", ".pdf")


class UsageError(Exception):
    """The command can't do what its flags ask."""


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")
    own = commands.add_parser("attention", help="time attention beside PyTorch's kernels")
    own.set_defaults(run=functools.partial(_run, _attention_cases))
    attention.add_flags(own)
    _add_common_flags(own, rounds=5)
    _add_benchmark(commands.add_parser("decode", help=DECODE.about), DECODE)
    _add_benchmark(commands.add_parser("delta", help=DELTA.about), DELTA)
    _add_benchmark(commands.add_parser("gemm", help=GEMM.about), GEMM)
    for name, module, about in (
        ("training", training, "time forward and backward passes of masks, experts and a model"),
        ("engine", offline, "time the engine's generation"),
        ("drafts", drafts, "time speculative decoding beside plain decoding"),
        ("rl", rl, "time exact training, and check that it is exact"),
        ("weights", weights, "time a weight update, sleep and waking"),
        ("serve", serve, "measure a running server's throughput and latency"),
        ("model", models, "write a model shape to a folder, to serve it with random weights"),
    ):
        module.add_flags(commands.add_parser(name, help=about))

    report = commands.add_parser("report", help="print or chart a saved run; needs no GPU or torch")
    report.set_defaults(run=_run_report)
    report.add_argument("json", type=Path, help="from --json of attention, decode, delta or gemm")
    report.add_argument("--markdown", action="store_true", help="print Markdown tables")
    _add_chart(report.add_argument)
    known = dict.fromkeys([*SUITES, *DECODE.suites, *DELTA.suites, *GEMM.suites])
    report.add_argument("--suite", type=names(*known), metavar="LIST", help="only these suites")


def _add_benchmark(parser: argparse.ArgumentParser, catalogue: Catalogue[Any]) -> None:
    parser.description = "Runs all the device's suites by default. Lists are separated by commas."
    listed = {name: suite.about for name, suite in catalogue.suites.items()}
    add_listing(parser, "suites", listed | {"all": "every suite that the device can run"})
    parser.set_defaults(run=functools.partial(_run, functools.partial(_catalogue_cases, catalogue)))
    add = parser.add_argument
    add("--suite", type=names(*catalogue.suites, "all"), metavar="LIST", help="see below")
    add("--shape", action="append", default=[], help=f"like {catalogue.example}; may be repeated")
    add_device(add)
    parser.set_defaults(thorough=False)
    _add_common_flags(parser)


def _add_common_flags(parser: argparse.ArgumentParser, rounds: int = 3) -> None:
    add = parser.add_argument_group("the random suite").add_argument
    add("--seed", type=int, default=0, metavar="N", help="chooses the shapes (default: 0)")
    add_count(add, "--count", 100, "how many shapes")

    add = parser.add_argument_group("how long it takes").add_argument
    parser.set_defaults(usual_rounds=rounds)
    add(
        "--rounds",
        type=positive,
        metavar="N",
        help=f"timed bursts for each contender (default: {rounds})",
    )
    add(
        "--quick",
        action="store_true",
        help="three bursts of 2 ms; for attention, also one layout for each peer, and neither "
        "deterministic=True nor, unless --peers names it, FlexAttention",
    )
    add(
        "--time-limit",
        type=positive,
        metavar="SECONDS",
        help="stop each suite and pass after this long",
    )
    add("--peers-from", type=Path, metavar="FILE", help="take peers' times from this saved run")

    add = parser.add_argument_group("output").add_argument
    add_json(add, "save the run, after every shape")
    _add_chart(add)


def _add_chart(add: Add) -> None:
    about = "draw a .png, .svg or .pdf (needs matplotlib)"
    add("--chart", type=_chart_file, metavar="FILE", help=about)


def require(module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{purpose} needs {module}: pip install {module}")


def _chart_file(text: str) -> Path:
    if Path(text).suffix.lower() not in CHART_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"expected {', '.join(CHART_SUFFIXES)} at the end of {text}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs matplotlib: pip install matplotlib")
    return output_file(text)


def choose_device(wanted: str | None, worker: Worker) -> str:
    problem = None if wanted == "cpu" else worker.call(runner.gpu_problem)
    if problem and wanted == "cuda":
        raise UsageError(f"--device cuda: {problem}")
    if problem:
        print(f"Using the CPU: {problem}.", flush=True)
    return wanted or ("cpu" if problem else "cuda")


def _attention_cases(args: argparse.Namespace, device: str, worker: Worker) -> list[Case[Any]]:
    return attention.select_cases(args, device, worker.call(runner.torch_threads))


def _catalogue_cases(
    catalogue: Catalogue[Any], args: argparse.Namespace, device: str, _worker: Worker
) -> list[Case[Any]]:
    return catalogue.select(args.suite, args.shape, device, Sample(args.seed, args.count))


def _settings(
    args: argparse.Namespace, method: Method, cases: Sequence[Case[Any]]
) -> dict[str, str]:
    """What a report says of how it was made."""
    settings = {"rounds": f"{method.rounds}{', quick' * method.quick}"}
    if any(case.suite == "random" for case in cases):
        settings["seed"] = str(args.seed)
    if args.peers_from:
        settings["peers' times from"] = args.peers_from.name
    return settings


def _run(
    select: Callable[[argparse.Namespace, str, Worker], list[Case[Any]]], args: argparse.Namespace
) -> int:
    require("torch", "`fulmen bench`")
    saved = _load(args.peers_from).rows if args.peers_from else []
    method = Method(
        args.rounds or (3 if args.quick else args.usual_rounds), args.quick, args.thorough
    )
    with Worker(isolated=args.device != "cpu") as worker:
        try:
            cases = select(args, choose_device(args.device, worker), worker)
        except ValueError as error:
            raise UsageError(error) from error
        devices = {case.device for case in cases}
        report = runner.begin_report(devices, _settings(args, method, cases), worker)
        supervisor = runner.Supervisor(worker, method, saved)
        runner.add_rows(report, cases, supervisor.measure, args.json, args.time_limit)
    if args.chart:
        _draw(report, args.chart)
    return 0 if all(row.fulmen_ran() for row in report.rows) else 1


def _load(path: Path) -> Report:
    try:
        return Report.load(path)
    except ValueError as error:
        raise UsageError(error) from error


def _run_report(args: argparse.Namespace) -> int:
    report = _load(args.json)
    report.rows = [row for row in report.rows if args.suite is None or row.suite in args.suite]
    if not report.rows:
        raise UsageError(f"{args.json} has no rows{' in those suites' if args.suite else ''}")
    print(tables.markdown(report) if args.markdown else tables.text(report))
    if args.chart:
        _draw(report, args.chart)
    return 0


def _draw(report: Report, path: Path) -> None:
    from fulmen.bench.chart import save_chart

    save_chart(report, path)
