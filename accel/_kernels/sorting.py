"""A stable radix sort of each row, for the CPU, where torch's sort would be two thirds of soft sorting's time."""

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import I64, where

DIGITS = 256


@kernel(cooperative=False, whole_rows=True, cpu_lanes=1, cuda_lanes=1, grain=2048)
def radix_sort(team: Team, descending: bool, counts: Pointer, *pointers: Pointer) -> None:
    """`counts` has `DIGITS` zeros for each row and byte of the dtype. `keys` and `spare` are scratch space."""
    values, order, spare, keys, input = (pointer + team.row * team.columns for pointer in pointers)
    passes = input.dtype.itemsize
    histograms = [counts + (team.row * passes + byte) * DIGITS for byte in range(passes)]
    for index in team.range(0, team.columns):
        bits = (input[index] + 0.0).as_integer()  # -0.0 ties with 0.0
        key = where(bits < 0, ~bits, bits | -(1 << 8 * passes - 1))  # ordered as the floats are, if read unsigned
        keys[index] = key = (~key if descending else key).to(I64)
        for byte, histogram in enumerate(histograms):
            histogram[key >> 8 * byte & 255] += 1
    for byte, histogram in enumerate(histograms):
        start = Variable(team.integer(0))
        for digit in team.range(0, DIGITS):
            histogram[digit], start.value = start.value, start.value + histogram[digit]
        source, target = (spare, order) if byte % 2 else (order, spare)
        for position in team.range(0, team.columns):
            index = source[position] if byte else position
            digit = keys[index] >> 8 * byte & 255
            place = histogram[digit]
            target[place], histogram[digit] = index, place + 1
    for position in team.range(0, team.columns):
        values[position] = input[order[position]]
