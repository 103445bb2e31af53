"""Rows as text: fixed-width for a terminal, where they appear one by one, or Markdown."""

from collections import Counter
from collections.abc import Sequence

from fulmen.bench.attention.shapes import Shape
from fulmen.bench.gemm.shapes import GemmShape
from fulmen.bench.records import (
    DEFAULT,
    DENSE,
    DETERMINISTIC,
    FULMEN,
    HOST_SUITE,
    MIXED_SUITES,
    PLAIN,
    READ,
    VARIANT_SUITES,
    Report,
    Result,
    Row,
    is_peer,
    summarize,
)

LABELS = {
    FULMEN: "Fulmen",
    DETERMINISTIC: "determ.",
    DENSE: "dense",
    "cudnn": "cuDNN",
    "flash": "FA2",
    "efficient": "mem-eff",
    "flex": "Flex",
    "fla": "FLA",
    "sdpa": "SDPA",
    DEFAULT: "default",
    PLAIN: "plain",
    READ: "read",
    "cublas": "cuBLAS",
    "fast-accum": "fast acc",
    "torch": "torch",
}
_WIDTHS = {"D": 3, "B": 5, "causal": 6, "ratio": 6, "S": 9, "variant": 12, "model": 20}
_WIDTHS |= dict.fromkeys(("H", "Sq", "M", "N", "K", "dtype", "cache"), 5)
# A section of this many shapes gets a fifth percentile, and a list of the worst.
MANY_SHAPES = 20
WORST_LISTED = 5


def unit(row: Row) -> str:
    if row.suite == HOST_SUITE:
        return "µs a call"
    if not isinstance(row.shape, Shape) and row.shape.memory_bound:
        return "GB/s" if row.device == "cpu" else "TB/s"
    return "GFLOP/s" if row.device == "cpu" else "TFLOP/s"


def value(row: Row, result: Result) -> float:
    """A timed result in its row's unit."""
    figures = {
        "µs a call": result.seconds * 1e6,
        "GFLOP/s": result.tflops * 1e3,
        "TFLOP/s": result.tflops,
        "GB/s": result.bytes_read / result.seconds / 1e9,
        "TB/s": result.bytes_read / result.seconds / 1e12,
    }
    return figures[unit(row)]


def _figure(row: Row, result: Result) -> str:
    if result.status != "ok":
        return result.status
    number = value(row, result)
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _mebibytes(result: Result | None) -> str:
    return (
        "-" if result is None or result.peak_bytes is None else f"{result.peak_bytes / 2**20:.0f}"
    )


def cells(row: Row, *, memory: bool) -> dict[str, str]:
    """The row's text under each column's heading."""
    text, ratio = row.shape.columns(), row.ratio()
    if row.shape.model:
        text = {"model": row.shape.model, **text}
    if isinstance(row.shape, Shape) and row.suite in (*MIXED_SUITES, "custom"):
        text["Sq"] = str(row.shape.query_length)
    if isinstance(row.shape, Shape) and row.suite in (*VARIANT_SUITES, *MIXED_SUITES, "custom"):
        text["variant"] = row.shape.option or "-"
    for name, result in row.results.items():
        if name != DETERMINISTIC:
            text[LABELS[name]] = _figure(row, result)
    text["ratio"] = "-" if ratio is None else f"{ratio:.2f}"
    if DETERMINISTIC in row.results:
        share, status = row.deterministic_share(), row.results[DETERMINISTIC].status
        absent = "-" if status == "ok" else status
        text[LABELS[DETERMINISTIC]] = absent if share is None else f"{share:.0%}"
    if _shows_time(row):
        ours = row.timed().get(FULMEN)
        text["µs"] = f"{ours.seconds * 1e6:.1f}" if ours else "-"
    if memory:
        text["MiB"] = _mebibytes(row.results[FULMEN])
        text["peer MiB"] = _mebibytes(row.results.get(row.best_peer() or ""))
    return text


def _shows_time(first: Row) -> bool:
    return not isinstance(first.shape, Shape) or first.suite in MIXED_SUITES


def _shows_memory(first: Row) -> bool:
    return not _shows_time(first) and first.device != "cpu" and first.suite != HOST_SUITE


def _yardstick(first: Row) -> str:
    """Whose speed a section's ratios are taken over."""
    shape = first.shape
    if DENSE in first.results and isinstance(shape, Shape):
        return f"its own dense speed at S={shape.dense_equivalent().length}"
    if isinstance(shape, GemmShape) and shape.weights:
        return f"the best peer's with {shape.dtype} weights"
    phrases = {
        DENSE: "its own on an unpaged cache",
        DEFAULT: "its own without batch_invariant",
        PLAIN: "its own with no variant",
        READ: "that of a kernel that only reads",
    }
    others = "the best peer's" + (" on an unpaged cache" if first.benchmark == "decode" else "")
    return next((phrases[name] for name in first.results if name in phrases), others)


