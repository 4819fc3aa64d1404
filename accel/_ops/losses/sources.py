"""Matrices that are never whole in memory. Each knows how to compute a tile: some of its rows, in a range of columns.

A source never changes. Sets of rows are numpy arrays, so that comparing them costs a GPU no synchronisation.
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
Reader = Callable[[slice], Tensor]  # from a range of columns to a tile, which nobody may write to
Shared = dict[tuple["Source", bytes], Reader]  # the readers of products, for one walk over the columns


def selector(rows: Rows, device: torch.device) -> slice | Tensor:
    """An index that picks these rows, with no copy where they follow one another."""
    if (np.diff(rows) == 1).all():
        first = int(rows[0]) if len(rows) else 0
        return slice(first, first + len(rows))
    return torch.from_numpy(np.ascontiguousarray(rows)).to(device)


class Source(abc.ABC):
    def __init__(
        self, count: int, width: int, dtype: torch.dtype, device: torch.device, inputs: Sequence["Source"] = (),
        live: RowMask | None = None,
    ) -> None:  # fmt: skip
        self.count, self.width, self.dtype, self.device, self.inputs = count, width, dtype, device, inputs
        self.live = live  # the other rows are known to be zero
        self.size: int = 1 + sum(each.size for each in inputs)  # how many sources one row reads

    @abc.abstractmethod
    def reader(self, rows: Rows, shared: Shared) -> Reader:
        """Does once what all tiles of these rows need."""

    def live_mask(self) -> RowMask:
        return np.ones(self.count, bool) if self.live is None else self.live

    def live_rows(self) -> Rows:
        return np.flatnonzero(self.live_mask())


class Product(Source):
    """input @ weight.T + bias"""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(len(input), len(weight), input.dtype, input.device)
        self.input, self.weight, self.bias = input, weight, bias

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        """A gradient may read the logits twice, as that of a soft cap does. Both get the same tile."""
        key = self, rows.tobytes()
        if key not in shared:
            shared[key] = _remembering_the_last(self.multiplier(rows))
        return shared[key]

    def multiplier(self, rows: Rows) -> Reader:
        input, weight, bias = self.input[selector(rows, self.device)], self.weight, self.bias
        return lambda columns: TF.linear(input, weight[columns], None if bias is None else bias[columns])


def _remembering_the_last(read: Reader) -> Reader:
    last: dict[tuple[int, int], Tensor] = {}

    def remembering(columns: slice) -> Tensor:
        key = columns.start, columns.stop
        if key not in last:
            last.clear()
            last[key] = read(columns)
        return last[key]

    return remembering


class Stored(Source):
    """A matrix that exists. One with a single row or column stands for its repeats."""

    def __init__(self, matrix: Tensor, count: int, width: int) -> None:
        super().__init__(count, width, matrix.dtype, matrix.device)
        self.matrix = matrix

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        matrix = self.matrix
        chosen = selector(rows, self.device) if len(matrix) > 1 else slice(None)

        def read(columns: slice) -> Tensor:
            part = matrix[:, columns] if matrix.shape[1] > 1 else matrix
            return part[chosen].expand(len(rows), columns.stop - columns.start)

        return read


class Mapped(Source):
    """An elementwise function of others."""

    def __init__(
        self, compute: Callable[..., Tensor], inputs: Sequence[Source], dtype: torch.dtype, live: RowMask | None = None
    ) -> None:
        super().__init__(inputs[0].count, inputs[0].width, dtype, inputs[0].device, inputs, live)
        self.compute = compute

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        readers = [each.reader(rows, shared) for each in self.inputs]
        return lambda columns: self.compute(*(read(columns) for read in readers))


class Window(Source):
    """Its element (i, j) is the other's (rows[i], first + j). It is zero where the row is -1 or the column outside."""

    def __init__(self, other: Source, rows: Rows, first: int, width: int) -> None:
        live = rows >= 0 if other.live is None else (rows >= 0) & other.live[rows]
        super().__init__(len(rows), width, other.dtype, other.device, (other,), None if live.all() else live)
        self.rows, self.first = rows, first

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        (other,), theirs = self.inputs, self.rows[rows]
        inside = np.flatnonzero(theirs >= 0)
        read_other, places = other.reader(theirs[inside], shared), selector(inside, self.device)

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


def window(other: Source, rows: Rows, first: int, width: int) -> Source:
    is_all = (first, width) == (0, other.width) and np.array_equal(rows, np.arange(other.count))
    return other if is_all else Window(other, rows, first, width)


class Joined(Source):
    """The sum of others, no two of which have a live row in common."""

    def __init__(self, parts: Sequence[Source]) -> None:
        parts = [each for part in parts for each in (part.inputs if isinstance(part, Joined) else [part])]
        first, live = parts[0], np.logical_or.reduce([part.live_mask() for part in parts])
        super().__init__(first.count, first.width, first.dtype, first.device, parts, live)
        self.size = 1 + max(part.size for part in parts)

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        owned = ((part, np.flatnonzero(part.live_mask()[rows])) for part in self.inputs)
        readers = [(selector(own, self.device), part.reader(rows[own], shared)) for part, own in owned if len(own)]

        def read(columns: slice) -> Tensor:
            tile = torch.zeros(len(rows), columns.stop - columns.start, dtype=self.dtype, device=self.device)
            for places, read_part in readers:
                tile[places] = read_part(columns)
            return tile

        return read


def places_in(columns: slice, index: Tensor) -> tuple[Tensor, Tensor]:
    """For column numbers: a place in a tile for each, and whether it really lies there."""
    places = index - columns.start
    clamped = places.clamp(0, columns.stop - columns.start - 1)
    return clamped, clamped == places


class Scattered(Source):
    """Zeros, with `values` added at the columns `index` of each row."""

    def __init__(self, index: Tensor, values: Tensor, width: int) -> None:
        super().__init__(len(index), width, values.dtype, values.device)
        self.index, self.values = index, values

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        chosen = selector(rows, self.device)
        index, values = self.index[chosen], self.values[chosen]

        def read(columns: slice) -> Tensor:
            places, inside = places_in(columns, index)
            tile = values.new_zeros(len(rows), columns.stop - columns.start)
            return tile.scatter_add_(1, places, torch.where(inside, values, 0))

        return read


class LossGradient(Source):
    """That of the logits, given the gradient `scales` of each row's loss; without labels, of its log-sum-exp."""

    def __init__(
        self, logits: Source, norms: Tensor, scales: Tensor, labels: Labels | None, live: RowMask | None
    ) -> None:
        super().__init__(logits.count, logits.width, logits.dtype, logits.device, (logits,), live)
        self.norms, self.scales, self.labels = norms, scales.expand(logits.count), labels

    def reader(self, rows: Rows, shared: Shared) -> Reader:
        chosen, read_logits = selector(rows, self.device), self.inputs[0].reader(rows, shared)
        labels = self.labels and self.labels._replace(target=self.labels.target[chosen])
        gradient = row_losses.Gradient(self.norms[chosen], self.scales[chosen], self.width, labels)
        return lambda columns: gradient.of(read_logits(columns), columns.start)
