"""Draws docs/models.png and docs/budgets.png from the tables in docs/benchmarks.md: python -m benchmarks.chart"""

import itertools
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
WAYS = ("accel", "#1a73e8", 2), ("checkpointing", "#9aa0a6", 5)  # with the column of the first of three figures
PANELS = "held after forward", "peak of the step", "time of the step"
BUDGETS_HEADER = "| budgets, on"
# By the first word of a way's name: the legend's label, the colour and the marker.
CURVES = {
    "torch": ("torch", "black", "*"),
    "convert": ("accel, by budget", "#1a73e8", "o"),
    "checkpointing": ("checkpointing of half and of all the blocks", "#9aa0a6", "s"),
    "compile": ("torch.compile, by budget", "#e8710a", "^"),
}


def table(text: str, header: str) -> list[list[str]]:
    lines = text[text.index(header) :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def draw_models(rows: list[list[str]], path: Path) -> None:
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
    figure.savefig(path, dpi=110)


def draw_budgets(rows: list[list[str]], path: Path) -> None:
    """Peak memory against time, in a panel for each model."""
    names = list(dict.fromkeys(row[0] for row in rows))
    width = min(3, len(names))
    height = -(-len(names) // width)
    figure = pyplot.figure(figsize=(max(6, 3.2 * width), 0.6 + 2.9 * height), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(height, width, place)
        for family, (label, colour, marker) in CURVES.items():
            points = [
                (float(time), float(peak), way.partition("budget ")[2])
                for model, way, _, peak, _, time in rows
                if model == name and way.replace(",", " ").split()[0] == family
            ]
            if points:
                times, peaks, _ = zip(*points, strict=True)
                axes.plot(times, peaks, color=colour, marker=marker, markersize=5, linewidth=1, label=label)
            # Budgets below the model's floor all reach the same peak, and their labels would overlap.
            for _, same in itertools.groupby((point for point in points if point[2]), key=lambda point: point[1]):
                (time, peak, first), *others = same
                text = f"{first} to {others[-1][2]}" if others else first
                axes.annotate(text, (time, peak), (4, 4), textcoords="offset points", fontsize=7, color=colour)
        axes.margins(0.12)
        axes.set(title=name, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("time of the step / torch's")
        if (place - 1) % width == 0:
            axes.set_ylabel("peak memory / torch's")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4 if width == 3 else 2, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    text = (DOCS / "benchmarks.md").read_text()
    draw_models(table(text, "| model"), DOCS / "models.png")
    if BUDGETS_HEADER in text:
        draw_budgets(table(text, BUDGETS_HEADER), DOCS / "budgets.png")


if __name__ == "__main__":
    main()
