"""The flags of `fulmen bench training`. Only running it imports torch."""

import argparse

from fulmen.bench import figures
from fulmen.bench.flags import add_count, add_json, add_listing, names, positive
from fulmen.llm.command import reporting_errors

ROWS = {
    "documents": "attention over packed causal documents, against compiled FlexAttention",
    "prefix-lm": "the same with a quarter of the keys seen by all, and the rest causal",
    "qwen3-experts": "a layer of Qwen3-30B-A3B's experts, against one on torch._grouped_mm",
    "mixtral-experts": "the same for Mixtral 8x7B",
    "compiled-step": "Llama-3.2 1B on a padded batch, compiled layer by layer, against sdpa",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = "Times a forward and a backward pass in bf16 on a GPU, beside PyTorch's."
    add_listing(parser, "rows", ROWS)
    add = parser.add_argument
    add("--rows", type=names(*ROWS), default=[*ROWS], metavar="LIST", help="default: all")
    add(
        "--tokens",
        type=positive,
        metavar="N",
        help="default: 32k for masks, 16k for experts, 8k for the step",
    )
    add_count(add, "--rounds", 5, "timed bursts for each contender")
    add_json(add)


def _run(args: argparse.Namespace) -> int:
    import torch

    from fulmen.bench.training import measure, rows

    if not torch.cuda.is_available():
        raise RuntimeError("`fulmen bench training` needs a GPU, and torch finds none")
    print(measure.HEADING)
    results = {}
    for name in args.rows:
        results[name] = measure.compare(rows.MAKERS[name]("cuda", args.tokens), args.rounds)
        print(measure.line(name, results[name]), flush=True)
    figures.save(args.json, {"tokens": args.tokens, "rows": results})
    return 0
