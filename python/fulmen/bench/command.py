"""`fulmen bench`: its flags, and the cases that they select."""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fulmen.bench import runner, tables
from fulmen.bench.attention import suites
from fulmen.bench.attention.shapes import SHAPE_EXAMPLE, VARIANTS, Shape, parse_shape
from fulmen.bench.cases import Case, Catalogue, Method, Sample
from fulmen.bench.decode.suites import DECODE
from fulmen.bench.delta.suites import DELTA
from fulmen.bench.engine import drafts, offline, rl, serve, weights
from fulmen.bench.flags import integers, names, output_file, positive
from fulmen.bench.gemm.suites import GEMM
from fulmen.bench.records import HOST_SUITE, Report
from fulmen.bench.shapes import default_dtype
from fulmen.bench.training import command as training
from fulmen.bench.worker import Worker

CHART_SUFFIXES = (".png", ".svg", ".pdf")

_DEVICE_HELP = "default: the GPU, if it can be used"
_SUITE_HELP = """\
suites:
  grid          bf16, S from 512 to 16k, D of 64, 128 and 256, causal and not,
                and 32:8 heads; the default with a GPU
  off-grid      D of 32, 96 and 192, fp16, and S of 1,000 and 3,333
  random        random lengths, heads, head dims and variants, by --seed
  models        the shapes of real models, from Swin's windows to a decode step
  packed        mixed lengths from 64 to 8k, against Fulmen's own dense speed
  variants      bias, a sparse mask, dropout, fp32, D = 512 and FP8
  variant-cost  a sparse mask, softcap and ALiBi, against Fulmen without them
  host          the host's time for a tiny call, against torch's
  cpu           fp32 on the CPU against torch, both passes; the default without
                a GPU
  all           every suite that the device can run
"""


class UsageError(Exception):
    """The command can't do what its flags ask."""


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")
    attention = commands.add_parser(
        "attention",
        help="time attention beside PyTorch's kernels",
        description="Times attention beside PyTorch's kernels. Lists are separated by commas.",
        epilog=_SUITE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    attention.set_defaults(run=functools.partial(_run, _attention_cases))
    _add_attention_flags(attention)
    _add_benchmark(commands.add_parser("decode", help=DECODE.about), DECODE)
    _add_benchmark(commands.add_parser("delta", help=DELTA.about), DELTA)
    _add_benchmark(commands.add_parser("gemm", help=GEMM.about), GEMM)
    training.add_flags(commands.add_parser("training", help="time masks, experts and a whole step"))
    offline.add_flags(commands.add_parser("engine", help="time the engine on a model or a shape"))
    drafts.add_flags(commands.add_parser("drafts", help="time speculative decoding beside plain"))
    rl.add_flags(commands.add_parser("rl", help="time exact training, and check that it is exact"))
    weights.add_flags(commands.add_parser("weights", help="time a weight update, and sleep"))
    serve.add_flags(commands.add_parser("serve", help="put a running server under load"))
    offline.add_model_flags(commands.add_parser("model", help="write a shape as a folder to serve"))

    report = commands.add_parser("report", help="print or chart a saved run; needs no GPU or torch")
    report.set_defaults(run=_run_report)
    report.add_argument("json", type=Path, help="a file written by --json")
    report.add_argument("--markdown", action="store_true", help="print Markdown tables")
    report.add_argument(
        "--chart", type=_chart_file, metavar="FILE", help="draw a .png, .svg or .pdf"
    )
    known = dict.fromkeys([*suites.SUITES, *DECODE.suites, *DELTA.suites, *GEMM.suites])
    report.add_argument("--suite", type=names(*known), metavar="LIST", help="only these suites")


def _add_benchmark(parser: argparse.ArgumentParser, catalogue: Catalogue[Any]) -> None:
    listed = [f"  {name:13}{suite.about}" for name, suite in catalogue.suites.items()]
    parser.description = "By default every suite for the device. Lists are separated by commas."
    parser.epilog = "\n".join(["suites:", *listed, f"  {'all':13}every suite that can be run"])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(run=functools.partial(_run, functools.partial(_catalogue_cases, catalogue)))
    add = parser.add_argument
    add("--suite", type=names(*catalogue.suites, "all"), metavar="LIST", help="see below")
    add("--shape", action="append", default=[], help=f"like {catalogue.example}; may be repeated")
    add("--device", choices=("cuda", "cpu"), help=_DEVICE_HELP)
    parser.set_defaults(thorough=False)
    _add_common_flags(parser)


def _add_attention_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to run").add_argument
    add("--suite", type=names(*suites.SUITES, "all"), metavar="LIST", help="see below")
    add(
        "--shape",
        action="append",
        default=[],
        help=f"like {SHAPE_EXAMPLE}, perhaps with q=N queries, window=N, or one of "
        f"{', '.join(VARIANTS)}; may be repeated",
    )
    add("--head-dim", type=integers, metavar="LIST", help="only shapes with these head dims")
    add("--length", type=integers, metavar="LIST", help="only shapes with these lengths")
    add("--causal", action=argparse.BooleanOptionalAction, help="only causal shapes, or none")
    add("--backward", action="store_true", help="time the backward pass alone")
    add("--forward", action="store_true", help="time the forward pass; with --backward, both")
    add("--device", choices=("cuda", "cpu"), help=_DEVICE_HELP)

    add = parser.add_argument_group("peers").add_argument
    add(
        "--peers",
        type=names(*suites.PEERS, "none"),
        metavar="LIST",
        help=f"on the GPU: {', '.join(suites.GPU_PEERS)} (by default all four), sdpa (torch's "
        "own choice among its kernels), or none",
    )
    add("--no-deterministic", action="store_true", help="don't time deterministic=True")
    add(
        "--thorough",
        action="store_true",
        help="compile FlexAttention and try cuDNN's layouts on every shape, instead of going by "
        "neighbouring lengths",
    )

    _add_common_flags(parser, rounds=5)


def _add_common_flags(parser: argparse.ArgumentParser, rounds: int = 3) -> None:
    add = parser.add_argument_group("the random suite").add_argument
    add("--seed", type=int, default=0, metavar="N", help="which shapes (default: 0)")
    add("--count", type=positive, default=100, metavar="N", help="how many (default: 100)")

    add = parser.add_argument_group("how long it takes").add_argument
    parser.set_defaults(usual_rounds=rounds)
    add("--rounds", type=positive, metavar="N", help=f"bursts for each (default: {rounds})")
    add(
        "--quick",
        action="store_true",
        help="three bursts of 2 ms; for attention, also one layout for each peer, and neither "
        "deterministic=True nor, unless --peers names it, FlexAttention",
    )
    add("--time-limit", type=positive, metavar="SECONDS", help="for each suite and pass")
    add("--peers-from", type=Path, metavar="FILE", help="take peers' times from this saved run")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=output_file, metavar="FILE", help="save the run, after every shape")
    add(
        "--chart",
        type=_chart_file,
        metavar="FILE",
        help="draw a .png, .svg or .pdf (needs matplotlib)",
    )


