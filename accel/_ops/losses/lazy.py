"""Lazy matrices, which compute a tile on demand: some of their rows, in a range of columns.

They never change. Sets of rows are numpy arrays, so that comparing them costs a GPU no synchronisation.
"""

import abc
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as TF
from torch import Tensor

from . import rows as row_losses
from .labels import Labels

Rows = np.ndarray  # of row numbers
RowMask = np.ndarray  # of a bool for each row
TileFunction = Callable[[slice], Tensor]  # from a range of columns to a tile, which nobody may write to
SharedTileFunctions = dict[tuple["LazyMatrix", bytes], TileFunction]  # those of products, for one pass over the columns


def selector(rows: Rows, device: torch.device) -> slice | Tensor:
    """An index that picks these rows, with no copy where they follow one another."""
    if (np.diff(rows) == 1).all():
        first = int(rows[0]) if len(rows) else 0
        return slice(first, first + len(rows))
    return torch.from_numpy(np.ascontiguousarray(rows)).to(device)


class LazyMatrix(abc.ABC):
    def __init__(
        self, count: int, width: int, dtype: torch.dtype, device: torch.device, inputs: Sequence["LazyMatrix"] = (),
        nonzero: RowMask | None = None,
    ) -> None:  # fmt: skip
        self.count, self.width, self.dtype, self.device, self.inputs = count, width, dtype, device, inputs
        self.nonzero = nonzero  # the other rows are known to be zero
        self.size: int = 1 + sum(each.size for each in inputs)  # how many lazy matrices one row reads

    @abc.abstractmethod
    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        """Does once what all tiles of these rows need."""

    def nonzero_mask(self) -> RowMask:
        return np.ones(self.count, bool) if self.nonzero is None else self.nonzero

    def nonzero_rows(self) -> Rows:
        return np.flatnonzero(self.nonzero_mask())


class Product(LazyMatrix):
    """input @ weight.T + bias"""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(len(input), len(weight), input.dtype, input.device)
        self.input, self.weight, self.bias = input, weight, bias

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        """A gradient may read the logits twice, as that of a soft cap does. Both get the same tile."""
        key = self, rows.tobytes()
        if key not in shared:
            shared[key] = _remembering_the_last(self.multiplier(rows))
        return shared[key]

    def multiplier(self, rows: Rows) -> TileFunction:
        input, weight, bias = self.input[selector(rows, self.device)], self.weight, self.bias
        return lambda columns: TF.linear(input, weight[columns], None if bias is None else bias[columns])


def _remembering_the_last(read: TileFunction) -> TileFunction:
    last: dict[tuple[int, int], Tensor] = {}

    def remembering(columns: slice) -> Tensor:
        key = columns.start, columns.stop
        if key not in last:
            last.clear()
            last[key] = read(columns)
        return last[key]

    return remembering


class Dense(LazyMatrix):
    """A matrix that exists. One with a single row or column stands for its repeats."""

    def __init__(self, dense: Tensor, count: int, width: int) -> None:
        super().__init__(count, width, dense.dtype, dense.device)
        self.dense = dense

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        dense = self.dense
        chosen = selector(rows, self.device) if len(dense) > 1 else slice(None)

        def read(columns: slice) -> Tensor:
            part = dense[:, columns] if dense.shape[1] > 1 else dense
            return part[chosen].expand(len(rows), columns.stop - columns.start)

        return read


class Mapped(LazyMatrix):
    """An elementwise function of others."""

    def __init__(
        self,
        compute: Callable[..., Tensor],
        inputs: Sequence[LazyMatrix],
        dtype: torch.dtype,
        nonzero: RowMask | None = None,
    ) -> None:
        super().__init__(inputs[0].count, inputs[0].width, dtype, inputs[0].device, inputs, nonzero)
        self.compute = compute

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        functions = [each.tile_function(rows, shared) for each in self.inputs]
        return lambda columns: self.compute(*(read(columns) for read in functions))


