"""Softmax along contiguous rows. A row is read several times, from the cache after the first."""

import math
import operator

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import fma, larger
from .._rules.exponentials import exp, log


@kernel(whole_rows=True, grain=16384)
def softmax(team: Team, logarithmic: bool, negated: bool, output: Pointer, input: Pointer) -> None:
    output, input = output + team.row * team.columns, input + team.row * team.columns
    sign = -1 if negated else 1
    largest, total = Variable(team.full(-math.inf)), Variable(team.full(0))
    for tile in team.tiles():
        largest.value = larger(tile.pad(tile.load(input) * sign, -math.inf), largest.value)
    top = team.reduce(largest.value, larger)  # it skips NaN, which reaches the whole row through the sum
    # Half types would round the parked values, and on a GPU a second store costs more than a second `exp`.
    parks = not logarithmic and output.dtype.itemsize > 2 and team.spec.threads == 1
    for tile in team.tiles():
        weight = exp(tile.load(input) * sign - top)
        total.value += tile.pad(weight, 0)
        if parks:
            tile.store(output, weight)
    row_sum = team.reduce(total.value, operator.add)
    norm = log(row_sum) if logarithmic else 1 / row_sum
    for tile in team.tiles():
        if parks:
            tile.store(output, tile.load(output) * norm)
        else:
            shifted = tile.load(input) * sign - top
            tile.store(output, shifted - norm if logarithmic else exp(shifted) * norm)


@kernel(whole_rows=True, grain=16384)
def softmax_backward(
    team: Team, logarithmic: bool, negated: bool, result: Pointer, grad: Pointer, output: Pointer
) -> None:
    result, grad, output = (pointer + team.row * team.columns for pointer in (result, grad, output))
    total = Variable(team.full(0))
    for tile in team.tiles():
        total.value += tile.load(grad) if logarithmic else tile.load(grad) * tile.load(output)
    row_sum = team.reduce(total.value, operator.add)
    for tile in team.tiles():
        arriving, y = tile.load(grad), tile.load(output)
        value = fma(exp(y), -row_sum, arriving) if logarithmic else y * (arriving - row_sum)
        tile.store(result, -value if negated else value)
