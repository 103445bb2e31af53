"""`fulmen profile`: its flags. Under Nsight Compute, the same command runs again with --inside."""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fulmen.bench.attention import shapes
from fulmen.bench.cases import Case
from fulmen.bench.command import UsageError, choose_device, require
from fulmen.bench.decode import shapes as decode_shapes
from fulmen.bench.flags import add_count, add_device
from fulmen.bench.gemm import shapes as gemm_shapes
from fulmen.bench.records import FULMEN
from fulmen.bench.shapes import default_dtype
from fulmen.bench.worker import Worker
from fulmen.llm import SamplingParams
from fulmen.llm.command import add_engine_flags, open_llm, reporting_errors
from fulmen.profile import ncu, summary

CALL_RANGE = "fulmen call"
# The engine's name for launching a step in which every sequence gains one token.
DECODE_RANGE = "fulmen decode"

_SHAPES = {"attention": shapes, "decode": decode_shapes, "gemm": gemm_shapes}
_USUAL_SHAPES = {
    "attention": "b=4,s=4096,h=16,d=128,causal",
    "decode": "b=16,s=4096,h=32,hk=8,d=128",
    "gemm": "m=4096,n=4096,k=4096",
}
_PASSED = "Arguments after -- go to Nsight Compute (ncu)."


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="WHAT")
    for name, shape in _USUAL_SHAPES.items():
        command = commands.add_parser(name, help=f"one call, as `bench {name}` makes it")
        _add_common_flags(command, name)
        command.set_defaults(run=reporting_errors(_profile_call), backward=False)
        add = command.add_argument
        add("--shape", default=shape, help="default: %(default)s")
        add_device(add)
        add("--no-ncu", action="store_true", help="only the time and the roofline")
        if name == "attention":
            add("--backward", action="store_true", help="the backward pass")

    engine = commands.add_parser("engine", help="one decode step of a model, by kernel")
    _add_common_flags(engine, "engine")
    engine.set_defaults(run=reporting_errors(_profile_step))
    add_engine_flags(engine)
    add_count(engine.add_argument, "--batch", 1, "requests at once")
    add_count(engine.add_argument, "--input-len", 128, "tokens in each prompt")


def _add_common_flags(parser: argparse.ArgumentParser, name: str) -> None:
    parser.epilog = _PASSED
    parser.set_defaults(what=name)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(f"{name}.ncu-rep"),
        metavar="FILE",
        help="Nsight Compute's report (default: %(default)s)",
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)


def _under_ncu(
    program: str, args: argparse.Namespace, nvtx_range: str, options: Sequence[str]
) -> list[ncu.Kernel]:
    report = args.output
    if report.suffix != ".ncu-rep" or report.is_dir() or not report.parent.is_dir():
        raise UsageError(f"--output must name a .ncu-rep in a folder that exists, got {report}")
    again = [sys.executable, "-m", "fulmen", *args.own_arguments, "--inside"]
    kernels = ncu.profile(program, again, nvtx_range, [*options, *args.passed_on], report)
    print(f"Nsight Compute's report is {report}.")
    return kernels


def _profile_call(args: argparse.Namespace) -> int:
    require("torch", "`fulmen profile`")
    from fulmen.profile import measure

    device = choose_device(args.device, Worker(isolated=False))
    shape = _SHAPES[args.what].parse_shape(args.shape, default_dtype(device))
    case: Case[Any] = Case("profile", shape, args.backward, device, (FULMEN,))
    if args.inside:
        measure.launch_in_range(case, CALL_RANGE)
        return 0

    program = None if args.no_ncu or device == "cpu" else ncu.find()
    if program is None and args.passed_on:
        raise UsageError("the arguments after -- need a GPU and Nsight Compute (ncu)")
    roofline = measure.roofline(case)
    print(f"{args.what}{' backward' if args.backward else ''}, {shape}")
    print(roofline.verdict(), roofline.chart(), sep="\n\n", end="\n\n", flush=True)
    if program is not None:
        for kernel in _under_ncu(program, args, CALL_RANGE, ["--set", "full"]):
            print(f"\n{summary.counters(kernel)}")
    elif device != "cpu" and not args.no_ncu:
        print("No counters: Nsight Compute (ncu) is neither on the PATH nor in CUDA_HOME.")
    return 0


def _profile_step(args: argparse.Namespace) -> int:
    if args.inside:
        _decode_once(args)
        return 0
    program = ncu.find()
    if program is None:
        raise UsageError("`fulmen profile engine` needs Nsight Compute (ncu) on the PATH")
    # In a step, each kernel finds in the cache what the one before it left.
    options = ["--metrics", ncu.DURATION, "--cache-control", "none"]
    print(summary.breakdown(_under_ncu(program, args, DECODE_RANGE, options)))
    return 0


def _decode_once(args: argparse.Namespace) -> None:
    """One step reads every prompt, and the next decodes."""
    sizes = {"max_num_seqs": args.batch, "max_num_batched_tokens": args.batch * args.input_len}
    with open_llm(args, enforce_eager=True, **sizes) as llm:
        if llm.info.device == "cpu":
            raise ValueError("`fulmen profile engine` needs a GPU")
        tokens = range(llm.info.vocab_size)
        prompts = [random.choices(tokens, k=args.input_len) for _ in range(args.batch)]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