class Submatrix(LazyMatrix):
    """Its element (i, j) is the other's (rows[i], first + j). It is zero where the row is -1 or the column outside."""

    def __init__(self, other: LazyMatrix, rows: Rows, first: int, width: int) -> None:
        nonzero = rows >= 0 if other.nonzero is None else (rows >= 0) & other.nonzero[rows]
        super().__init__(len(rows), width, other.dtype, other.device, (other,), None if nonzero.all() else nonzero)
        self.rows, self.first = rows, first

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        (other,), theirs = self.inputs, self.rows[rows]
        inside = np.flatnonzero(theirs >= 0)
        read_other, places = other.tile_function(theirs[inside], shared), selector(inside, self.device)

        def read(columns: slice) -> Tensor:
            start, stop = columns.start + self.first, columns.stop + self.first
            low, high = max(start, 0), min(stop, other.width)
            if len(inside) == len(rows) and (low, high) == (start, stop):
                return read_other(slice(low, high))
            tile = torch.zeros(len(rows), stop - start, dtype=self.dtype, device=self.device)
            if len(inside) and low < high:
                tile[places, low - start : high - start] = read_other(slice(low, high))
            return tile

        return read


def submatrix(other: LazyMatrix, rows: Rows, first: int, width: int) -> LazyMatrix:
    is_all = (first, width) == (0, other.width) and np.array_equal(rows, np.arange(other.count))
    return other if is_all else Submatrix(other, rows, first, width)


class DisjointSum(LazyMatrix):
    """The sum of others, no two of which have a nonzero row in common."""

    def __init__(self, parts: Sequence[LazyMatrix]) -> None:
        parts = [each for part in parts for each in (part.inputs if isinstance(part, DisjointSum) else [part])]
        first, nonzero = parts[0], np.logical_or.reduce([part.nonzero_mask() for part in parts])
        super().__init__(first.count, first.width, first.dtype, first.device, parts, nonzero)
        self.size = 1 + max(part.size for part in parts)

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        owned = ((part, np.flatnonzero(part.nonzero_mask()[rows])) for part in self.inputs)
        functions = [
            (selector(own, self.device), part.tile_function(rows[own], shared)) for part, own in owned if len(own)
        ]

        def read(columns: slice) -> Tensor:
            tile = torch.zeros(len(rows), columns.stop - columns.start, dtype=self.dtype, device=self.device)
            for places, read_part in functions:
                tile[places] = read_part(columns)
            return tile

        return read


def places_in(columns: slice, index: Tensor) -> tuple[Tensor, Tensor]:
    """For column numbers: a place in a tile for each, and whether it really lies there."""
    places = index - columns.start
    clamped = places.clamp(0, columns.stop - columns.start - 1)
    return clamped, clamped == places


class Scattered(LazyMatrix):
    """Zeros, with `values` added at the columns `index` of each row."""

    def __init__(self, index: Tensor, values: Tensor, width: int) -> None:
        super().__init__(len(index), width, values.dtype, values.device)
        self.index, self.values = index, values

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        chosen = selector(rows, self.device)
        index, values = self.index[chosen], self.values[chosen]

        def read(columns: slice) -> Tensor:
            places, inside = places_in(columns, index)
            tile = values.new_zeros(len(rows), columns.stop - columns.start)
            return tile.scatter_add_(1, places, torch.where(inside, values, 0))

        return read


class LossGradient(LazyMatrix):
    """That of the logits, given the gradient `scales` of each row's loss; without labels, of its log-sum-exp."""

    def __init__(
        self, logits: LazyMatrix, norms: Tensor, scales: Tensor, labels: Labels | None, nonzero: RowMask | None
    ) -> None:
        super().__init__(logits.count, logits.width, logits.dtype, logits.device, (logits,), nonzero)
        self.norms, self.scales, self.labels = norms, scales.expand(logits.count), labels

    def tile_function(self, rows: Rows, shared: SharedTileFunctions) -> TileFunction:
        chosen, read_logits = selector(rows, self.device), self.inputs[0].tile_function(rows, shared)
        labels = self.labels and self.labels._replace(target=self.labels.target[chosen])
        gradient = row_losses.Gradient(self.norms[chosen], self.scales[chosen], self.width, labels)
        return lambda columns: gradient.of(read_logits(columns), columns.start)
