"""How a pass goes over a lazy matrix, so that it computes each product once.

A *sweep* reads some rows, from the first column to the last. Most passes are one sweep of all rows. But a tile of a
softmax needs its rows' norms first, and these take a sweep of their own. Such a pass goes by *blocks* of rows, and
keeps the product of one block for all of its sweeps.

A product of another shape may round differently. Where that matters, as in `logits >= logits.amax(-1, True)`, the pass
is *exact*: it computes each logit by the same call as every other exact pass does.
"""

import collections
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from . import tile_sizes
from .lazy import LazyMatrix, Mapped, Product, Rows, Task, TileFunction, selector

_MOST_KEPT = 0.4  # of the logits' size, for the blocks of all products together


class _ProductTiles:
    """Computes a product a window at a time, for all the rows that are asked of it."""

    def __init__(self, product: Product, is_exact: bool) -> None:
        self.product, self._is_exact = product, is_exact
        self.sweeps: set[object] = set()  # that read it
        self.window_width, self.keeps = product.window_width, False
        self.windows: dict[int, Tensor] = {}
        self._asked: list[Rows] = []

    def ask(self, rows: Rows) -> TileFunction:
        self._asked.append(rows)

        @functools.cache
        def chosen() -> slice | Tensor:
            return selector(np.searchsorted(self._rows, rows), self.product.device)

        return lambda columns: self._tile(columns)[chosen()]

    @functools.cached_property
    def _rows(self) -> Rows:
        return np.unique(np.concatenate(self._asked))

    @functools.cached_property
    def _multipliers(self) -> list[tuple[TileFunction, slice | Tensor]]:
        """Each with the rows that are wanted of its result."""
        product, height, rows = self.product, self.product.block_height, self._rows
        if not self._is_exact:
            return [(product.multiplier(rows), slice(None))]
        return [
            (
                product.multiplier(np.arange(block * height, min((block + 1) * height, product.count))),
                selector(rows[rows // height == block] - block * height, product.device),
            )
            for block in np.unique(rows // height)
        ]

    def _tile(self, columns: slice) -> Tensor:
        width, pieces = self.window_width, []
        starts = range(columns.start // width * width, columns.stop, width)
        if not self.keeps:
            self.windows = {start: window for start, window in self.windows.items() if start in starts}
        for start in starts:
            if start not in self.windows:
                window = slice(start, min(start + width, self.product.width))
                self.windows[start] = _joined([multiply(window)[rows] for multiply, rows in self._multipliers], 0)
            pieces.append(self.windows[start][:, max(columns.start - start, 0) : columns.stop - start])
        return _joined(pieces, 1)


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


class _Sweep:
    """Sets up one sweep. What an expression uses twice is computed once, and freed after its last use."""

    def __init__(self, block: "RowBlock") -> None:
        self._block, self._name = block, object()
        self._functions: dict[object, TileFunction] = {}
        self._uses: collections.Counter[object] = collections.Counter()
        self._shared: dict[object, tuple[Tensor, int]] = {}  # a tile, and how many uses it has left

    def of_result(self, matrix: LazyMatrix, rows: Rows) -> TileFunction:
        read, shared = self.of(matrix, rows), self._shared

        def read_and_forget(columns: slice) -> Tensor:
            tile = read(columns)
            shared.clear()  # a use in other columns has left its tile here
            return tile

        return read_and_forget

    def of(self, matrix: LazyMatrix, rows: Rows) -> TileFunction:
        key, uses, shared = (matrix, rows.tobytes()), self._uses, self._shared
        uses[key] += 1
        if key not in self._functions:
            self._functions[key] = matrix.tile_function(rows, self)
        compute = self._functions[key]

        def read(columns: slice) -> Tensor:
            place = key, columns.start, columns.stop
            tile, left = shared.pop(place) if place in shared else (compute(columns), uses[key])
            if left > 1:
                shared[place] = tile, left - 1
            return tile

        return read

    def of_product(self, product: Product, rows: Rows) -> TileFunction:
        products = self._block.products
        if product not in products:
            products[product] = _ProductTiles(product, self._block.is_exact)
        products[product].sweeps.add(self._name)
        return products[product].ask(rows)

    def beforehand(self, matrix: LazyMatrix, rows: Rows, task: Task) -> None:
        if (key := (task, rows.tobytes())) not in self._block.tasks:
            read = _Sweep(self._block).of_result(matrix, rows)  # first, as it adds the tasks that this one needs
            self._block.tasks[key] = lambda widths: task(rows, tile_sizes.ranges(matrix.width, *widths), read)


class RowBlock:
    """Some rows of a matrix. Making one computes nothing."""

    def __init__(self, matrix: LazyMatrix, rows: Rows, is_exact: bool) -> None:
        self.matrix, self.rows, self.is_exact = matrix, rows, is_exact
        self.products: dict[Product, _ProductTiles] = {}
        self.tasks: dict[object, Callable[[tuple[int, int]], None]] = {}  # each takes `_widths`
        self._read = _Sweep(self).of_result(matrix, rows)
        self._widths = matrix.width, matrix.width  # of a tile, and of a window

    def cut(self, step: int, keeps_products: bool) -> "RowBlock":
        """Into tiles of this width."""
        for tiles in self.products.values():
            tiles.keeps = keeps_products and len(tiles.sweeps) > 1
            tiles.window_width = tiles.product.window_width if self.is_exact else step
        self._widths = step, max((tiles.window_width for tiles in self.products.values()), default=step)
        return self

    @property
    def chosen(self) -> slice | Tensor:
        return selector(self.rows, self.matrix.device)

    @property
    def ranges(self) -> list[slice]:
        return tile_sizes.ranges(self.matrix.width, *self._widths)

    def run_tasks(self) -> None:
        for task in self.tasks.values():
            task(self._widths)

    def tiles(self) -> Iterator[Tensor]:
        """One for each of the `ranges`."""
        self.run_tasks()
        yield from map(self._read, self.ranges)
        for tiles in self.products.values():
            tiles.windows = {}


def blocks_of(
    matrix: LazyMatrix, rows: Rows, *, is_exact: bool = False, by_rows: bool | None = None
) -> Iterator[RowBlock]:
    """One pass over these rows. `by_rows` is True for low blocks, False for a single one, or None for the cheaper."""
    if not len(rows):
        return
    is_exact |= not matrix.is_smooth
    whole = RowBlock(matrix, rows, is_exact)
    for product in whole.products:
        product.check()
    largest = max(whole.products, key=lambda each: each.count * each.width, default=matrix)
    height, step = tile_sizes.grid(largest.count, largest.width, largest.device)
    sweeps = [len(tiles.sweeps) for tiles in whole.products.values() if len(tiles.sweeps) > 1]
    merges = bool(sweeps) and len(sweeps) * min(height, len(rows)) <= _MOST_KEPT * largest.count
    low_blocks = (RowBlock(matrix, part, is_exact).cut(step, merges) for part in _split(matrix, rows, height, is_exact))
    if by_rows or (by_rows is None and (merges or is_exact)):
        del whole
        yield from low_blocks
        return
    if merges and max(sweeps) > 2:  # the tasks at least can share their products
        for block in low_blocks:
            block.run_tasks()
        del block
        whole = RowBlock(matrix, rows, is_exact)
    has_temporaries = any(type(part) is Mapped for part in matrix.parts())  # besides casts
    fewest_tiles = tile_sizes.MANY_TILES if has_temporaries else tile_sizes.FEW_TILES
    yield whole.cut(tile_sizes.columns_in_a_tile(len(rows), matrix.width, fewest_tiles, matrix.device), False)


def _split(matrix: LazyMatrix, rows: Rows, height: int, is_exact: bool) -> Iterator[Rows]:
    """An exact pass computes whole blocks of the product, so its own blocks follow those."""
    groups = [rows]
    if is_exact and matrix.blocks is not None:
        rows = rows[np.argsort(matrix.blocks[rows], kind="stable")]
        groups = np.split(rows, np.flatnonzero(np.diff(matrix.blocks[rows])) + 1)
    for group in groups:
        yield from np.array_split(group, -(-len(group) // height))
