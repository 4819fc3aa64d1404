"""Cross entropy over the channels of images. Rows are images, and each lane has a pixel and loops over its classes.

Backward finds each pixel's norm again, since with few classes keeping it would cost as much as the logits. The formulas
are those of `losses`.
"""

import math
import operator
from typing import NamedTuple

from .._lanes.kernel import BLOCK, SPAN, kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import I32, Lanes, Number, fma, larger, where
from .._rules.exponentials import exp, log


class _Image(NamedTuple):
    logits: Pointer
    classes: Lanes
    class_step: Lanes
    pixel_step: Number

    def load(self, tile: Tile, number: Lanes) -> Lanes:
        return tile.load(self.logits + number * self.class_step, self.pixel_step)

    def largest(self, team: Team, tile: Tile) -> Lanes:
        """It skips NaN, which reaches the pixel through the sum."""
        top = Variable(team.full(-math.inf))
        for number in team.range(0, self.classes):
            if isinstance(self.pixel_step, int):  # the processor cannot follow as many streams as there are classes
                team.prefetch(self.logits + number * self.class_step + tile.start + team.width)
            top.value = larger(self.load(tile, number), top.value)
        return top.value


def _labels(tile: Tile, target: Pointer, ignore_index: Lanes, classes: Lanes) -> Lanes:
    """-1 for a pixel that has no loss. A GPU reports a label out of range only later."""
    label = tile.load(target)
    return tile.pad(where((label != ignore_index) & (label >= 0) & (label < classes), label, -1).to(I32), -1)


@kernel(grain=1024, cuda_team=BLOCK, cuda_lanes=SPAN // BLOCK)
def pixel_losses(
    team: Team, is_planar: bool, smoothed: bool, losses: Pointer, shares: Pointer | None, logits: Pointer,
    image_step: Lanes, class_step: Lanes, pixel_step: Lanes, classes: Lanes, target: Pointer, ignore_index: Lanes,
    weight: Pointer | None, smoothing: Lanes,
) -> None:  # fmt: skip
    """`losses` gets each pixel's. With `shares`, of the divisor of a mean, both get only the sum of each item."""
    image = _Image(logits + team.row * image_step, classes, class_step, 1 if is_planar else pixel_step)
    all_losses, all_shares = Variable(team.full(0)), Variable(team.full(0))
    for tile in team.tiles():
        label, top = _labels(tile, target + team.row * team.columns, ignore_index, classes), image.largest(team, tile)
        total, picked, share, weights, gaps = (Variable(team.full(0)) for _ in range(5))
        for number in team.range(0, classes):
            below, of_class = image.load(tile, number) - top, 1 if weight is None else weight[number]
            total.value += exp(below)
            picked.value = where(label == number.to(I32), below, picked.value)
            share.value = where(label == number.to(I32), of_class, share.value)
            if smoothed:
                weights.value += of_class
                gaps.value -= below * of_class
        log_total = log(total.value)
        loss = (log_total - picked.value) * share.value
        if smoothed:
            on_all = fma(weights.value, log_total, gaps.value)
            loss = loss * (1 - smoothing) + on_all * (smoothing / classes.to(team.real))
        loss = where(label >= 0, loss, 0)
        if shares is None:
            tile.store(losses + team.row * team.columns, loss)
        else:
            all_losses.value += loss
            all_shares.value += share.value
    if shares is not None:
        item = team.row * ((team.columns + (SPAN - 1)) // SPAN) + team.first // SPAN
        sums = [team.reduce(each.value, operator.add) for each in (all_losses, all_shares)]
        with team.when(team.member() == 0):
            losses[item], shares[item] = sums


@kernel(grain=1024, cooperative=False, cuda_lanes=4)
def pixel_gradients(
    team: Team, is_planar: bool, smoothed: bool, for_each_pixel: bool, result: Pointer, scales: Pointer,
    logits: Pointer, image_step: Lanes, class_step: Lanes, pixel_step: Lanes, classes: Lanes, target: Pointer,
    ignore_index: Lanes, weight: Pointer | None, smoothing: Lanes,
) -> None:  # fmt: skip
    """`scales` is the gradient of each pixel's loss, or of all. `result` is dense, and may be the logits."""
    image = _Image(logits + team.row * image_step, classes, class_step, 1 if is_planar else pixel_step)
    result, first_pixel = result + team.row * team.columns * classes, team.row * team.columns
    for tile in team.tiles():
        label, top = _labels(tile, target + first_pixel, ignore_index, classes), image.largest(team, tile)
        total, share, weights = (Variable(team.full(0)) for _ in range(3))
        for number in team.range(0, classes):
            of_class = 1 if weight is None else weight[number]
            total.value += exp(image.load(tile, number) - top)
            share.value = where(label == number.to(I32), of_class, share.value)
            weights.value += of_class
        scale = where(label >= 0, tile.load(scales + first_pixel) if for_each_pixel else scales[0], team.full(0))
        mass = on_label = scale * share.value
        if smoothed:
            on_label, on_each = on_label * (1 - smoothing), scale * (smoothing / classes.to(team.real))
            mass = fma(on_each, weights.value, on_label)
        factor = mass / total.value
        for number in team.range(0, classes):
            value = exp(image.load(tile, number) - top) * factor
            if smoothed:
                value -= on_each if weight is None else on_each * weight[number]
            value = where(label == number.to(I32), value - on_label, value)
            if is_planar:
                tile.store(result + number * team.columns, value)
            else:
                tile.store(result + number, value, classes)
