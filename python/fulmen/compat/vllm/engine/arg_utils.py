"""The options of `LLM` as one object, and as a script's own flags."""

import argparse
import dataclasses
from typing import Any

from fulmen.llm import flags
from fulmen.llm.vllm_options import FLAGS

_DEFAULTS = {"model": None} | dict.fromkeys(FLAGS) | {"seed": 0}
_Fields = dataclasses.make_dataclass("_Fields", [(x, Any, usual) for x, usual in _DEFAULTS.items()])


class EngineArgs(_Fields):  # type: ignore[misc, valid-type]
    """A dataclass with a field for each flag. None stands for the engine's default."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        flags.add_flags(parser, "engine", {"model": {"help": "a folder, or a hub name"}} | FLAGS)
        parser.set_defaults(seed=_DEFAULTS["seed"])
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})
