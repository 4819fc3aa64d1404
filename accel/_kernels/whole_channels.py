"""Training-mode batch norm in one launch each way, for the CPU: a thread takes a channel, which stays in its cache.

Forward sums in float64 and rounds where torch does, so that its results are torch's and no ReLU after it flips.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import F64, Lanes, sqrt
from .._rules import arithmetic, norms

_per_channel = kernel(whole_rows=True, cpu_lanes=16, dtype=torch.float64)


def _tiles(team: Team, batch: Lanes, channels: Lanes) -> Iterator[tuple[Tile, Lanes]]:
    """This channel's tiles, each with the offset of its plane. The grid is channels x values per channel."""
    plane = team.columns // batch
    for sample in team.range(0, batch):
        start = (sample * channels + team.row) * plane
        for tile in team.tiles(0, plane):
            yield tile, start


def _total(team: Team, batch: Lanes, channels: Lanes, term: Callable[[Tile, Lanes], Lanes]) -> Lanes:
    total = Variable(team.full(0))
    for tile, start in _tiles(team, batch, channels):
        total.value += tile.pad(term(tile, start), 0)
    return team.reduce(total.value, operator.add)


@_per_channel
def batch_norm(
    team: Team, output: Pointer, input: Pointer, weight: Pointer | None, bias: Pointer | None,
    statistics: Pointer, scales: Pointer, shifts: Pointer, running_mean: Any, running_var: Any,
    batch: Lanes, channels: Lanes, momentum: Lanes, eps: Lanes,
) -> None:  # fmt: skip
    """`statistics` gets two rows, mean and inverse deviation. `scales` and `shifts` give the output from the input."""
    channel, stored = team.row, input[0].type
    count = team.columns.to(F64)
    mean = (_total(team, batch, channels, lambda tile, start: tile.load(input + start)) / count).to(stored)
    squares = _total(team, batch, channels, lambda tile, start: norms.deviations(tile.load(input + start), mean)[1])
    variance = (squares.to(stored) / count.to(stored)).to(F64)
    rstd = (1 / sqrt(variance + eps)).to(stored)
    if running_mean is not None:
        for running, value in ((running_mean, mean), (running_var, squares.to(stored) / (count - 1).to(stored))):
            running[channel] = momentum * value + (1 - momentum) * running[channel]
    scale, shift = norms.scale_and_shift(mean, rstd, *(None if row is None else row[channel] for row in (weight, bias)))
    statistics[channel], statistics[channels + channel] = mean, rstd
    scales[channel], shifts[channel] = scale, shift
    for tile, start in _tiles(team, batch, channels):
        tile.store(output + start, arithmetic.affine(tile.load(input + start), scale, shift))


@_per_channel
def batch_norm_backward(
    team: Team, result: Any, weight_grad: Any, bias_grad: Any, grad: Pointer, input: Pointer, weight: Any,
    statistics: Pointer, batch: Lanes, channels: Lanes,
) -> None:  # fmt: skip
    channel, rule = team.row, norms.ACTIVATIONS["identity"].from_input
    mean, rstd = statistics[channel], statistics[channels + channel]
    scale = rstd if weight is None else rstd * weight[channel]

    def operands(tile: Tile, start: Lanes) -> tuple[Any, ...]:
        return tile.load(grad + start), tile.load(input + start), mean, rstd, scale, None, None

    totals = [Variable(team.full(0)) for _ in range(2)]
    for tile, start in _tiles(team, batch, channels):
        for total, term in zip(totals, rule.terms(*operands(tile, start)), strict=True):
            total.value += tile.pad(term, 0)
    sums = [team.reduce(total.value, operator.add) for total in totals]
    for target, value in zip((bias_grad, weight_grad), sums, strict=True):
        if target is not None:
            target[channel] = value
    if result is not None:
        paths = [(value * scale / team.columns.to(F64)).to(mean.type) for value in sums]
        for tile, start in _tiles(team, batch, channels):
            tile.store(result + start, rule.input_grad(*operands(tile, start), *paths))
