"""Flags, and types of flags, that several commands have."""

import argparse
from collections.abc import Callable
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def integers(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def names(*allowed: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        given = list(dict.fromkeys(text.split(",")))
        for name in given:
            if name not in allowed:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(allowed)}")
        return given

    return parse


def output_file(text: str) -> Path:
    """Finds before a long run what would otherwise go wrong after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text}")
    return path


def add_load_flags(add: Callable[..., object], usual: dict[str, int], requests: str) -> None:
    """The number of requests, which `requests` describes, and their lengths in and out. A flag that
    is not given stays None, so that it can be told from one given its usual value."""
    abouts = (requests, "tokens in each prompt", "tokens in each completion")
    for (name, value), about in zip(usual.items(), abouts, strict=True):
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=positive, metavar="N", help=f"{about} (default: {value})")
