"""What one pass over the tiles of a lazy matrix computes.

A tile has all the rows that matter, and a range of the columns. So each row of a weight's gradient comes from one
product, and is rounded once; tiles of rows would need a float32 copy of that gradient to add up in.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._host.launch import backends
from . import rows as row_losses
from .labels import Labels, wide
from .lazy import LazyMatrix, RowMask, Rows, places_in, selector

# Elements in a tile. On two cores, four times as many gain under 5%. The figure for a GPU is a guess, large enough to
# hide the launches.
_TILE_ON_HOST, _TILE_ON_GPU = 1 << 19, 1 << 26
_FEWEST_COLUMNS = 256
_FEWEST_TILES = 16  # so that the few tiles that are alive at once are a small part of a small matrix too
_ALIGNMENT = 32  # of a tile's first column, for vector loads and tensor cores


def _ranges(matrix: LazyMatrix, row_count: int) -> list[slice]:
    on_host = backends[-1 if matrix.device.type == "cpu" else matrix.device.index].on_host
    fitting = max((_TILE_ON_HOST if on_host else _TILE_ON_GPU) // row_count, _FEWEST_COLUMNS)
    step = max(min(fitting, matrix.width // _FEWEST_TILES) // _ALIGNMENT, 1) * _ALIGNMENT
    return [slice(start, min(start + step, matrix.width)) for start in range(0, matrix.width, step)]


def _tiles(matrix: LazyMatrix, rows: Rows) -> Iterator[tuple[slice, Tensor]]:
    read = matrix.tile_function(rows, {})
    return ((columns, read(columns)) for columns in _ranges(matrix, len(rows)))


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """A pass may start anywhere in a user's program, and must compute the same there."""
    with _torch.outside_torch_function(), _torch.outside_autocast(), _torch.outside_transforms(), torch.no_grad():
        yield


def _zeros(matrix: LazyMatrix, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros(shape, dtype=dtype or matrix.dtype, device=matrix.device)


def _among_zeros(part: Tensor, rows: Rows, count: int) -> Tensor:
    if len(rows) == count:
        return part
    result = part.new_zeros(count, *part.shape[1:])
    result[selector(rows, part.device)] = part
    return result


@_plainly()
def materialize(matrix: LazyMatrix) -> Tensor:
    dense = views.prefer_huge_pages(torch.empty(matrix.count, matrix.width, dtype=matrix.dtype, device=matrix.device))
    for columns, tile in _tiles(matrix, np.arange(matrix.count)):
        dense[:, columns] = tile
    return dense


@_plainly()
def summarise(logits: LazyMatrix, labels: Labels | None, counted: RowMask | None = None) -> row_losses.Summary:
    """Only the rows that are `counted` are computed."""
    rows = np.arange(logits.count) if counted is None else np.flatnonzero(counted)
    if not len(rows):
        shapes = (logits.count, 2), (logits.count,), (logits.count,)
        return row_losses.Summary(*(_zeros(logits, *shape, dtype=wide(logits.dtype)) for shape in shapes))
    if labels is not None:
        labels = labels._replace(target=labels.target[selector(rows, logits.device)])
    ranges = _ranges(logits, len(rows))
    summary = row_losses.summarise(ranges, map(logits.tile_function(rows, {}), ranges), labels)
    return row_losses.Summary(*(_among_zeros(part, rows, logits.count) for part in summary))


@_plainly()
def row_sums(matrix: LazyMatrix) -> Tensor:
    """In float32 or float64."""
    rows = matrix.nonzero_rows()
    total = _zeros(matrix, len(rows), dtype=wide(matrix.dtype))
    for _, tile in _tiles(matrix, rows) if len(rows) else ():
        total += tile.sum(1, dtype=total.dtype)
    return _among_zeros(total, rows, matrix.count)


@_plainly()
def column_sums(matrix: LazyMatrix) -> Tensor:
    """In float32 or float64."""
    rows, total = matrix.nonzero_rows(), _zeros(matrix, matrix.width, dtype=wide(matrix.dtype))
    for columns, tile in _tiles(matrix, rows) if len(rows) else ():
        total[columns] = tile.sum(0, dtype=total.dtype)
    return total


@_plainly()
def gather(matrix: LazyMatrix, index: Tensor) -> Tensor:
    found = _zeros(matrix, *index.shape)
    for columns, tile in _tiles(matrix, np.arange(matrix.count)):
        places, inside = places_in(columns, index)
        found = torch.where(inside, tile.gather(1, places), found)
    return found


@_plainly()
def argmax(matrix: LazyMatrix) -> Tensor:
    largest, places = [], []
    for columns, tile in _tiles(matrix, np.arange(matrix.count)):
        best = tile.max(1, keepdim=True)
        largest.append(best.values)
        places.append(best.indices + columns.start)
    return torch.cat(places, 1).gather(1, torch.cat(largest, 1).argmax(1, keepdim=True)).squeeze(1)


class LinearGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@_plainly()
def linear_backward(grad: LazyMatrix, input: Tensor | None, weight: Tensor | None, has_bias: bool) -> LinearGradients:
    """The gradients of `input @ weight.T + bias`. Each of the two is needed only for that of the other."""
    rows = grad.nonzero_rows()
    of_input = None if weight is None else _zeros(grad, len(rows), weight.shape[1], dtype=wide(grad.dtype))
    of_bias, of_weight = _zeros(grad, grad.width) if has_bias else None, None
    if input is not None:
        input = input[selector(rows, grad.device)]
        of_weight = views.prefer_huge_pages(input.new_empty(grad.width, input.shape[1]))
        if not len(rows):
            of_weight.zero_()
    for columns, tile in _tiles(grad, rows) if len(rows) else ():
        if weight is not None and of_input is not None:
            if of_input.dtype == tile.dtype:
                of_input.addmm_(tile, weight[columns])
            else:
                of_input += tile @ weight[columns]
        if input is not None and of_weight is not None:
            torch.mm(tile.t(), input, out=of_weight[columns])
        if of_bias is not None:
            of_bias[columns] = tile.sum(0)
        del tile  # before the next is made
    if of_input is not None:
        of_input = _among_zeros(of_input.to(grad.dtype), rows, grad.count)
    return LinearGradients(of_input, of_weight, of_bias)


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
