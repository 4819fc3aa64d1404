"""The loss of each row of logits, and its gradient. Without labels, they are those of the log-sum-exp."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import losses as kernels
from ..._lanes.kernel import SPAN
from .labels import Labels, wide


class Summary(NamedTuple):
    """For each row, in float32 or float64."""

    norms: Tensor  # the largest logit, and the log of the sum of exp(logit - largest)
    losses: Tensor
    shares: Tensor  # of the divisor of a mean


def _pieces_in(columns: slice) -> int:
    return -((columns.start - columns.stop) // SPAN)


def _with_dense_rows(tile: Tensor) -> Tensor:
    return tile if tile.stride(1) == 1 else tile.contiguous()


def _for_kernels(labels: Labels | None) -> tuple[tuple[Tensor | None, int, Tensor | None], float]:
    if labels is None:
        return (None, 0, None), 0.0
    return (labels.target, labels.ignore_index, labels.weight), labels.smoothing


def summarise(ranges: Sequence[slice], tiles: Iterable[Tensor], labels: Labels | None) -> Summary:
    """`tiles` are the logits in these ranges of columns, which cover all classes. Only one is needed at a time."""
    (of_labels, smoothing), classes = _for_kernels(labels), ranges[-1].stop
    pieces, done = sum(map(_pieces_in, ranges)), 0
    for columns, tile in zip(ranges, map(_with_dense_rows, tiles), strict=True):
        if not done:
            count = len(tile)
            picked = tile.new_empty(count, dtype=wide(tile.dtype))
            summaries = picked.new_empty(count, kernels.fields_of_a_piece(smoothing > 0), pieces)
        kernels.summarise(smoothing > 0)(
            *tile.shape, summaries, pieces, done, picked, tile, tile.stride(0), columns.start, classes, *of_labels
        )
        done += _pieces_in(columns)
    summary = Summary(picked.new_empty(count, 2), picked.new_empty(count), picked.new_empty(count))
    kernels.finish(smoothing > 0)(count, pieces, *summary, summaries, picked, classes, *of_labels, smoothing)
    return summary


class Gradient:
    """Turns tiles of logits into tiles of their gradient. `scales` is that of each row's loss, or of all."""

    def __init__(self, norms: Tensor, scales: Tensor, classes: int, labels: Labels | None) -> None:
        self._of_rows = norms.contiguous(), scales, scales.stride(0) if scales.dim() else 0
        (target, ignore_index, weight), self._smoothing = _for_kernels(labels)
        weight_sum = weight.sum(dtype=norms.dtype) if weight is not None and self._smoothing else None
        self._of_labels = classes, target, ignore_index, weight, weight_sum, self._smoothing

    def of(self, tile: Tensor, first_class: int = 0, out: Tensor | None = None) -> Tensor:
        """`out` is contiguous, and may be the tile."""
        tile, result = _with_dense_rows(tile), tile.new_empty(tile.shape) if out is None else out
        kernels.gradient(self._smoothing > 0)(
            *tile.shape, result, *self._of_rows, tile, tile.stride(0), first_class, *self._of_labels
        )
        return result


def gradient_by_torch(logits: Tensor, scales: Tensor, labels: Labels | None) -> Tensor:
    """The same for a whole matrix, in ops that can be differentiated and batched. It is float32 or float64."""
    probabilities, scales = logits.softmax(1, dtype=wide(logits.dtype)), scales.unsqueeze(-1)
    if labels is None:
        return probabilities * scales
    classes, target = logits.shape[1], labels.target.unsqueeze(1)
    is_label = torch.arange(classes, device=target.device) == target
    wanted = is_label.to(probabilities.dtype) * (1 - labels.smoothing) + labels.smoothing / classes
    if labels.weight is not None:
        wanted = wanted * labels.weight
    counted = labels.counted().unsqueeze(1)
    return (probabilities * wanted.sum(1, keepdim=True) - wanted) * torch.where(counted, scales, 0)


def scales_from(grad: Tensor, divisor: Tensor | None) -> Tensor:
    """The gradient of each row's loss, or one number for all, from that of the result."""
    scales = grad.to(wide(grad.dtype))
    return (scales.reshape(-1) if scales.dim() else scales) if divisor is None else scales / divisor
