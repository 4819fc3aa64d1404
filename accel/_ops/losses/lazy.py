"""Lazy matrices, which compute a tile on demand: some of their rows, in a range of columns.

They never change. Sets of rows are numpy arrays, so that comparing them costs a GPU no synchronisation.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as TF
from torch import Tensor

from . import tile_sizes

Rows = np.ndarray  # of row numbers
RowMask = np.ndarray  # of a bool for each row
TileFunction = Callable[[slice], Tensor]  # from a range of columns to a tile, which nobody may write to


class Reader(Protocol):
    """How a matrix asks for the tiles of its inputs. Nothing is computed until all have asked."""

    def of(self, matrix: "LazyMatrix", rows: Rows) -> TileFunction: ...

    def of_product(self, product: "Product", rows: Rows) -> TileFunction: ...

    def beforehand(self, matrix: "LazyMatrix", rows: Rows, task: "Task") -> None:
        """Has `task` go through all the columns of these rows, before the first tile is asked for."""


class Task(Protocol):
    def __call__(self, rows: Rows, ranges: list[slice], read: TileFunction) -> None: ...


def selector(rows: Rows, device: torch.device) -> slice | Tensor:
    """An index that picks these rows, with no copy where they follow one another."""
    if (np.diff(rows) == 1).all():
        first = int(rows[0]) if len(rows) else 0
        return slice(first, first + len(rows))
    return torch.from_numpy(np.ascontiguousarray(rows)).to(device, non_blocking=True)


class LazyMatrix(abc.ABC):
    def __init__(
        self, count: int, width: int, dtype: torch.dtype, device: torch.device, inputs: Sequence["LazyMatrix"] = (),
        nonzero: RowMask | None = None,
    ) -> None:  # fmt: skip
        self.count, self.width, self.dtype, self.device, self.inputs = count, width, dtype, device, inputs
        self.nonzero = nonzero  # the other rows are known to be zero
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)
        self.is_smooth: bool = all(each.is_smooth for each in inputs)  # else a logit's last bit may flip a comparison
        # For each row, the block of a product that it reads, or -1. None if it reads no product.
        self.blocks: Rows | None = next((each.blocks for each in inputs if each.blocks is not None), None)

    @abc.abstractmethod
    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        """Does once what all tiles of these rows need."""

    def nonzero_mask(self) -> RowMask:
        return np.ones(self.count, bool) if self.nonzero is None else self.nonzero

    def nonzero_rows(self) -> Rows:
        return np.flatnonzero(self.nonzero_mask())

    def parts(self) -> set["LazyMatrix"]:
        """Itself, and all that it reads."""
        seen, waiting = {self}, [self]
        while waiting:
            new = set(waiting.pop().inputs) - seen
            seen |= new
            waiting += new
        return seen


class Product(LazyMatrix):
    """input @ weight.T + bias. A grid cuts it into blocks of rows, and those into windows of columns."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(len(input), len(weight), input.dtype, input.device)
        self.input, self.weight, self.bias = input, weight, bias
        self.block_height, self.window_width = tile_sizes.grid(self.count, self.width, self.device)
        self.blocks = np.arange(self.count) // self.block_height

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        return reader.of_product(self, rows)

    def check(self) -> None:
        """Is called once in each pass. Raises if it can no longer be computed."""

    def multiplier(self, rows: Rows) -> TileFunction:
        input, weight, bias = self.input[selector(rows, self.device)], self.weight, self.bias
        return lambda columns: TF.linear(input, weight[columns], None if bias is None else bias[columns])


class Dense(LazyMatrix):
    """A matrix that exists. One with a single row or column stands for its repeats."""

    def __init__(self, dense: Tensor, count: int, width: int) -> None:
        super().__init__(count, width, dense.dtype, dense.device)
        self.dense = dense

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        dense = self.dense
        chosen = selector(rows, self.device) if len(dense) > 1 else slice(None)

        def read(columns: slice) -> Tensor:
            part = dense[:, columns] if dense.shape[1] > 1 else dense
            return part[chosen].expand(len(rows), columns.stop - columns.start)

        return read