def select_cases(args: argparse.Namespace, device: str, threads: int) -> list[Case[Shape]]:
    """The cases that the flags ask for, a suite and a pass at a time."""
    chosen = [backward for backward in (False, True) if (args.forward, args.backward)[backward]]
    usual = [peer for peer in suites.GPU_PEERS if peer != "flex" or not args.quick]
    cases = [
        suites.make_case(
            suite,
            shape,
            backward=backward,
            device=device,
            gpu_peers=[peer for peer in args.peers or usual if peer != "none"],
            deterministic=not args.no_deterministic and not args.quick,
        )
        for suite, shapes in _select_shapes(args, device, threads).items()
        for backward in chosen or ([False, True] if suite == "cpu" else [False])
        for shape in shapes
        if suites.has_pass(shape, backward=backward)
        and (args.head_dim is None or shape.head_dim in args.head_dim)
        and (args.length is None or shape.length in args.length)
        and args.causal in (None, shape.causal)
    ]
    if not cases:
        raise UsageError("no shape matches --head-dim, --length and --causal, and has the pass")
    return cases


def _select_shapes(args: argparse.Namespace, device: str, threads: int) -> dict[str, list[Shape]]:
    runnable = [HOST_SUITE, "cpu"] if device == "cpu" else list(suites.SUITES)
    chosen = args.suite or ([] if args.shape else ["cpu" if device == "cpu" else "grid"])
    if "all" in chosen:
        chosen = runnable
    if stranded := [name for name in chosen if name not in runnable]:
        raise UsageError(f"the {stranded[0]} suite needs a GPU; on the CPU there are host and cpu")
    shapes = {name: suites.shapes_of(name, device, threads, _sample(args)) for name in chosen}
    try:
        given = [parse_shape(text, default_dtype(device)) for text in args.shape]
    except ValueError as error:
        raise UsageError(error) from error
    shapes["custom"] = given
    return shapes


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


def _sample(args: argparse.Namespace) -> Sample:
    return Sample(args.seed, args.count)


def _attention_cases(args: argparse.Namespace, device: str, worker: Worker) -> list[Case[Shape]]:
    return select_cases(args, device, worker.call(runner.torch_threads))


def _catalogue_cases(
    catalogue: Catalogue[Any], args: argparse.Namespace, device: str, _worker: Worker
) -> list[Case[Any]]:
    try:
        return catalogue.select(args.suite, args.shape, device, _sample(args))
    except ValueError as error:
        raise UsageError(error) from error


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
        cases = select(args, choose_device(args.device, worker), worker)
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
