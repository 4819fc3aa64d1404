"""The winners of a max-pool as planes of bits: plane k has bit k of each one's place in its window.

Only the number of pooled dims is known at compile time. With 0, the unpacked form is the places themselves, and
otherwise torch's indices: each winner's position in its flattened image.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._lanes.kernel import kernel
from .._lanes.team import STORED_AS, Pointer, Team, Tile, Variable
from .._lanes.values import I32, I64, Lanes, Number, constant, larger, where

# Indices are converted in 32 bits, so the sizes of a window, an image and a sample's output must stay below this.
LIMIT = 2**30
_CUDA_LANES = 8  # with the 16 that bytes would get, a thread takes 101 registers


class PooledDim(NamedTuple):
    """A pooled dim: ints on the host, and their values in a kernel."""

    size: Number
    pooled: Number
    window: Number
    stride: Number
    padding: Number
    dilation: Number


class _LaneDivisor:
    """Divides 32-bit lanes by multiplying, since no device divides vectors of integers."""

    def __init__(self, number: Lanes) -> None:
        self.number, self.inverse = number.to(I32), (number.builder.team.integer(2**32 - 1) // number).to(I32)

    def divide(self, dividend: Lanes) -> tuple[Lanes, Lanes]:
        quotient = (dividend.to(I64) * self.inverse.to(I64) >> 32).to(I32)  # at most 1 too small
        rest = dividend - quotient * self.number
        short = rest >= self.number
        return quotient + short.to(I32), where(short, rest - self.number, rest)


class _Windows:
    """Where the outputs' windows lie. The numbers are the outputs' stride along the last axis, and then the axes."""

    def __init__(self, dims: int, numbers: Sequence[Lanes]) -> None:
        (inner, *rest), fields = numbers, len(PooledDim._fields)
        axes = [PooledDim(*rest[dim * fields : (dim + 1) * fields]) for dim in reversed(range(dims))]
        self.axes = [PooledDim(*(number.to(I32) for number in axis)) for axis in axes]  # innermost first
        self.by = [PooledDim(*(_LaneDivisor(larger(number, 1)) for number in axis)) for axis in axes]
        self.by_inner, self.period = _LaneDivisor(inner), inner
        for axis in axes:
            self.period *= axis.pooled

    def starts(self, tile: Tile) -> list[Lanes]:
        team, first = tile.team, (tile.start % self.period).to(I32)
        pixel, channel = self.by_inner.divide(first)
        starts = [Variable(start.spread(team.width)) for start in self._starts_at(pixel)]
        with team.when(channel + team.width > self.by_inner.number):  # else all lanes are channels of one pixel
            pixels, _ = self.by_inner.divide(first + constant(team.builder, I32, range(team.width)))
            for start, value in zip(starts, self._starts_at(pixels), strict=True):
                start.value = value
        return [start.value for start in starts]

    def _starts_at(self, pixel: Lanes) -> Iterator[Lanes]:
        for axis, by in zip(self.axes, self.by, strict=True):
            pixel, at = by.pooled.divide(pixel)
            yield at * axis.stride - axis.padding

    def place_of(self, tile: Tile, index: Lanes) -> Lanes:
        place, step, rest = tile.team.full(0, I32), 1, index.to(I32)
        for axis, by, start in zip(self.axes, self.by, self.starts(tile), strict=True):
            rest, position = (rest, rest) if axis is self.axes[-1] else by.size.divide(rest)
            # In a window of -inf, torch's index may lie before the window: in three dims, with channels last.
            tap = Variable(larger(position - start, 0))
            with tile.team.when(axis.dilation > 1):
                tap.value, _ = by.dilation.divide(tap.value)
            place, step = place + tap.value * step, step * axis.window
        return place

    def index_of(self, tile: Tile, place: Lanes) -> Lanes:
        """-1, which torch's backward skips, for a place in the padding."""
        index, step, inside = tile.team.full(0, I32), 1, True
        for axis, by, start in zip(self.axes, self.by, self.starts(tile), strict=True):
            place, tap = (place, place) if axis is self.axes[-1] else by.window.divide(place)
            position = start + tap * axis.dilation
            index, step = index + position * step, step * axis.size
            inside &= (position >= 0) & (position < axis.size)
        return where(inside, index.to(I64), -1)


def _plane(team: Team, words: Pointer, bit: Lanes) -> Pointer:
    return words + bit * ((team.columns + 31) >> 5)


@kernel(one_row=True, grain=8192, cuda_lanes=_CUDA_LANES)
def pack(team: Team, dims: int, words: Pointer, winners: Pointer, bits: Lanes, *numbers: Lanes) -> None:
    windows = _Windows(dims, numbers) if dims else None
    for tile in team.tiles():
        place = tile.load(winners) if windows is None else windows.place_of(tile, tile.load(winners))
        for bit in team.range(0, bits):
            tile.store_bits(_plane(team, words, bit), place & (team.integer(1) << bit).to(place.type) != 0)


@kernel(one_row=True, grain=8192, cuda_lanes=_CUDA_LANES)
def unpack(team: Team, dims: int, winners: Pointer, words: Pointer, bits: Lanes, *numbers: Lanes) -> None:
    windows = _Windows(dims, numbers) if dims else None
    kind = I32 if dims else STORED_AS[winners.dtype]
    for tile in team.tiles():
        place = Variable(team.full(0, kind))
        for bit in team.range(0, bits):
            place.value |= where(tile.load_bits(_plane(team, words, bit)), (team.integer(1) << bit).to(kind), 0)
        tile.store(winners, place.value if windows is None else windows.index_of(tile, place.value))
