"""Cross entropy over rows of any width, which may come a few columns at a time.

`summarise` reads each piece of a row once, and leaves a few numbers for it. `finish` merges those into the row's loss
and its norm. The norm is the log-sum-exp in two parts, the largest logit and the log of the sum, since adding them
would round the second away where logits are large.

With q the weight that the label gives to each class, and `mass` the sum of q, a row's loss is the sum of
q * (log-sum-exp - logit), and its gradient is mass * softmax - q. Without labels, both kernels serve the log-sum-exp.
"""

import math
import operator

from .._lanes.kernel import SPAN, kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import Lanes, Number, fma, larger, smaller, where
from .._rules.exponentials import exp, log

# What `summarise` leaves for a piece. The last two are for label smoothing alone: the sums of the class weights, and
# of weight * (largest - logit).
_LARGEST, _TOTAL, _WEIGHTS, _GAPS = range(4)


def fields_of_a_piece(smoothed: bool) -> int:
    return 4 if smoothed else 2


def _shift(largest: Lanes) -> Lanes:
    """What is taken from logits before `exp`. Where all are -inf, their sum must be 0 and not NaN."""
    return where(largest > -math.inf, largest, 0)


def _counts(team: Team, target: Pointer | None, ignore_index: Lanes, classes: Lanes) -> Lanes:
    """Whether this row has a loss. A GPU reports a label out of range only later, so nothing may be read by it."""
    if target is None:
        return team.row >= 0
    label = target[team.row]
    return (label != ignore_index) & (label >= 0) & (label < classes)


def _class_weights(team: Team, tile: Tile, weight: Pointer | None, first_class: Lanes) -> Lanes:
    return team.full(1) if weight is None else tile.load(weight + first_class)


@kernel(grain=16384)
def summarise(
    team: Team, smoothed: bool, summaries: Pointer, pieces: Lanes, first_piece: Lanes, picked: Pointer,
    logits: Pointer, row_stride: Lanes, first_class: Lanes, classes: Lanes, target: Pointer | None,
    ignore_index: Lanes, weight: Pointer | None,
) -> None:  # fmt: skip
    """`summaries` has the shape (rows, fields, pieces). `picked` gets the logit of each row's label."""
    logits = logits + team.row * row_stride
    with team.when(_counts(team, target, ignore_index, classes)):
        largest, total, weights, gaps = (Variable(team.full(start)) for start in (-math.inf, 0, 0, 0))
        for tile in team.tiles():
            largest.value = larger(tile.pad(tile.load(logits), -math.inf), largest.value)
        top = team.reduce(largest.value, larger)  # it skips NaN, which reaches the row through the total
        shift = _shift(top)
        for tile in team.tiles():
            team.prefetch(logits + tile.start + SPAN)
            below = tile.load(logits) - shift
            total.value += tile.pad(exp(below), 0)
            if smoothed:
                of_classes = _class_weights(team, tile, weight, first_class)
                weights.value += tile.pad(of_classes, 0)
                gaps.value -= tile.pad(of_classes * below, 0)
        sums = (total, weights, gaps) if smoothed else (total,)
        fields = [top, *(team.reduce(each.value, operator.add) for each in sums)]
        with team.when(team.member() == 0):
            for index, field in enumerate(fields):
                summaries[(team.row * len(fields) + index) * pieces + first_piece + team.first // SPAN] = field
            if target is not None:
                column = target[team.row] - first_class
                with team.when((column >= team.first) & (column < team.end)):
                    picked[team.row] = logits[column]


@kernel(whole_rows=True, grain=1024, cpu_lanes=8, cuda_lanes=1)
def finish(
    team: Team, smoothed: bool, norms: Pointer, losses: Pointer, shares: Pointer, summaries: Pointer, picked: Pointer,
    classes: Lanes, target: Pointer | None, ignore_index: Lanes, weight: Pointer | None, smoothing: Lanes,
) -> None:  # fmt: skip
    """Its columns are pieces. `shares` gets what each row adds to the divisor of a mean. Ignored rows get zeros."""
    first_field = summaries + team.row * team.columns * fields_of_a_piece(smoothed)

    def read(tile: Tile, field: int) -> Lanes:
        return tile.load(first_field + team.columns * field)

    def write(top: Number, log_total: Number, loss: Number, share: Number) -> None:
        with team.when(team.member() == 0):
            norms[2 * team.row], norms[2 * team.row + 1] = top, log_total
            losses[team.row], shares[team.row] = loss, share

    counts = _counts(team, target, ignore_index, classes)
    with team.when(~counts):
        write(0, 0, 0, 0)
    with team.when(counts):
        largest, total, weights, gaps = (Variable(team.full(start)) for start in (-math.inf, 0, 0, 0))
        for tile in team.tiles():
            largest.value = larger(tile.pad(read(tile, _LARGEST), -math.inf), largest.value)
        top = team.reduce(largest.value, larger)
        shift = _shift(top)
        for tile in team.tiles():
            total.value += tile.pad(read(tile, _TOTAL) * exp(read(tile, _LARGEST) - shift), 0)
            if smoothed:
                weights.value += read(tile, _WEIGHTS)
                rise = shift - _shift(read(tile, _LARGEST))
                gaps.value += tile.pad(fma(rise, read(tile, _WEIGHTS), read(tile, _GAPS)), 0)
        log_total = log(team.reduce(total.value, operator.add))
        if target is None:
            return write(top, log_total, 0, 0)
        share = 1 if weight is None else weight[target[team.row]]
        loss = (top - picked[team.row] + log_total) * share
        if smoothed:
            all_weights, all_gaps = (team.reduce(each.value, operator.add) for each in (weights, gaps))
            loss = loss * (1 - smoothing) + fma(all_weights, log_total, all_gaps) * (smoothing / classes.to(team.real))
        write(top, log_total, loss, share)


@kernel(grain=16384)  # a warp, so that a row's numbers are read once for many tiles
def gradient(
    team: Team, smoothed: bool, result: Pointer, norms: Pointer, scales: Pointer, scale_stride: Lanes,
    logits: Pointer, row_stride: Lanes, first_class: Lanes, classes: Lanes, target: Pointer | None,
    ignore_index: Lanes, weight: Pointer | None, weight_sum: Pointer | None, smoothing: Lanes,
) -> None:  # fmt: skip
    """`scales` is the gradient of each row's loss. `weight_sum` is needed to smooth with class weights."""
    result, logits = result + team.row * team.columns, logits + team.row * row_stride
    counts = _counts(team, target, ignore_index, classes)
    with team.when(~counts):
        for tile in team.tiles():
            tile.store(result, 0)
    with team.when(counts):
        top, log_total, scale = norms[2 * team.row], norms[2 * team.row + 1], scales[team.row * scale_stride]
        mass = on_label = scale if target is None or weight is None else scale * weight[target[team.row]]
        if smoothed:
            count = classes.to(team.real)
            on_label, on_each = on_label * (1 - smoothing), scale * (smoothing / count)
            mass = fma(on_each, count if weight_sum is None else weight_sum[0], on_label)
        column = None if target is None else target[team.row] - first_class
        for tile in team.tiles():
            # A logit that is computed again, in a product of another shape, may round to above the largest.
            value = exp(smaller(0, tile.load(logits) - top) - log_total) * mass
            if smoothed:
                value = fma(_class_weights(team, tile, weight, first_class), -on_each, value)
            if column is not None:
                value = where(tile.between(column, column + 1), value - on_label, value)
            tile.store(result, value)
