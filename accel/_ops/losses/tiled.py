"""What one pass over the tiles of a lazy matrix computes. Those that hand out single logits are exact: see `blocks`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from . import rows as row_losses
from . import softmaxes
from .blocks import RowBlock, blocks_of
from .labels import Labels, wide
from .lazy import LazyMatrix, Product, RowMask, places_in


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """A pass may start anywhere in a user's program, and must compute the same there."""
    with _torch.outside_torch_function(), _torch.outside_autocast(), _torch.outside_transforms(), torch.no_grad():
        yield


def _zeros(matrix: LazyMatrix, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros(shape, dtype=dtype or matrix.dtype, device=matrix.device)


def _empty_rows(matrix: LazyMatrix, count: int) -> Tensor:
    return views.prefer_huge_pages(torch.empty(count, matrix.width, dtype=matrix.dtype, device=matrix.device))


def _fill(dense: Tensor, rows: slice | Tensor, block: RowBlock) -> None:
    for columns, tile in zip(block.ranges, block.tiles(), strict=True):
        dense[rows, columns] = tile


@_plainly()
def materialize(matrix: LazyMatrix) -> Tensor:
    dense = _empty_rows(matrix, matrix.count)
    for block in blocks_of(matrix, np.arange(matrix.count), is_exact=True):
        _fill(dense, block.chosen, block)
    return dense


@_plainly()
def of_whole_rows(matrix: LazyMatrix, reduce: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """What `reduce` gives for the matrix. It gets a few rows at a time, so it can be torch's own op, ties and all."""
    results: list[Tensor] = []
    dense = _empty_rows(matrix, 0)
    for block in blocks_of(matrix, np.arange(matrix.count), is_exact=True, by_rows=True):
        if len(dense) < (height := len(block.rows)):
            del dense
            dense = _empty_rows(matrix, height)
        _fill(dense, slice(height), block)
        parts = reduce(dense[:height])
        results = results or [part.new_empty(matrix.count, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[block.chosen] = part
    return results


def _summary(
    logits: LazyMatrix, blocks: Iterable[RowBlock], summarise: Callable[[RowBlock], row_losses.Summary]
) -> row_losses.Summary:
    """Rows that are in no block get zeros."""
    shapes = (logits.count, 2), (logits.count,), (logits.count,)
    summary = row_losses.Summary(*(_zeros(logits, *shape, dtype=wide(logits.dtype)) for shape in shapes))
    for block in blocks:
        for result, part in zip(summary, summarise(block), strict=True):
            result[block.chosen] = part
    return summary


@_plainly()
def summarise(logits: LazyMatrix, labels: Labels, counted: RowMask | None) -> row_losses.Summary:
    """Only the rows that are `counted` are computed."""

    def of_block(block: RowBlock) -> row_losses.Summary:
        found = row_losses.summarise(block.ranges, block.tiles(), labels.of_rows(block.chosen))
        if counted is not None:  # else the kernel may have skipped some
            softmaxes.norms_of(logits).remember(block.rows, found.norms)
        return found

    rows = np.arange(logits.count) if counted is None else np.flatnonzero(counted)
    return _summary(logits, blocks_of(logits, rows), of_block)


@_plainly()
def norms(logits: LazyMatrix) -> Tensor:
    """It takes no pass where an earlier one has left them."""
    per_row, rows = softmaxes.norms_of(logits), np.arange(logits.count)
    for block in blocks_of(per_row, rows):
        block.run_tasks()
    return per_row.values(rows).clone()


@_plainly()
def row_sums(matrix: LazyMatrix) -> Tensor:
    """In float32, float64 or int64."""
    total = _zeros(matrix, matrix.count, 1, dtype=softmaxes.dtype_of_sums(matrix.dtype))
    for block in blocks_of(matrix, matrix.nonzero_rows()):
        total[block.chosen] = softmaxes.summed(block.tiles())
    return total


@_plainly()
def column_sums(matrix: LazyMatrix) -> Tensor:
    """In float32, float64 or int64."""
    total = _zeros(matrix, matrix.width, dtype=softmaxes.dtype_of_sums(matrix.dtype))
    for block in blocks_of(matrix, matrix.nonzero_rows()):
        for columns, tile in zip(block.ranges, block.tiles(), strict=True):
            total[columns] += tile.sum(0, dtype=total.dtype)
    return total


@_plainly()
def gather(matrix: LazyMatrix, index: Tensor) -> Tensor:
    """It finds the norms on its way, for a twentieth of the time: `logsumexp` often follows."""
    found, norms = _zeros(matrix, *index.shape), softmaxes.norms_of(matrix)

    def gathering(block: RowBlock) -> Iterator[Tensor]:
        chosen = block.chosen
        wanted, so_far = index[chosen], found[chosen]
        for columns, tile in zip(block.ranges, block.tiles(), strict=True):
            places, inside = places_in(columns, wanted)
            so_far = torch.where(inside, tile.gather(1, places), so_far)
            yield tile
        found[chosen] = so_far

    for block in blocks_of(matrix, np.arange(matrix.count), is_exact=True):
        norms.remember(block.rows, row_losses.summarise(block.ranges, gathering(block), None).norms)
    return found


class LinearGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def _zeros_to_add_to(like: Tensor, count: int) -> Tensor:
    """Rows of its width. A few of them lie transposed, for which MKL's product takes a fifth less time."""
    width = like.shape[1]
    return like.new_zeros(width, count).t() if count < width and like.is_cpu else like.new_zeros(count, width)


class _LinearSums:
    """Adds up the gradients of `input @ weight.T + bias`. Each of the two is needed only for that of the other."""

    def __init__(self, grad: LazyMatrix, input: Tensor | None, weight: Tensor | None, has_bias: bool) -> None:
        self._input, self._weight, self._dtype, self._is_first = input, weight, grad.dtype, True
        real = wide(grad.dtype)
        self._of_input = None if weight is None else _zeros(grad, grad.count, weight.shape[1], dtype=real)
        self._of_weight = (
            None if input is None else views.prefer_huge_pages(input.new_empty(grad.width, input.shape[1]))
        )
        self._of_bias = _zeros(grad, grad.width, dtype=real) if has_bias else None

    def add(self, block: RowBlock, tiles: Iterator[Tensor]) -> None:
        """Those of the gradient of this block."""
        chosen, weight = block.chosen, self._weight
        input = None if self._input is None else self._input[chosen]
        of_input = None if self._of_input is None else _zeros_to_add_to(self._of_input, len(block.rows))
        for columns in block.ranges:
            tile = next(tiles)
            if weight is not None and of_input is not None:
                if tile.dtype == of_input.dtype:
                    torch.addmm(of_input, tile, weight[columns], out=of_input)
                else:
                    of_input += tile @ weight[columns]
            if input is not None and self._of_weight is not None:
                rows = self._of_weight[columns]
                torch.addmm(rows, tile.t(), input, beta=0 if self._is_first else 1, out=rows)
            if self._of_bias is not None:
                self._of_bias[columns] += tile.sum(0, dtype=self._of_bias.dtype)
            del tile  # before the next is made
        if self._of_input is not None and of_input is not None:
            self._of_input[chosen] = of_input
        self._is_first = False

    def gradients(self) -> LinearGradients:
        if self._is_first and self._of_weight is not None:
            self._of_weight.zero_()
        sums = self._of_input, self._of_weight, self._of_bias
        return LinearGradients(*(None if each is None else each.to(self._dtype) for each in sums))


def can_add_up_blocks(dtype: torch.dtype, has_weight_gradient: bool) -> bool:
    """A weight's gradient in a half type must come from a single block, so that it is rounded once."""
    return dtype == wide(dtype) or not has_weight_gradient


@_plainly()
def linear_backward(grad: LazyMatrix, input: Tensor | None, weight: Tensor | None, has_bias: bool) -> LinearGradients:
    sums, by_rows = _LinearSums(grad, input, weight, has_bias), can_add_up_blocks(grad.dtype, input is not None)
    for block in blocks_of(grad, grad.nonzero_rows(), by_rows=None if by_rows else False):
        sums.add(block, block.tiles())
    return sums.gradients()


@_plainly()
def summarise_with_gradients(
    logits: Product, labels: Labels, counted: RowMask, input: Tensor | None, weight: Tensor | None, has_bias: bool
) -> tuple[row_losses.Summary, LinearGradients]:
    """The losses, and the gradients of their sum, from one product."""
    sums, one = _LinearSums(logits, input, weight, has_bias), _zeros(logits, dtype=wide(logits.dtype)) + 1

    def of_block(block: RowBlock) -> row_losses.Summary:
        tiles, of_rows = list(block.tiles()), labels.of_rows(block.chosen)
        found = row_losses.summarise(block.ranges, tiles, of_rows)
        gradient = row_losses.Gradient(found.norms, one, logits.width, of_rows)
        sums.add(block, (gradient.of(tile, at.start, out=tile) for tile, at in zip(tiles, block.ranges, strict=True)))
        return found

    return _summary(logits, blocks_of(logits, np.flatnonzero(counted), by_rows=True), of_block), sums.gradients()


def linear_backward_by_torch(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, has_bias: bool
) -> LinearGradients:
    """The same for a whole gradient, in ops that can be differentiated and batched."""
    with _torch.outside_autocast():
        return LinearGradients(
            None if weight is None else grad @ weight,
            None if input is None else grad.t() @ input,
            grad.sum(0) if has_bias else None,
        )
