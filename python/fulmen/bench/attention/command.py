"""The flags of `fulmen bench attention`, and the cases that they select."""

import argparse

from fulmen.bench.attention import suites
from fulmen.bench.attention.shapes import SHAPE_EXAMPLE, VARIANTS, Shape, parse_shape
from fulmen.bench.cases import Case, Sample
from fulmen.bench.flags import add_device, add_listing, integers, names
from fulmen.bench.records import HOST_SUITE
from fulmen.bench.shapes import default_dtype

_SUITES = {
    "grid": "bf16, S from 512 to 16k, D of 64, 128 and 256; the default with a GPU",
    "off-grid": "D of 32, 96 and 192, fp16, and S of 1,000 and 3,333",
    "random": "random lengths, heads, head dims and variants, chosen by --seed",
    "models": "the shapes of real models, from Swin's windows to a decode step",
    "packed": "mixed lengths from 64 to 8k, against Fulmen's own dense speed",
    "variants": "bias, a sparse mask, dropout, fp32, D = 512 and FP8",
    "variant-cost": "a sparse mask, softcap and ALiBi, against Fulmen without them",
    HOST_SUITE: "the host's time for a tiny call, against torch's",
    "cpu": "fp32 on the CPU against torch, both passes; the default without a GPU",
    "all": "every suite that the device can run",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = "Times attention beside PyTorch's kernels. Lists are separated by commas."
    add_listing(parser, "suites", _SUITES)
    add = parser.add_argument_group("what to run").add_argument
    add("--suite", type=names(*suites.SUITES, "all"), metavar="LIST", help="see below")
    add(
        "--shape",
        action="append",
        default=[],
        help=f"like {SHAPE_EXAMPLE}, optionally with q=N queries, window=N, or one of "
        f"{', '.join(VARIANTS)}; may be repeated",
    )
    add("--head-dim", type=integers, metavar="LIST", help="only shapes with these head dims")
    add("--length", type=integers, metavar="LIST", help="only shapes with these lengths")
    add(
        "--causal",
        action=argparse.BooleanOptionalAction,
        help="only causal, or only non-causal, shapes",
    )
    add("--backward", action="store_true", help="time the backward pass alone")
    add("--forward", action="store_true", help="time the forward pass; with --backward, both")
    add_device(add)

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
        help="compile FlexAttention and try cuDNN's layouts on every shape, instead of reusing "
        "the findings from similar shapes",
    )


def select_cases(args: argparse.Namespace, device: str, threads: int) -> list[Case[Shape]]:
    """The cases that the flags ask for, a suite and a pass at a time. Raises ValueError."""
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
        raise ValueError("no shape matches --head-dim, --length and --causal in the chosen pass")
    return cases


def _select_shapes(args: argparse.Namespace, device: str, threads: int) -> dict[str, list[Shape]]:
    runnable = [HOST_SUITE, "cpu"] if device == "cpu" else list(suites.SUITES)
    chosen = args.suite or ([] if args.shape else ["cpu" if device == "cpu" else "grid"])
    if "all" in chosen:
        chosen = runnable
    if stranded := [name for name in chosen if name not in runnable]:
        raise ValueError(f"the {stranded[0]} suite needs a GPU; on the CPU there are host and cpu")
    sample = Sample(args.seed, args.count)
    shapes = {name: suites.shapes_of(name, device, threads, sample) for name in chosen}
    shapes["custom"] = [parse_shape(text, default_dtype(device)) for text in args.shape]
    return shapes
