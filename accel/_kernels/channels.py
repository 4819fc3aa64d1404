"""Folds a rule's results for each channel, over dense tensors that lie in memory as [outer, channels, inner].

Each item leaves partial results, which the caller folds: so no atomics are needed, and the order is fixed.
The arguments of a rule are `full` tensors, and then per-channel tensors, numbers or None.
"""

from collections.abc import Callable
from typing import Any

from .._lanes.kernel import BLOCK, kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import I32, I64, Lanes, Number, smaller, vector

Rule = Callable[..., tuple[Number, ...]]
Combine = Callable[[Number, Number], Number]  # for which 0 changes nothing

# Elements that an item of `planes` folds, and rows that one of `columns` does: few enough to keep float32 sums
# accurate and a GPU busy, and enough to make the partial results a hundredth of the data.
PIECE = 4096
ROWS = 128
# Rows that a CPU walks at a time. Down a whole block its prefetcher loses track, and a sum takes four times as long.
_BAND = 4
# The rows and columns of an item of `patches`. A row of it fills a line of a GPU's cache in a half type.
PATCH_ROWS, PATCH_COLUMNS = 256, 64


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


@kernel(cooperative=False, grain=32768 // ROWS)
def columns(
    team: Team, rule: Rule, combine: Combine, results: int, full: int, partials: Pointer, outer: Lanes, *args: Any
) -> None:
    """For inner = 1, on the CPU: each lane has a channel, and walks a block of rows, a few at a time.

    `partials` is [blocks, results, channels].
    """
    first, end = team.row * ROWS, smaller((team.row + 1) * ROWS, outer)
    places = [partials + (team.row * results + result) * team.columns for result in range(results)]
    for number in team.range(0, (end - first + _BAND - 1) // _BAND):
        start = first + number * _BAND
        for tile in team.tiles():
            constants = [tile.load(arg) if isinstance(arg, Pointer) else arg for arg in args[full:]]
            totals = [Variable(team.full(0)) for _ in range(results)]
            with team.when(number > 0):
                for total, place in zip(totals, places, strict=True):
                    total.value = tile.load(place)
            for index in team.range(start, smaller(start + _BAND, end)):
                values = rule(*[tile.load(tensor + index * team.columns) for tensor in args[:full]], *constants)
                for total, value in zip(totals, values, strict=True):
                    total.value = combine(total.value, value)
            for total, place in zip(totals, places, strict=True):
                tile.store(place, total.value)


@kernel(whole_rows=True, cuda_team=BLOCK)
def patches(
    team: Team, rule: Rule, combine: Combine, results: int, full: int, has_planes: bool,
    partials: Pointer, outer: Lanes, inner: Lanes, *args: Any,
) -> None:  # fmt: skip
    """For a small `inner`, on a GPU: a block of threads folds a patch of the matrix [outer, channels * inner].

    The grid has a row for each patch. `partials` is [blocks, results, channels, inner].
    """
    abreast = PATCH_COLUMNS // team.width  # threads; the others take the rows below theirs
    in_a_row = ((team.columns + (PATCH_COLUMNS - 1)) // PATCH_COLUMNS).to(I32)
    block, patch = (team.row.to(I32) // in_a_row).to(I64), (team.row.to(I32) % in_a_row).to(I64)
    start = patch * PATCH_COLUMNS + team.member() % abreast * team.width
    tile = Tile(team, start, team.columns)

    def of_channels(values: Pointer) -> Lanes:
        if not has_planes:
            return tile.load(values)
        columns = [smaller(start + lane, team.columns - 1).to(I32) for lane in range(team.width)]
        return vector([values[(column // inner.to(I32)).to(I64)] for column in columns])

    constants = [of_channels(arg) if isinstance(arg, Pointer) else arg for arg in args[full:]]
    totals = [Variable(team.full(0)) for _ in range(results)]
    row, end = Variable(block * PATCH_ROWS + team.member() // abreast), smaller((block + 1) * PATCH_ROWS, outer)
    for _ in team.repeat(lambda: row.value < end):
        values = rule(*[tile.load(tensor + row.value * team.columns) for tensor in args[:full]], *constants)
        for total, value in zip(totals, values, strict=True):
            total.value = combine(total.value, value)
        row.value += team.spec.threads // abreast
    for result, total in enumerate(totals):
        folded = team.across_members(total.value, combine, abreast)
        with team.when(team.member() < abreast):
            tile.store(partials + (block * results + result) * team.columns, folded)
