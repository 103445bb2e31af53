"""Prints and saves the results of the benchmarks that time whole models and layers.

The kernels' benchmarks have records.py and tables.py instead.
"""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import fulmen


def print_table(unit: str, rows: Mapping[str, Mapping[str, float]], decimals: int) -> None:
    """Each row maps the same headings to its figures."""
    headings = next(iter(rows.values()), {})
    print(f"{unit:16}" + "".join(f"{heading:>10}" for heading in headings))
    for name, row in rows.items():
        print(f"{name:16}" + "".join(f"{x:10.{decimals}f}" for x in row.values()), flush=True)


def print_medians(unit: str, samples: Mapping[str, Sequence[float]], decimals: int) -> None:
    rows = {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in samples.items()
    }
    print_table(unit, rows, decimals)


def save(path: Path | None, figures: Mapping[str, object]) -> None:
    """Writes them with Fulmen's version, if --json gave a path."""
    if path:
        path.write_text(json.dumps({"Fulmen": fulmen.__version__, **figures}, indent=2) + "\n")
