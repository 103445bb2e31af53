"""Draws docs/charts/engine.png from the table in the Engine section of docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def read_ratios() -> dict[str, dict[str, float]]:
    """Fulmen's speed over vLLM's, by shape and workload."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## Engine\n")[1]
    lines = [line for line in section.split("\n#")[0].splitlines() if line.startswith("| ")]
    (_, *workloads), *rows = (
        [cell.strip(" `‡") for cell in line.split("|")[1:-1]] for line in lines
    )
    ratios: dict[str, dict[str, float]] = {}
    for shape, *cells in rows:
        for workload, cell in zip(workloads, cells, strict=True):
            if cell:
                ours, theirs = map(float, cell.replace(",", "").split("/"))
                ratios.setdefault(shape, {})[workload] = ours / theirs
    return ratios


def main() -> None:
    ratios = read_ratios()
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharey=True, width_ratios=[*map(len, ratios.values())])
    for axes, (shape, own) in zip(panels, ratios.items(), strict=True):
        axes.bar_label(axes.bar(list(own), list(own.values()), color="#d55e00"), fmt="%.2fx")
        axes.axhline(1, color="#0072b2")
        axes.set_title(shape, size=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tokens/s, over vLLM's")
    figure.supxlabel(
        "H100, random weights. vLLM 0.26.0 is from a separate run.", size=8, color="gray"
    )
    figure.savefig(DOCS / "charts" / "engine.png", dpi=120)


if __name__ == "__main__":
    main()
