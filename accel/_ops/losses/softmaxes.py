"""Lazy matrices that need a number or two for each row first: softmaxes, and the gradients of losses.

Those numbers are lazy too. They are computed in the first pass that needs them, and then remembered.
"""

import functools
import weakref
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from . import rows as row_losses
from .labels import Labels, wide
from .lazy import Cast, LazyMatrix, Mapped, Reader, RowMask, Rows, Submatrix, TileFunction, selector

Reduction = Callable[[list[slice], Iterable[Tensor]], Tensor]  # from all tiles of some rows to their numbers


class _Remembered:
    """The numbers of those rows that have been reduced. It is also the task that reduces more."""

    def __init__(self, matrix: LazyMatrix, numbers: int, reduce: Reduction) -> None:
        with torch.inference_mode(False):
            self.values = torch.empty(matrix.count, numbers, dtype=wide(matrix.dtype), device=matrix.device)
        self.known, self._reduce = np.zeros(matrix.count, bool), reduce

    def __call__(self, rows: Rows, ranges: list[slice], read: TileFunction) -> None:
        self.add(rows, self._reduce(ranges, map(read, ranges)))

    def add(self, rows: Rows, values: Tensor) -> None:
        """What is known stays, so that a softmax has the same bits each time."""
        new, device = np.flatnonzero(~self.known[rows]), self.values.device
        self.values[selector(rows[new], device)] = values[selector(new, device)]
        self.known[rows] = True


class PerRow(LazyMatrix):
    """The numbers of the other's `rows`. They are its tile, whatever the columns."""

    def __init__(self, other: LazyMatrix, rows: Rows, remembered: _Remembered) -> None:
        super().__init__(len(rows), other.width, remembered.values.dtype, other.device, (other,))
        self.rows, self._remembered = rows, remembered
        self.blocks = None if other.blocks is None else other.blocks[rows]

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        theirs = self.rows[rows]
        if len(missing := np.unique(theirs[~self._remembered.known[theirs]])):
            reader.beforehand(self.inputs[0], missing, self._remembered)
        values = functools.cache(lambda: self.values(rows))
        return lambda _: values()

    def values(self, rows: Rows) -> Tensor:
        """Of rows that a pass has gone over."""
        return self._remembered.values[selector(self.rows[rows], self.device)]

    def remember(self, rows: Rows, values: Tensor) -> None:
        self._remembered.add(self.rows[rows], values)


def dtype_of_sums(dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if dtype.is_floating_point else torch.int64


def summed(tiles: Iterable[Tensor]) -> Tensor:
    """A column, in float32, float64 or int64."""
    sums = (tile.sum(1, True, dtype=dtype_of_sums(tile.dtype)) for tile in tiles)
    return functools.reduce(Tensor.add_, sums)


def sums_of(matrix: LazyMatrix) -> PerRow:
    remembered = _Remembered(matrix, 1, lambda _, tiles: summed(tiles).to(wide(matrix.dtype)))
    return PerRow(matrix, np.arange(matrix.count), remembered)


_norms: weakref.WeakKeyDictionary[LazyMatrix, _Remembered] = weakref.WeakKeyDictionary()


def _normed(ranges: list[slice], tiles: Iterable[Tensor]) -> Tensor:
    return row_losses.summarise(ranges, tiles, None).norms


def norms_of(logits: LazyMatrix) -> PerRow:
    """Each row's largest logit, and the rest of its log-sum-exp. Slices and float32 copies share them."""
    rows = np.arange(logits.count)
    while _has_the_rows_of_its_input(logits):
        rows, logits = logits.rows[rows] if isinstance(logits, Submatrix) else rows, logits.inputs[0]
    if logits not in _norms:
        _norms[logits] = _Remembered(logits, 2, _normed)
    return PerRow(logits, rows, _norms[logits])


def _has_the_rows_of_its_input(matrix: LazyMatrix) -> bool:
    if isinstance(matrix, Submatrix):
        return (matrix.first, matrix.width) == (0, matrix.inputs[0].width) and bool((matrix.rows >= 0).all())
    if not isinstance(matrix, Cast):
        return False
    (other,) = matrix.inputs
    is_widened = other.dtype in (torch.bfloat16, torch.float16) and matrix.dtype == torch.float32
    return is_widened and matrix.device == other.device


def softmax(logits: LazyMatrix) -> LazyMatrix:
    """It is the gradient of the log-sum-exp, so that kernel serves."""
    one, width = torch.ones((), dtype=wide(logits.dtype), device=logits.device), logits.width

    def compute(tile: Tensor, norms: Tensor) -> Tensor:
        return row_losses.Gradient(norms, one, width, None).of(tile)

    return Mapped(compute, [logits, norms_of(logits)], logits.dtype)


def log_softmax(logits: LazyMatrix) -> LazyMatrix:
    def compute(tile: Tensor, norms: Tensor) -> Tensor:
        return (tile - norms[:, :1]).sub_(norms[:, 1:]).to(tile.dtype)

    return Mapped(compute, [logits, norms_of(logits)], logits.dtype)


def softmax_backward(grad: LazyMatrix, output: LazyMatrix) -> LazyMatrix:
    real = wide(output.dtype)
    sums = sums_of(Mapped(lambda grad, output: grad.to(real) * output, [grad, output], real))

    def compute(grad: Tensor, output: Tensor, sums: Tensor) -> Tensor:
        return (grad - sums).mul_(output).to(output.dtype)

    return Mapped(compute, [grad, output, sums], output.dtype, grad.nonzero)


def log_softmax_backward(grad: LazyMatrix, output: LazyMatrix) -> LazyMatrix:
    def compute(grad: Tensor, output: Tensor, sums: Tensor) -> Tensor:
        return torch.addcmul(grad, output.to(sums.dtype).exp(), sums, value=-1).to(output.dtype)

    return Mapped(compute, [grad, output, sums_of(grad)], output.dtype, grad.nonzero)


class LossGradient(LazyMatrix):
    """That of the logits, given the gradient `scales` of each row's loss; without labels, of its log-sum-exp."""

    def __init__(
        self, logits: LazyMatrix, norms: Tensor, scales: Tensor, labels: Labels | None, nonzero: RowMask | None
    ) -> None:
        super().__init__(logits.count, logits.width, logits.dtype, logits.device, (logits,), nonzero)
        self.norms, self.scales, self.labels = norms, scales.expand(logits.count), labels

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        chosen, read_logits = selector(rows, self.device), reader.of(self.inputs[0], rows)
        labels = self.labels and self.labels.of_rows(chosen)
        gradient = row_losses.Gradient(self.norms[chosen], self.scales[chosen], self.width, labels)
        return lambda columns: gradient.of(read_logits(columns), columns.start)
