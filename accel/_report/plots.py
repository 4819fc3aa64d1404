"""The memory report as a figure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_GREY, _BLUE, _ORANGE = "#9aa0a6", "#1a73e8", "#e8710a"
_MIB = 2**20
_INCHES_A_ROW = 0.26
_LABEL_SPACING = 0.08  # of the height


class Point(NamedTuple):
    label: str
    peak: int
    seconds: float
    is_accels: bool


def _bars(axes: Any, rows: dict[str, tuple[int, int]], compares: bool, title: str) -> None:
    places = range(len(rows))
    for column, label, colour in [(0, "torch", _GREY)] * compares + [(1, "accel", _BLUE)]:
        height, shift = (0.4, 0.4 * column - 0.2) if compares else (0.7, 0)
        widths = [sizes[column] / _MIB for sizes in rows.values()]
        axes.barh([place + shift for place in places], widths, height, label=label, color=colour)
    axes.set_yticks(places, list(rows), fontsize=9)
    axes.set(xlim=(0, None), ylim=(max(1, len(rows)) - 0.4, -0.6), xlabel="MiB held after forward", title=title)


def _peaks_and_times(axes: Any, points: Sequence[Point]) -> None:
    """Labels stand in a column beside the points, which often lie on top of each other."""
    points = sorted(points, key=lambda point: point.peak)
    times, peaks = [1e3 * point.seconds for point in points], [point.peak / _MIB for point in points]
    top, margin = 1.1 * max(*peaks, 1e-3), max(0.1 * (max(times) - min(times)), 0.03 * max(times))
    height = -1.0
    for place, (point, time, peak) in enumerate(zip(points, times, peaks, strict=True)):
        colour = _BLUE if point.is_accels else _GREY if point.label == "torch" else _ORANGE
        axes.plot([time], [peak], "o" if point.is_accels else "s", color=colour, label=point.label)
        spacing = min(_LABEL_SPACING, 1 / len(points))
        height = min(max(peak / top, height + spacing), 1 - spacing * (len(points) - 1 - place))
        axes.annotate(
            point.label, (time, peak), (1.03, height), textcoords="axes fraction", va="center", fontsize=9,
            arrowprops={"arrowstyle": "-", "color": colour, "alpha": 0.35, "relpos": (0, 0.5)},
        )  # fmt: skip
    axes.set(
        xlim=(min(times) - margin, max(times) + margin), ylim=(0, top), xlabel="forward and backward, ms",
        ylabel="peak, MiB", title="what was tried",
    )  # fmt: skip


def draw(
    title: str, modules: dict[str, tuple[int, int]], ops: dict[str, tuple[int, int]], points: Sequence[Point],
    compares: bool,
) -> Any:  # fmt: skip
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
    heights = [1 + _INCHES_A_ROW * len(ops)] * bool(ops) + [3.0] * bool(points)
    size = 12 if heights else 6.5, 0.6 + max(1 + _INCHES_A_ROW * len(modules), sum(heights))
    figure = pyplot.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(max(1, len(heights)), 1 + bool(heights), height_ratios=heights or None)
    first = figure.add_subplot(grid[:, 0])
    _bars(first, modules, compares, "by module")
    if ops:
        _bars(figure.add_subplot(grid[0, 1]), ops, compares, "by op")
    if points:
        _peaks_and_times(figure.add_subplot(grid[-1, 1]), points)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
    figure.suptitle(title)
    return first
