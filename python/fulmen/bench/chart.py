"""A report as panels of bars, with Fulmen's ratio to the best peer above each shape."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fulmen.bench import tables
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.records import (
    DEFAULT,
    DENSE,
    DETERMINISTIC,
    FULMEN,
    MIXED_SUITES,
    PLAIN,
    READ,
    AnyShape,
    Report,
    Row,
)

SHAPES_PER_PANEL = 6
COLOURS = {
    FULMEN: "#d55e00",
    DETERMINISTIC: "#f2b880",
    DENSE: "#8c510a",
    "cudnn": "#0072b2",
    "flash": "#56b4e9",
    "efficient": "#b0b0b0",
    "flex": "#009e73",
    "fla": "#009e73",
    "sdpa": "#4d4d4d",
    DEFAULT: "#bf812d",
    PLAIN: "#dfc27d",
    READ: "#cc79a7",
    "cublas": "#0072b2",
    "fast-accum": "#56b4e9",
    "torch": "#4d4d4d",
}
_LEGEND = {
    **tables.LABELS,
    DETERMINISTIC: "Fulmen, deterministic",
    DENSE: "Fulmen, dense",
    "flash": "FlashAttention-2",
    "efficient": "memory-efficient SDPA",
    "flex": "FlexAttention",
    "fla": "flash-linear-attention",
    "sdpa": "torch SDPA",
    DEFAULT: "Fulmen, not batch-invariant",
    READ: "read-only kernel",
    "fast-accum": "cuBLAS, fast accumulation",
}


class _Panel(NamedTuple):
    title: str
    rows: Sequence[Row]
    labels: Sequence[str]


def _kind(shape: Shape) -> str:
    heads = f" {shape.heads_label} heads" if shape.grouped else ""
    return f"D={shape.head_dim}{heads} {shape.dtype}{' causal' if shape.causal else ''}"


def _panels(section: str, rows: Sequence[Row]) -> list[_Panel]:
    """A panel for each kind of shape if each has a run of lengths; else rows as they come."""
    kinds: dict[str, list[tuple[Row, str]]] = {}
    for row in rows:
        if isinstance(row.shape, Shape):
            kinds.setdefault(_kind(row.shape), []).append((row, f"S={row.shape.length_label}"))
    if (
        kinds
        and rows[0].suite not in MIXED_SUITES
        and all(len(group) >= 3 for group in kinds.values())
    ):
        return [
            _Panel(f"{section}: {kind}", [row for row, _ in group], [label for _, label in group])
            for kind, group in kinds.items()
        ]
    chunks = [rows[i : i + SHAPES_PER_PANEL] for i in range(0, len(rows), SHAPES_PER_PANEL)]
    return [_Panel(section, chunk, [_full_label(row.shape) for row in chunk]) for chunk in chunks]


def _full_label(shape: AnyShape) -> str:
    if shape.model or not isinstance(shape, Shape) or shape.queries or shape.window:
        return textwrap.fill(shape.model or str(shape), 12)
    return f"S={shape.length_label}\n{textwrap.fill(_kind(shape), 11)}"


def _draw_panel(axes: Axes, panel: _Panel, top: float) -> None:
    for position, row in enumerate(panel.rows):
        names = [name for name in COLOURS if name in row.results]
        heights = {name: tables.value(row, result) for name, result in row.timed().items()}
        width = 0.8 / len(names)
        for slot, name in enumerate(names):
            x = position - 0.4 + (slot + 0.5) * width
            if name in heights:
                axes.bar(x, heights[name], width, color=COLOURS[name])
            else:
                status = row.results[name].status
                axes.text(x, 0.02 * top, status, rotation=90, ha="center", size=6, color="gray")
        if (ratio := row.ratio()) is not None:
            above = max(heights.values()) + 0.02 * top
            axes.text(position, above, f"{ratio:.2f}x", ha="center", size=9, color=COLOURS[FULMEN])
    axes.set_title(panel.title, size=10, loc="left")
    axes.set_xticks(range(len(panel.rows)), panel.labels, size=8)
    axes.set_xlim(-0.6, len(panel.rows) - 0.4)
    axes.set_ylim(0, top)
    axes.set_ylabel(tables.unit(panel.rows[0]), size=9)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def save_chart(report: Report, path: Path) -> None:
    """Writes the chart in the format that the path's suffix names."""
    panels: list[tuple[_Panel, float]] = []
    for section, rows in report.sections().items():
        heights = [tables.value(row, result) for row in rows for result in row.timed().values()]
        # A section's panels share a scale.
        panels += [(panel, 1.12 * max(heights, default=1.0)) for panel in _panels(section, rows)]
    columns = min(2, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 2.6 * lines + 1.2), layout="constrained")
    for index, (panel, top) in enumerate(panels):
        _draw_panel(figure.add_subplot(lines, columns, index + 1), panel, top)

    shown = [name for name in COLOURS if any(name in row.results for row in report.rows)]
    figure.legend(
        handles=[Patch(color=COLOURS[name], label=_LEGEND[name]) for name in shown],
        title="Above each shape: Fulmen's speed over the best peer's",
        loc="outside upper center",
        ncols=min(len(shown), 3 * columns),
        frameon=False,
    )
    footer = textwrap.fill(tables.environment_line(report), 100 * columns)
    figure.supxlabel(footer, size=7, color="gray")
    figure.savefig(path, dpi=120)