class Zeros(Dense):
    def __init__(self, count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(torch.zeros(1, 1, dtype=dtype, device=device), count, width)
        self.nonzero = np.zeros(count, bool)


class Mapped(LazyMatrix):
    """An elementwise function of others."""

    def __init__(
        self, compute: Callable[..., Tensor], inputs: Sequence[LazyMatrix], dtype: torch.dtype,
        nonzero: RowMask | None = None, is_smooth: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(inputs[0].count, inputs[0].width, dtype, inputs[0].device, inputs, nonzero)
        self.compute = compute
        self.is_smooth &= is_smooth

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        compute, functions = self.compute, [reader.of(each, rows) for each in self.inputs]
        return lambda columns: compute(*[read(columns) for read in functions])


class Cast(Mapped):
    def __init__(self, other: LazyMatrix, dtype: torch.dtype, device: torch.device) -> None:
        move = functools.partial(Tensor.to, dtype=dtype, device=device)
        super().__init__(move, [other], dtype, other.nonzero, is_smooth=dtype.is_floating_point)
        self.device = device


def cast(other: LazyMatrix, dtype: torch.dtype, device: torch.device | None = None) -> LazyMatrix:
    device = device or other.device
    return other if (dtype, device) == (other.dtype, other.device) else Cast(other, dtype, device)


class Submatrix(LazyMatrix):
    """Its element (i, j) is the other's (rows[i], first + j). It is zero where the row is -1 or the column outside."""

    def __init__(self, other: LazyMatrix, rows: Rows, first: int, width: int) -> None:
        nonzero = rows >= 0 if other.nonzero is None else (rows >= 0) & other.nonzero[rows]
        super().__init__(len(rows), width, other.dtype, other.device, (other,), None if nonzero.all() else nonzero)
        self.rows, self.first = rows, first
        self.blocks = None if other.blocks is None else np.where(rows >= 0, other.blocks[rows], -1)

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        (other,), theirs = self.inputs, self.rows[rows]
        inside = np.flatnonzero(theirs >= 0)
        read_other, places = reader.of(other, theirs[inside]) if len(inside) else None, selector(inside, self.device)

        def read(columns: slice) -> Tensor:
            start, stop = columns.start + self.first, columns.stop + self.first
            low, high = max(start, 0), min(stop, other.width)
            if read_other and len(inside) == len(rows) and (low, high) == (start, stop):
                return read_other(slice(low, high))
            tile = torch.zeros(len(rows), stop - start, dtype=self.dtype, device=self.device)
            if read_other and low < high:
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
        if self.blocks is not None:
            self.blocks = np.maximum.reduce([part.blocks for part in parts if part.blocks is not None])

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        owned = [(part, own) for part in self.inputs if len(own := np.flatnonzero(part.nonzero_mask()[rows]))]
        if owned and len(owned[0][1]) == len(rows):
            return reader.of(owned[0][0], rows)
        functions = [(selector(own, self.device), reader.of(part, rows[own])) for part, own in owned]

        def read(columns: slice) -> Tensor:
            tile = torch.zeros(len(rows), columns.stop - columns.start, dtype=self.dtype, device=self.device)
            for places, read_part in functions:
                tile[places] = read_part(columns)
            return tile

        return read


def overwritten(old: LazyMatrix, part: LazyMatrix, rows: Rows, first: int) -> LazyMatrix:
    """`old`, with `part` in these rows, from the column `first` on."""
    places = np.full(old.count, -1)
    places[rows] = np.arange(part.count)
    placed = submatrix(part, places, -first, old.width)
    if isinstance(old, Zeros) or (part.count, part.width) == (old.count, old.width):
        return placed
    if part.width == old.width:
        return DisjointSum([placed, submatrix(old, np.where(places < 0, np.arange(old.count), -1), 0, old.width)])
    everywhere = Dense(torch.ones(1, 1, dtype=torch.bool, device=old.device), part.count, part.width)
    is_written = submatrix(everywhere, places, -first, old.width)
    return Mapped(torch.where, [is_written, placed, old], old.dtype, placed.nonzero_mask() | old.nonzero_mask())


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

    def tile_function(self, rows: Rows, reader: Reader) -> TileFunction:
        chosen = selector(rows, self.device)
        index, values = self.index[chosen], self.values[chosen]

        def read(columns: slice) -> Tensor:
            places, inside = places_in(columns, index)
            tile = values.new_zeros(len(rows), columns.stop - columns.start)
            return tile.scatter_add_(1, places, values.masked_fill(~inside, 0))

        return read


def marked(index: Tensor, width: int) -> LazyMatrix:
    """True at the columns `index` of each row."""
    return Scattered(index, torch.ones_like(index, dtype=torch.bool), width)
