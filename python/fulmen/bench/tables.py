"""Rows as text: fixed-width for a terminal, where they appear one by one, or Markdown."""

from collections import Counter
from collections.abc import Sequence

from fulmen.bench.records import (
    DENSE,
    DETERMINISTIC,
    FULMEN,
    HOST_SUITE,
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
    "sdpa": "SDPA",
}
_NARROW = {"D": 3, "causal": 6, "B": 3, "H": 5, "dtype": 5, "ratio": 6}


def unit(row: Row) -> str:
    if row.suite == HOST_SUITE:
        return "µs a call"
    return "GFLOP/s" if row.device == "cpu" else "TFLOP/s"


def value(row: Row, result: Result) -> float:
    """A timed result in its row's unit."""
    figures = {
        "µs a call": result.seconds * 1e6,
        "GFLOP/s": result.tflops * 1e3,
        "TFLOP/s": result.tflops,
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
    shape, ratio = row.shape, row.ratio()
    text = {
        "D": str(shape.head_dim),
        "causal": "yes" if shape.causal else "no",
        "S": shape.length_label,
        "B": str(shape.batch),
        "H": shape.heads_label,
        "dtype": shape.dtype,
    }
    for name, result in row.results.items():
        if name != DETERMINISTIC:
            text[LABELS[name]] = _figure(row, result)
    text["ratio"] = "-" if ratio is None else f"{ratio:.2f}"
    if DETERMINISTIC in row.results:
        share, status = row.deterministic_share(), row.results[DETERMINISTIC].status
        absent = "-" if status == "ok" else status
        text[LABELS[DETERMINISTIC]] = absent if share is None else f"{share:.0%}"
    if memory:
        text["MiB"] = _mebibytes(row.results[FULMEN])
        text["peer MiB"] = _mebibytes(row.results.get(row.best_peer() or ""))
    return text


def _shows_memory(first: Row) -> bool:
    return first.device != "cpu" and first.suite != HOST_SUITE


def caption(first: Row) -> str:
    """What the columns of a section mean."""
    if DENSE in first.results:
        peer = f"its own dense speed at S={first.shape.dense_equivalent().length}"
    else:
        peer = "the best peer's"
    text = f"Figures are {unit(first)}; ratio is Fulmen's speed over {peer}."
    if DETERMINISTIC in first.results:
        text += " determ. is deterministic=True as a share of the default's speed."
    if _shows_memory(first):
        text += " MiB is one call's peak memory."
    return text


def _aligned(headings: Sequence[str], texts: Sequence[str]) -> str:
    pairs = zip(headings, texts, strict=True)
    return " ".join(text.rjust(_NARROW.get(heading, 8)) for heading, text in pairs)


def text_heading(first: Row) -> str:
    headings = list(cells(first, memory=_shows_memory(first)))
    return f"\n{first.section}\n{caption(first)}\n{_aligned(headings, headings)}"


def text_row(row: Row) -> str:
    """One line, and one more for each contender that failed, was wrong or gave a warning."""
    text = cells(row, memory=_shows_memory(row))
    faults = (
        f"      {name} {result.status}: {result.note}"
        for name, result in row.results.items()
        if result.note and result.status not in ("refused", "skipped")
    )
    return "\n".join([_aligned(list(text), list(text.values())), *faults])


def summary(rows: Sequence[Row]) -> list[str]:
    """A section's geometric means and worst shapes, and why peers are missing from it."""
    lines = []
    if overall := summarize((row.shape, row.ratio()) for row in rows):
        lines.append(
            f"Geometric mean {overall.mean:.2f}x over {overall.count} of {len(rows)} shapes; "
            f"worst {overall.worst:.2f}x at {overall.worst_shape}"
        )
    means = [
        f"D={head_dim} {part.mean:.2f}x"
        for head_dim in sorted({row.shape.head_dim for row in rows})
        if (part := summarize((r.shape, r.ratio()) for r in rows if r.shape.head_dim == head_dim))
    ]
    if len(means) > 1:
        lines.append(f"By head dim: {', '.join(means)}")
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
    return "\n".join(lines)
