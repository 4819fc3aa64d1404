"""Max-pool over small windows. Forward notes each winner's place; backward has each input collect from its windows.

So no two threads write one element, and gradients are deterministic. Lanes run along the channels if those come
last in memory, and otherwise along the last pooled dim. Both ways visit every place of a window for each element.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import I32, Lanes, Number, larger, where
from .elementwise import split_index


class Window(NamedTuple):
    """Along one dim. It is known at compile time, which unrolls the loops and makes the divisions cheap."""

    width: int
    stride: int
    padding: int


class _UnrolledDim(NamedTuple):
    window: int
    stride: int
    padding: int
    size: Lanes
    pooled: Lanes

    def steps_below(self, limit: Lanes) -> Lanes:
        """How many of 0, stride, 2 * stride, ... lie below `limit`."""
        return (larger(limit, 0) + (self.stride - 1)) // self.stride


def _axes(windows: tuple[Window, ...], sizes: Sequence[Lanes]) -> list[_UnrolledDim]:
    """`sizes` has the input's pooled dims, and then the output's."""
    return [_UnrolledDim(*window, *sizes[dim :: len(windows)]) for dim, window in enumerate(windows)]


def _inputs_of(
    team: Team, axes: list[_UnrolledDim], at: list[Lanes], row: Lanes, place: Lanes
) -> Iterator[tuple[Lanes, Lanes]]:
    """Loops over the window of the output at `at`: each input's row, and its place."""
    if not axes:
        yield row, place
        return
    axis = axes[0]
    for tap in team.range(0, axis.window):
        position = at[0] * axis.stride + tap - axis.padding
        with team.when((position >= 0) & (position < axis.size)):
            yield from _inputs_of(team, axes[1:], at[1:], row * axis.size + position, place * axis.window + tap)


def _windows_of(
    team: Team, axes: list[_UnrolledDim], at: list[Lanes], row: Lanes, place: Lanes
) -> Iterator[tuple[Lanes, Lanes]]:
    """Loops over the windows that hold the input at `at`: each output's row, and the input's place in it."""
    if not axes:
        yield row, place
        return
    axis = axes[0]
    for tap in team.range(0, axis.window):
        start = at[0] + axis.padding - tap
        position = start // axis.stride
        with team.when((start >= 0) & (start % axis.stride == 0) & (position < axis.pooled)):
            yield from _windows_of(team, axes[1:], at[1:], row * axis.pooled + position, place * axis.window + tap)


@kernel(cooperative=False, cpu_lanes=16, grain=4096)
def max_pool(
    team: Team, windows: tuple[Window, ...], channels_last: bool,
    output: Pointer, places: Pointer, input: Pointer, *sizes: Lanes,
) -> None:  # fmt: skip
    axes = _axes(windows, sizes)
    outer, last = axes if channels_last else axes[:-1], axes[-1]
    plane, *at = split_index(team.row, (None, *(axis.pooled for axis in outer)))
    for tile in team.tiles():
        best, winner = Variable(team.full(-math.inf)), Variable(team.full(-1, I32))

        def compare(x: Lanes, place: Lanes, valid: Number, best: Variable = best, winner: Variable = winner) -> None:
            wins = ((x > best.value) | (x != x) | (winner.value < 0)) & valid
            best.value, winner.value = where(wins, x, best.value), where(wins, place.to(I32), winner.value)

        for row, place in _inputs_of(team, outer, at, plane, team.integer(0)):
            if channels_last:
                compare(tile.load(input + row * team.columns), place, True)
                continue
            for tap in team.range(0, last.window):
                shift = tap - last.padding
                valid = tile.between(last.steps_below(-shift), last.steps_below(last.size - shift))
                compare(
                    tile.load(input + (row * last.size + shift), last.stride, valid), place * last.window + tap, valid
                )
        tile.store(output + team.row * team.columns, best.value)
        tile.store(places + team.row * team.columns, larger(winner.value, 0))


@kernel(cooperative=False, cpu_lanes=16, grain=4096)
def max_pool_backward(
    team: Team, windows: tuple[Window, ...], channels_last: bool,
    result: Pointer, grad: Pointer, places: Pointer, *sizes: Lanes,
) -> None:  # fmt: skip
    """Unless channels come last, a column stands for `stride` inputs in a row, so that its windows are adjacent."""
    axes = _axes(windows, sizes)
    outer, last = axes if channels_last else axes[:-1], axes[-1]
    plane, *at = split_index(team.row, (None, *(axis.size for axis in outer)))
    for tile in team.tiles():

        def share(first: Lanes, place: Lanes, valid: Lanes | None, tile: Tile = tile) -> Lanes:
            won = tile.load(places + first, 1, valid).to(I32) == place.to(I32)
            return where(won, tile.load(grad + first, 1, valid), 0)

        if channels_last:
            total = Variable(team.full(0))
            for row, place in _windows_of(team, outer, at, plane, team.integer(0)):
                total.value += share(row * team.columns, place, None)
            tile.store(result + team.row * team.columns, total.value)
            continue

        def collect(phase: Number, share: Callable[..., Lanes] = share, tile: Tile = tile) -> Lanes:
            total = Variable(team.full(0))
            for row, place in _windows_of(team, outer, at, plane, team.integer(0)):
                for tap in team.range(0, last.window):
                    start = phase + last.padding - tap + last.window * last.stride  # kept positive for the division
                    with team.when(start % last.stride == 0):
                        shift = start // last.stride - last.window
                        valid = tile.between(-shift, last.pooled - shift)
                        total.value += share(row * last.pooled + shift, place * last.window + tap, valid)
            return total.value

        target = result + team.row * last.size
        if last.stride == 2:  # by far the commonest: weaving the two phases halves the stores, and fills them
            even, odd = collect(0), collect(1)
            for half in (0, team.width):
                woven = even.shuffle(
                    [lane // 2 + lane % 2 * team.width for lane in range(half, half + team.width)], odd
                )
                Tile(team, tile.start * 2 + half, last.size).store(target, woven)
            continue
        for phase in team.range(0, last.stride):
            tile.store(
                target + phase, collect(phase), last.stride, tile.between(0, last.steps_below(last.size - phase))
            )
