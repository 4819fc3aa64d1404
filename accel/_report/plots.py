"""The memory report as a figure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_GREY, _BLUE = "#9aa0a6", "#1a73e8"
_MIB = 2**20
_INCHES_A_ROW = 0.26


class Point(NamedTuple):
    label: str
    held: int
    peak: int
    extra_flops: float


def _bars(axes: Any, rows: dict[str, tuple[int, int]], compares: bool, title: str) -> None:
    places = range(len(rows))
    for column, label, colour in [(0, "torch", _GREY)] * compares + [(1, "accel", _BLUE)]:
        height, shift = (0.4, 0.4 * column - 0.2) if compares else (0.7, 0)
        widths = [sizes[column] / _MIB for sizes in rows.values()]
        axes.barh([place + shift for place in places], widths, height, label=label, color=colour)
    axes.set_yticks(places, list(rows), fontsize=9)
    axes.set(ylim=(max(1, len(rows)) - 0.4, -0.6), xlabel="MiB held after forward", title=title)


def _curve(axes: Any, points: Sequence[Point], torch_peak: int | None) -> None:
    points = sorted(points, key=lambda point: (point.extra_flops, -point.peak))
    flops = [100 * point.extra_flops for point in points]
    if torch_peak is not None:
        axes.axhline(torch_peak / _MIB, color=_GREY, label="torch's peak")
    axes.plot(flops, [point.peak / _MIB for point in points], "o-", color=_BLUE, label="peak")
    axes.plot(flops, [point.held / _MIB for point in points], ".:", color=_BLUE, label="held")
    # Budgets below the floor all end in about one place, where their labels would overlap.
    right, top = max(1.0, flops[-1]), max(1, torch_peak or 0, points[0].peak)
    labelled: list[tuple[Point, list[str]]] = []
    for point in points:
        last = labelled[-1][0] if labelled else None
        if (
            last
            and 100 * (point.extra_flops - last.extra_flops) < 0.15 * right
            and abs(point.peak - last.peak) < 0.05 * top
        ):
            labelled[-1][1].append(point.label)
        else:
            labelled.append((point, [point.label]))
    for point, labels in labelled:
        place = 100 * point.extra_flops, point.peak / _MIB
        axes.annotate(", ".join(labels), place, (3, 6), textcoords="offset points", fontsize=9)
    axes.set(
        xlim=(-0.05 * right, 1.2 * right),
        ylim=(0, 1.15 * top / _MIB),
        xlabel="extra FLOPs, %",
        ylabel="MiB",
        title="by budget",
    )
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)


def draw(
    title: str, modules: dict[str, tuple[int, int]], ops: dict[str, tuple[int, int]], points: Sequence[Point],
    compares: bool, torch_peak: int | None,
) -> Any:  # fmt: skip
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
    heights = [1 + _INCHES_A_ROW * len(ops)] * bool(ops) + [3.0] * bool(points)
    size = 11 if heights else 6.5, 0.6 + max(1 + _INCHES_A_ROW * len(modules), sum(heights))
    figure = pyplot.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(max(1, len(heights)), 1 + bool(heights), height_ratios=heights or None)
    first = figure.add_subplot(grid[:, 0])
    _bars(first, modules, compares, "by module")
    if ops:
        _bars(figure.add_subplot(grid[0, 1]), ops, compares, "by op")
    if points:
        _curve(figure.add_subplot(grid[-1, 1]), points, torch_peak)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
    figure.suptitle(title)
    return first