def caption(first: Row) -> str:
    """What the columns of a section mean."""
    figures = unit(first)
    if figures.endswith("B/s"):
        moved = {"gemm": "weights", "delta": "states, read and written"}
        figures += f" of {moved.get(first.benchmark, 'keys and values')}"
    text = f"Figures are {figures}; ratio is Fulmen's speed over {_yardstick(first)}."
    if _shows_time(first):
        text += " µs is Fulmen's time."
    if DETERMINISTIC in first.results:
        text += " determ. is deterministic=True as a share of the default's speed."
    if _shows_memory(first):
        text += " MiB is one call's peak memory."
    return text


def _aligned(headings: Sequence[str], texts: Sequence[str]) -> str:
    pairs = zip(headings, texts, strict=True)
    return " ".join(text.rjust(_WIDTHS.get(heading, 8)) for heading, text in pairs)


def text_heading(first: Row) -> str:
    headings = list(cells(first, memory=_shows_memory(first)))
    return f"\n{first.section}\n{caption(first)}\n{_aligned(headings, headings)}"


def text_row(row: Row) -> str:
    """One line, and one more for each contender that failed, was wrong or gave a warning."""
    text = cells(row, memory=_shows_memory(row))
    faults = (f"      {fault}" for fault in _faults(row))
    return "\n".join([_aligned(list(text), list(text.values())), *faults])


def _faults(row: Row) -> list[str]:
    return [
        f"{name} {result.status}: {result.note}"
        for name, result in row.results.items()
        if result.note and result.status not in ("refused", "skipped")
    ]


def _means_by_facet(rows: Sequence[Row]) -> list[str]:
    """A line for each way in which the shapes differ, with a mean for each kind."""
    facets: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        for facet, kind in row.shape.facets().items():
            facets.setdefault(facet, {}).setdefault(kind, []).append(row)
    lines = []
    for facet, kinds in facets.items():
        means = [
            f"{kind} {part.mean:.2f}x"
            for kind in sorted(kinds, key=lambda name: (name.startswith("over"), len(name), name))
            if (part := summarize((row.shape, row.ratio()) for row in kinds[kind]))
        ]
        if len(means) > 1:
            lines.append(f"By {facet}: {', '.join(means)}")
    return lines


def summary(rows: Sequence[Row]) -> list[str]:
    """A section's geometric means and worst shapes, and who is missing from it and why."""
    lines = []
    if overall := summarize((row.shape, row.ratio()) for row in rows):
        mean = f"Geometric mean {overall.mean:.2f}x over {overall.count} of {len(rows)} shapes"
        if overall.count < MANY_SHAPES:
            lines.append(f"{mean}; worst {overall.worst:.2f}x at {overall.worst_shape}")
        else:
            fifth = f"fifth percentile {overall.fifth_percentile:.2f}x"
            lines.append(f"{mean}; {fifth}; worst {overall.worst:.2f}x")
            lines += [f"{r:.2f}x at {shape}" for shape, r in overall.ranked[:WORST_LISTED]]
    if lost := [row.shape for row in rows if not row.fulmen_ran()]:
        lines.append(
            f"Fulmen has no time for {len(lost)} of {len(rows)}, the first being {lost[0]}"
        )
    lines += _means_by_facet(rows)
    if shares := summarize((row.shape, row.deterministic_share()) for row in rows):
        lines.append(
            f"Deterministic: mean {shares.mean:.0%} of the default's speed; "
            f"worst {shares.worst:.0%} at {shares.worst_shape}"
        )
    absences = Counter(
        (name, result.status, result.note if result.status == "refused" else "")
        for row in rows
        for name, result in row.results.items()
        if is_peer(name) and result.status in ("refused", "skipped")
    )
    for (name, status, note), count in absences.items():
        reason = note or "it failed or was far behind at a neighbouring length"
        lines.append(f"{LABELS[name]} {status} on {count} of {len(rows)}: {reason}")
    return lines


def setup_times(rows: Sequence[Row]) -> str:
    """The time spent compiling, planning and checking before anything was timed."""
    seconds: dict[str, float] = {}
    for row in rows:
        for name, result in row.results.items():
            seconds[name] = seconds.get(name, 0.0) + result.setup_seconds
    return "Set-up: " + ", ".join(f"{name} {total:.1f} s" for name, total in seconds.items())


def environment_line(report: Report) -> str:
    return "; ".join(f"{key}: {fact}" for key, fact in report.environment.items())


def text(report: Report) -> str:
    lines = [environment_line(report)]
    for rows in report.sections().values():
        lines += [text_heading(rows[0]), *map(text_row, rows), *summary(rows)]
    return "\n".join(lines)


def markdown(report: Report) -> str:
    lines = [environment_line(report)]
    for section, rows in report.sections().items():
        table = [cells(row, memory=_shows_memory(row)) for row in rows]
        headings = list(table[0])
        body = [headings, ["--:"] * len(headings), *(list(row.values()) for row in table)]
        lines += ["", f"### {section}", "", caption(rows[0]), ""]
        lines += [f"| {' | '.join(row)} |" for row in body]
        lines += ["", *(f"- {line}" for line in summary(rows))]
        lines += [f"- At {row.shape}, {fault}" for row in rows for fault in _faults(row)]
    return "\n".join(lines)
