"""A hash of all the bits of a tensor: the sum, modulo 2^64, of a hash of each tile's contents and position."""

import hashlib
import operator

import torch

from .._lanes.kernel import SPAN, kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import I64, Lanes, constant, smaller
from .._rules.hashing import keyed, scrambled
from .copies import UNITS
from .elementwise import split_index

_UNITS = UNITS | {8: torch.int64}
_AHEAD = 2048  # bytes. Asking for them early gains 3% from the last cache and a tenth from memory; 4096 gains less


def _digest(raw: Lanes) -> Lanes:
    """One thread's share of a tile, as one word."""
    count = (raw.width or 1) * raw.type.width // 64
    noise = hashlib.shake_128().digest(8 * count)  # any fixed random bits would do
    keys = constant(raw.builder, I64, memoryview(noise).cast("q").tolist())
    return keyed(raw.bitcast(keys.llvm.type), keys).fold(operator.add)


@kernel(whole_rows=True)
def checksum(
    team: Team,
    itemsize: int,
    dims: int,
    step: int,
    total: Pointer,
    address: Lanes,
    teams: Lanes,
    rows: Lanes,
    length: Lanes,
    *numbers: Lanes,
) -> None:
    """Adds the hash of `rows` rows of `length` elements to `total`. `dims`, `step` and `numbers` are as in `strided`.

    The grid has a row for each of the `teams`, so that they meet at `total` only once each. They share out pieces
    of a fixed size, so their number does not change the sum.
    """
    sizes, (*strides, inner) = numbers[:dims], numbers[dims:]
    stride = inner if step < 0 else step
    pieces_in_row = (length + (SPAN - 1)) // SPAN
    pieces, own = rows * pieces_in_row, Variable(team.integer(0))
    for piece in team.range(pieces * team.row // teams, pieces * (team.row + 1) // teams):
        row = piece // pieces_in_row if dims else team.integer(0)
        offset = sum(map(operator.mul, split_index(row, sizes), strides), team.integer(0))
        source, first = Pointer(team, address, _UNITS[itemsize]) + offset, (piece - row * pieces_in_row) * SPAN
        for tile in team.tiles(first, smaller(first + SPAN, length)):
            if step == 1:
                team.prefetch(source + tile.start + _AHEAD // itemsize)
            raw = team.load(source + tile.start * stride, stride, tile.inside())
            own.value += scrambled(_digest(raw), row * length + tile.start)
    result = team.across_members(own.value, operator.add)
    with team.when(team.member() == 0):
        team.add_atomically(total, result)
