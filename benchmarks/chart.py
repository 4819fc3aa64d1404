"""Draws docs/models.png from the table of models in docs/benchmarks.md: python -m benchmarks.chart"""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
WAYS = ("accel", "#1a73e8", 2), ("checkpointing", "#9aa0a6", 5)  # with the column of the first of three figures
PANELS = "held after forward", "peak of the step", "time of the step"


def table() -> list[list[str]]:
    text = (DOCS / "benchmarks.md").read_text()
    lines = text[text.index("| model") :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def main() -> None:
    rows = table()
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 3.8), sharey=True, layout="constrained")
    for offset, (axes, title) in enumerate(zip(panels, PANELS, strict=True)):
        for side, (way, colour, column) in enumerate(WAYS):
            places = [index + 0.4 * side - 0.2 for index in range(len(rows))]
            bars = axes.barh(places, [float(row[column + offset]) for row in rows], 0.38, color=colour, label=way)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.7, zorder=0)
        axes.set(title=title, xlim=(0, 1.65), xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "torch"])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row[0] for row in rows])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "models.png", dpi=110)


if __name__ == "__main__":
    main()
