"""Draws the charts in docs from the tables in docs/benchmarks.md and docs/figures: python -m benchmarks.chart"""

import csv
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

DOCS = Path(__file__).parent.parent / "docs"
# By the first word of a way's name: the legend's label, the colour and the marker.
CURVES = {
    "torch": ("torch", "black", "*"),
    "convert": ("accel, by budget", "#1a73e8", "o"),
    "checkpointing": ("checkpointing of half and of all the blocks", "#80868b", "s"),
    "compile": ("torch.compile, by budget", "#e8710a", "^"),
}


def table(text: str, header: str) -> list[list[str]]:
    lines = text[text.index(header) :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def figures(name: str) -> list[list[str]]:
    return list(csv.reader((DOCS / "figures" / f"{name}.csv").read_text().splitlines()))[1:]


def draw_steps(rows: list[list[str]], path: Path) -> None:
    """Peak memory against time, in a panel for each job. Each of accel's points adds an option to the one before."""
    names = list(dict.fromkeys(row[0] for row in rows))
    width = min(3, len(names))
    height = -(-len(names) // width)
    figure = pyplot.figure(figsize=(11, 3.5 * height), layout="constrained")
    for place, name in enumerate(names):
        axes = figure.add_subplot(height, width, place + 1)
        points = [
            (way.partition(" (")[0], float(time), float(peak) / 1024)
            for job, way, peak, _, time, *_ in rows
            if job == name
        ]
        for curve, family in ((points[:1], "torch"), (points[1:2], "checkpointing"), (points[2:], "convert")):
            _, colour, marker = CURVES[family]
            _, times, peaks = zip(*curve, strict=True)
            axes.plot(times, peaks, color=colour, marker=marker, linewidth=1)
            side = {"xytext": (-8, 0), "ha": "right"} if family == "convert" else {"xytext": (8, 0)}
            for way, time, peak in curve:
                axes.annotate(way, (time, peak), textcoords="offset points", va="center", color=colour, **side)
        axes.set(title=name, xlim=(0.25, 2.0), ylim=(0, 1.1 * points[0][2]), xlabel="time of the step / torch's")
        axes.set_xticks([1, 1.25, 1.5])
        axes.spines[["top", "right"]].set_visible(False)
        if place % width == 0:
            axes.set_ylabel("peak memory, GiB")
    figure.savefig(path, dpi=100)


def _label_budgets(axes: Axes, points: list[tuple[float, float, str]], colour: str) -> None:
    """Below the curve, since checkpointing's runs above it. Budgets that reach about the same peak share a label."""
    while points:
        time, peak, first = points[0]
        last = max(place for place, point in enumerate(points) if point[1] > peak - 0.025)
        text = f"{first} to {points[last][2]}" if last else first
        align = "left" if last and last == len(points) - 1 else "center" if last else "right"
        axes.annotate(text, (time, peak), (0, -12), textcoords="offset points", ha=align, fontsize=7, color=colour)
        points = points[last + 1 :]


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
            _label_budgets(axes, [point for point in points if point[2]], colour)
        axes.margins(0.12)
        axes.set(title=name, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("time of the step / torch's")
        if (place - 1) % width == 0:
            axes.set_ylabel("peak memory / torch's")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4 if width == 3 else 2, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def draw_losses(rows: list[list[str]], path: Path) -> None:
    """The two curves, and since one hides the other, their difference."""
    steps, wide, packed = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    figure = pyplot.figure(figsize=(9, 3), layout="constrained")
    both, difference = figure.subplots(1, 2)
    both.plot(steps, wide, color="black", linewidth=3, alpha=0.4, label="torch's AdamW")
    both.plot(steps, packed, color=CURVES["convert"][1], marker="o", markersize=4, linewidth=1, label="state_bits=8")
    both.set(xlabel="step", ylabel="loss")
    both.legend(frameon=False)
    difference.axhline(0, color="black", linewidth=0.5)
    gaps = [one - other for one, other in zip(packed, wide, strict=True)]
    difference.plot(steps, gaps, color=CURVES["convert"][1], marker="o", markersize=4, linewidth=1)
    difference.set(xlabel="step", ylabel="8 bits less float32", ylim=(-0.001, 0.001))
    for axes in (both, difference):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    text = (DOCS / "benchmarks.md").read_text()
    draw_steps(table(text, "| training step"), DOCS / "steps.png")
    draw_budgets(figures("budgets"), DOCS / "budgets.png")
    draw_losses(figures("state_bits"), DOCS / "state_bits.png")


if __name__ == "__main__":
    main()
