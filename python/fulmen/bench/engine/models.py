"""The model that a benchmark's flags name, which may be a shape; and `fulmen bench model`."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fulmen.bench.engine.model_shapes import (
    DRAFTER_SHAPES,
    MODEL_SHAPES,
    write_config,
    write_tokenizer,
)
from fulmen.bench.flags import add_listing
from fulmen.llm import LLM
from fulmen.llm.command import add_engine_flags, reporting_errors


def is_shape(model: str) -> bool:
    """A folder of that name wins."""
    return model in MODEL_SHAPES and not Path(model).is_dir()


def list_shapes(parser: argparse.ArgumentParser) -> None:
    title = "MODEL may also be one of these shapes, which get random weights"
    add_listing(parser, title, dict.fromkeys(MODEL_SHAPES, ""))


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """MODEL and the engine's flags, for `resolved`."""
    add_engine_flags(parser)
    list_shapes(parser)
    title = 'With a shape, the "model" of --speculative-config may be one of these'
    add_listing(parser, title, dict.fromkeys(DRAFTER_SHAPES, ""))


@contextlib.contextmanager
def resolved(args: argparse.Namespace) -> Iterator[argparse.Namespace]:
    """The same flags, with a folder in place of a shape's name."""
    if not is_shape(args.model):
        yield args
        return
    with tempfile.TemporaryDirectory(prefix=f"{args.model}-") as folder:
        write_config(args.model, Path(folder))
        changes = {"model": folder, "load_format": "dummy", "no_peer": True}
        if (name := str((args.speculative_config or {}).get("model"))) in DRAFTER_SHAPES:
            (drafter := Path(folder, name)).mkdir()
            write_config(name, drafter)
            changes["speculative_config"] = args.speculative_config | {"model": drafter}
        yield argparse.Namespace(**vars(args) | changes)


def transformers_model(args: argparse.Namespace, llm: LLM, *, is_random: bool) -> Any:
    """The engine's model in transformers, with the same settings, dtype and device."""
    import torch
    import transformers

    stored, _ = transformers.PretrainedConfig.get_config_dict(llm.folder)
    settings = stored | (args.hf_overrides or {})
    if "text_config" in stored:
        settings["text_config"] = stored["text_config"] | settings["text_config"]
    config = transformers.AutoConfig.for_model(**settings)
    family: Any = transformers.AutoModelForCausalLM
    dtype = getattr(torch, llm.info.dtype)
    if is_random:
        with torch.device(llm.info.device):
            return family.from_config(config, dtype=dtype)
    return family.from_pretrained(llm.folder, config=config, dtype=dtype).to(llm.info.device)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_write_model))
    parser.description = (
        "Writes a shape's config and a synthetic tokenizer, to serve with --load-format dummy."
    )
    shapes = MODEL_SHAPES | DRAFTER_SHAPES
    parser.add_argument("shape", choices=shapes, metavar="SHAPE", help="one of %(choices)s")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")


def _write_model(args: argparse.Namespace) -> int:
    args.folder.mkdir(parents=True, exist_ok=True)
    if any(args.folder.iterdir()):
        raise ValueError(f"{args.folder} holds files; expected a new or empty folder")
    write_config(args.shape, args.folder)
    if args.shape in MODEL_SHAPES:
        write_tokenizer(args.shape, args.folder)
    return 0
