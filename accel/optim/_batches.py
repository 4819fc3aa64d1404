"""The tensors of a step, checked and sorted into tables, so that one launch serves each device and dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._host import tables
from .._kernels.chunks import CHUNK
from .._kernels.optimizers import Dtypes
from .._rules.optimizers import COUNTER, GRAD, PARAM
from .._runtime import gate
from .._runtime.layout import is_expanded
from ._shards import Row, Sharding, own_row, sharding_of

Columns = dict[str, list[Tensor]]  # parameters, gradients, any state, and last any counters


class DeviceTable(NamedTuple):
    """A chunk table that kernels can walk."""

    sample: Row  # the first row; all have its device and dtypes
    rows: Tensor
    chunks: int
    mean_chunk: int
    on_host: bool

    @property
    def dtypes(self) -> Dtypes:
        return tuple((name, tensor.dtype) for name, tensor in self.sample.items())


class Batch:
    """Rows with the same columns. It holds addresses, so it serves one step only."""

    def __init__(self, columns: Columns, memory: bytearray | None = None) -> None:
        """`memory` is explained in `tables.partition`."""
        self.columns = columns
        self.tables: list[DeviceTable] = []
        self.sharding: Sharding | None = None
        self.wrappers: list[Tensor] = []  # the DTensors whose parts these parameters are
        rest: Sequence[int] = range(len(columns[PARAM])) if is_compiling() else self._fill_tables(memory)
        self.rest = [self.row(position) for position in rest]  # what no table takes

    def row(self, position: int) -> Row:
        return {name: column[position] for name, column in self.columns.items()}

    def _fill_tables(self, memory: bytearray | None) -> list[int]:
        tensors = [column for name, column in self.columns.items() if name != COUNTER]
        found, rest = tables.partition(tensors, CHUNK, counters=self.columns.get(COUNTER), memory=memory)
        for table in found:
            sample = self.row(table.members[0])
            backend: Any = gate.serves(sample[PARAM]) and gate.backend_of(sample[PARAM])
            if backend and not backend.is_capturing():
                rows, mean_chunk = backend.upload(table.rows[: table.count]), table.elements // table.chunks
                self.tables.append(DeviceTable(sample, rows, table.chunks, mean_chunk, backend.on_host))
            else:
                rest += table.members
        return sorted(rest)


def batches_of(rows: list[Row]) -> list[Batch]:
    """For rows with the same columns, which have passed `check`."""
    by_sharding: dict[Sharding | None, list[Row]] = {}
    for row in rows:
        by_sharding.setdefault(sharding_of(row[PARAM]), []).append(row)
    batches = []
    for sharding, whole_rows in by_sharding.items():
        own_rows = [own_row(row) for row in whole_rows]
        batch = Batch({name: [row[name] for row in own_rows] for name in rows[0]})
        if sharding is not None:
            batch.sharding, batch.wrappers = sharding, [row[PARAM] for row in whole_rows]
        batches.append(batch)
    return batches


def check(row: Row, refusal_of_sparse: str, label: str) -> None:
    """Raises what would otherwise come up in the middle of a step. `label` names a tensor, given its column."""
    param = row[PARAM]
    if refusal_of_sparse and row[GRAD].layout != torch.strided:
        raise RuntimeError(refusal_of_sparse)
    for name, tensor in row.items():
        if name != COUNTER and (tensor.shape, tensor.device) != (param.shape, param.device):
            raise RuntimeError(
                f"{label.format(name)} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but its parameter has shape {tuple(param.shape)} on {param.device}"
            )
        if name != GRAD and tensor.layout == torch.strided and is_expanded(tensor):
            raise RuntimeError(f"{label.format(name)} is an expanded view, with strides {tensor.stride()}")
