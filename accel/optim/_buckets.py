"""The tensors of a step, checked and sorted into chunk tables, so that one launch serves each device and dtype."""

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
from ._shards import ParamTensors, Sharding, own_parts, sharding_of

TensorLists = dict[str, list[Tensor]]  # parameters, gradients, any state, and last any counters


class DeviceTable(NamedTuple):
    """A chunk table that kernels can walk."""

    sample: ParamTensors  # those of its first parameter; all have their device and dtypes
    rows: Tensor
    chunks: int
    mean_chunk: int
    on_host: bool

    @property
    def dtypes(self) -> Dtypes:
        return tuple((name, tensor.dtype) for name, tensor in self.sample.items())


class Bucket:
    """Parameters whose state has the same names. It holds addresses, so it serves one step only."""

    def __init__(self, lists: TensorLists, memory: bytearray | None = None) -> None:
        """`memory` is explained in `tables.partition`."""
        self.lists = lists
        self.chunk_tables: list[DeviceTable] = []
        self.sharding: Sharding | None = None
        self.wrappers: list[Tensor] = []  # the DTensors whose parts these parameters are
        rest: Sequence[int] = range(len(lists[PARAM])) if is_compiling() else self._fill_tables(memory)
        self.rest = [self.tensors_at(position) for position in rest]  # what no chunk table takes

    def tensors_at(self, position: int) -> ParamTensors:
        return {name: each[position] for name, each in self.lists.items()}

    def _fill_tables(self, memory: bytearray | None) -> list[int]:
        partners = [each for name, each in self.lists.items() if name != COUNTER]
        found, rest = tables.partition(partners, CHUNK, counters=self.lists.get(COUNTER), memory=memory)
        for table in found:
            sample = self.tensors_at(table.members[0])
            backend: Any = gate.serves(sample[PARAM]) and gate.backend_of(sample[PARAM])
            if backend and not backend.is_capturing():
                rows, mean_chunk = backend.upload(table.rows[: table.count]), table.elements // table.chunks
                self.chunk_tables.append(DeviceTable(sample, rows, table.chunks, mean_chunk, backend.on_host))
            else:
                rest += table.members
        return sorted(rest)


def buckets_of(per_param: list[ParamTensors]) -> list[Bucket]:
    """For parameters whose state has the same names, and that have passed `check`."""
    by_sharding: dict[Sharding | None, list[ParamTensors]] = {}
    for tensors in per_param:
        by_sharding.setdefault(sharding_of(tensors[PARAM]), []).append(tensors)
    buckets = []
    for sharding, sharded in by_sharding.items():
        local = [own_parts(tensors) for tensors in sharded]
        bucket = Bucket({name: [tensors[name] for tensors in local] for name in per_param[0]})
        if sharding is not None:
            bucket.sharding, bucket.wrappers = sharding, [tensors[PARAM] for tensors in sharded]
        buckets.append(bucket)
    return buckets


def check(tensors: ParamTensors, refusal_of_sparse: str, label: str) -> None:
    """Raises what would otherwise come up in the middle of a step. `label` is a format for a tensor's name."""
    param = tensors[PARAM]
    if refusal_of_sparse and tensors[GRAD].layout != torch.strided:
        raise RuntimeError(refusal_of_sparse)
    for name, tensor in tensors.items():
        if name != COUNTER and (tensor.shape, tensor.device) != (param.shape, param.device):
            raise RuntimeError(
                f"{label.format(name)} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but its parameter has shape {tuple(param.shape)} on {param.device}"
            )
        if name != GRAD and tensor.layout == torch.strided and is_expanded(tensor):
            raise RuntimeError(f"{label.format(name)} is an expanded view, with strides {tensor.stride()}")
