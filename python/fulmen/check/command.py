"""`fulmen check`: its flags, and the report. Kernels run in a worker, which a fault may ruin."""

import argparse
import functools
from typing import Any

from fulmen.bench import runner
from fulmen.bench.attention import shapes as attention
from fulmen.bench.cases import Case, Method
from fulmen.bench.command import choose_device, require
from fulmen.bench.decode import shapes as decode
from fulmen.bench.gemm import shapes as gemm
from fulmen.bench.records import FULMEN, Row
from fulmen.bench.tables import LABELS
from fulmen.bench.worker import Worker, WorkerLostError
from fulmen.check.verdict import Verdict

# The driver may first have to compile a family's PTX.
DEADLINE_SECONDS = 300
METHOD = Method(quick=True)
# Each fits in a GiB.
_ATTENTION = (
    "b=2,s=4096,h=16:4,d=128,causal",
    "b=64,s=197,h=12,d=64",
    "b=1,s=16384,q=1,h=32:8,d=128",
)
_DECODE = ("b=8,s=4096,h=32:8,d=128",)
_GEMM = tuple(f"m={rows},n=4096,k=4096,nt" for rows in (1, 32, 320, 4096))
_SDPA_KERNELS = ("cudnn", "flash", "efficient")


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.description = (
        "Holds every family of kernels to the accuracy rule, times some beside torch's on a GPU, "
        "and prints a report to attach to a bug. The status is 1 if a result is wrong."
    )
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), help="default: the GPU, if it can be used"
    )


def _listed() -> list[tuple[str, str]]:
    from fulmen.check import trials

    return trials.listed()


def _judge(name: str, dtype: str, device: str) -> Verdict:
    from fulmen.check import trials

    return trials.judge(name, dtype, device)


def _verdicts(worker: Worker, device: str) -> dict[tuple[str, str], Verdict]:
    print("\nAccuracy: the worst error against float64, as a share of what the rule allows")
    verdicts = {}
    for name, dtype in worker.call(_listed):
        try:
            verdict = worker.call(functools.partial(_judge, name, dtype, device), DEADLINE_SECONDS)
        except WorkerLostError as error:
            verdict = Verdict(failure=str(error))
        if not verdict.sound:
            worker.stop()
        print(f"  {name:32}{dtype:6}{verdict}", flush=True)
        verdicts[name, dtype] = verdict
    return verdicts


def speed_cases(dtype: str, *, backward: bool) -> list[Case[Any]]:
    benchmarks: list[tuple[str, Any, tuple[str, ...], tuple[str, ...]]] = [
        ("forward", attention, _ATTENTION, _SDPA_KERNELS),
        ("backward", attention, _ATTENTION[:2] if backward else (), _SDPA_KERNELS),
        ("paged", decode, _DECODE, _SDPA_KERNELS),
        ("GEMM", gemm, _GEMM, ("cublas",)),
    ]
    return [
        Case(name, shapes.parse_shape(text, dtype), name == "backward", "cuda", (FULMEN, *peers))
        for name, shapes, texts, peers in benchmarks
        for text in texts
    ]


def speed_line(row: Row) -> str:
    ours, peer = row.results[FULMEN], row.best_peer()
    outcome = f"{ours.status.upper()}: {ours.note}"
    if ours.status == "ok":
        against = f"{row.ratio():.2f}x {LABELS[peer]}" if peer else "no peer"
        outcome = f"{ours.seconds * 1e6:9.1f} µs  {against}"
    return f"  {row.suite:9}{row.shape!s:46}{outcome}"


def _run(args: argparse.Namespace) -> int:
    require("torch", "`fulmen check`")
    with Worker(isolated=args.device != "cpu") as worker:
        device = choose_device(args.device, worker)
        runner.begin_report({device}, {}, worker)
        verdicts = _verdicts(worker, device)
        faults = sum(not verdict.passed for verdict in verdicts.values())
        if device == "cuda":
            print("\nSpeed: Fulmen's time, and its speed over the fastest of torch's kernels")
            # The same GPUs lack bf16 and the backward pass.
            ampere = not verdicts["GEMM", "bf16"].refusal
            supervisor = runner.Supervisor(worker, METHOD)
            for case in speed_cases("bf16" if ampere else "fp16", backward=ampere):
                row = supervisor.measure(case)
                faults += not row.fulmen_ran()
                print(speed_line(row), flush=True)
    print(f"\n{faults} of these failed." if faults else "\nEverything passed.")
    return 1 if faults else 0
