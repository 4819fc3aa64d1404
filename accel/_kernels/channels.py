"""Folds a rule's results for each channel, over dense tensors that lie in memory as [outer, channels, inner].

Each item leaves partial results, which the caller folds: so no atomics are needed, and the order is fixed.
The arguments of a rule are `full` tensors, and then per-channel tensors, numbers or None.
"""

from collections.abc import Callable
from typing import Any

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import Lanes, Value, smaller

Rule = Callable[..., tuple[Value, ...]]
Combine = Callable[[Value, Value], Value]  # for which 0 changes nothing

# Elements that an item of `planes` folds, and rows that one of `columns` does: few enough to keep float32 sums
# accurate and a GPU busy, and enough to make the partial results a hundredth of the data.
PIECE = 4096
BLOCK = 128
# Rows that a CPU walks at a time. Down a whole block its prefetcher loses track, and a sum takes four times as long.
CPU_BAND = 4


@kernel(cooperative=True, whole_rows=True)
def planes(
    team: Team, rule: Rule, combine: Combine, results: int, full: int,
    partials: Pointer, outer: Lanes, channels: Lanes, inner: Lanes, block: Lanes, pieces: Lanes, *args: Any,
) -> None:  # fmt: skip
    """An item is one piece of `block` planes of a channel. `partials` is [blocks, pieces, results, channels]."""
    plane, piece = team.row // pieces, team.row % pieces
    group, channel = plane // channels, plane % channels
    constants = [arg[channel] if isinstance(arg, Pointer) else arg for arg in args[full:]]
    totals = [Variable(team.full(0)) for _ in range(results)]
    for index in team.range(group * block, smaller((group + 1) * block, outer)):
        start = (index * channels + channel) * inner
        for tile in team.tiles(piece * PIECE, smaller((piece + 1) * PIECE, inner)):
            values = rule(*[tile.load(tensor + start) for tensor in args[:full]], *constants)
            for total, value in zip(totals, values, strict=True):
                total.value = combine(total.value, tile.pad(value, 0))
    folded = [team.reduce(total.value, combine) for total in totals]
    with team.when(team.member() == 0):
        for result, value in enumerate(folded):
            partials[((group * pieces + piece) * results + result) * channels + channel] = value


@kernel(cooperative=False, grain=32768 // BLOCK)
def columns(
    team: Team, rule: Rule, combine: Combine, results: int, full: int, band: int,
    partials: Pointer, outer: Lanes, *args: Any,
) -> None:  # fmt: skip
    """For inner = 1: each lane has a channel, and walks a block of rows, `band` of them at a time.

    `partials` is [blocks, results, channels].
    """
    first, end = team.row * BLOCK, smaller((team.row + 1) * BLOCK, outer)
    places = [partials + (team.row * results + result) * team.columns for result in range(results)]
    for number in team.range(0, (end - first + band - 1) // band):
        start = first + number * band
        for tile in team.tiles():
            constants = [tile.load(arg) if isinstance(arg, Pointer) else arg for arg in args[full:]]
            totals = [Variable(team.full(0)) for _ in range(results)]
            with team.when(number > 0):
                for total, place in zip(totals, places, strict=True):
                    total.value = tile.load(place)
            for index in team.range(start, smaller(start + band, end)):
                values = rule(*[tile.load(tensor + index * team.columns) for tensor in args[:full]], *constants)
                for total, value in zip(totals, values, strict=True):
                    total.value = combine(total.value, value)
            for total, place in zip(totals, places, strict=True):
                tile.store(place, total.value)
