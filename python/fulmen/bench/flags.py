"""Flags, and types of flags, that several commands have."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

# A parser's or a group's `add_argument`.
Add = Callable[..., object]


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
    """Checked at once, so that a bad path doesn't waste a long run."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text}")
    return path


def add_count(add: Add, flag: str, default: int, about: str) -> None:
    add(flag, type=positive, default=default, metavar="N", help=f"{about} (default: {default})")


def add_device(add: Add) -> None:
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if it can be used")


def add_json(add: Add, about: str = "also save the figures") -> None:
    add("--json", type=output_file, metavar="FILE", help=about)


def add_load_flags(add: Add, usual: dict[str, int], requests: str) -> None:
    """The number of requests, which `requests` describes, and their input and output lengths.

    A flag that is not given stays None, so that the command can tell which ones were.
    """
    abouts = (requests, "tokens in each prompt", "tokens in each completion")
    for (name, value), about in zip(usual.items(), abouts, strict=True):
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=positive, metavar="N", help=f"{about} (default: {value})")


def add_listing(parser: argparse.ArgumentParser, title: str, items: Mapping[str, object]) -> None:
    """Appends a table of names, such as suites, to the end of --help."""
    width = max(map(len, items)) + 2
    lines = [f"  {name:{width}}{about}".rstrip() for name, about in items.items()]
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(filter(None, (parser.epilog, "\n".join([f"{title}:", *lines]))))
