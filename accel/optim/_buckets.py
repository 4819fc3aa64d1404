"""The tensors of a step, checked and sorted into chunk tables, so that one launch serves each device and dtype."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._host import tables
from .._kernels.chunks import CHUNK
from .._kernels.optimizers import Dtypes
from .._rules.optimizers import COUNTER, GRAD, PARAM, SCALES
from .._runtime import gate
from .._runtime.layout import is_expanded
from . import _packing
from ._shards import ParamTensors, Sharding, own_part, resharded, sharding_of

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

    def __init__(self, lists: TensorLists, squares: tuple[str, ...] = (), memory: bytearray | None = None) -> None:
        """`squares` is explained in `StepConfig`, and `memory` in `tables.partition`."""
        self.lists, self.squares = lists, squares
        self.chunk_tables: list[DeviceTable] = []
        self.sharding: Sharding | None = None
        self.wrappers: list[Tensor] = []  # the DTensors whose parts these parameters are
        rest: Sequence[int] = range(len(lists[PARAM])) if is_compiling() else self._fill_tables(memory)
        self.rest = [self.tensors_at(position) for position in rest]  # what no chunk table takes

    def tensors_at(self, position: int) -> ParamTensors:
        return {name: each[position] for name, each in self.lists.items()}

    def _fill_tables(self, memory: bytearray | None) -> list[int]:
        partners = [each for name, each in self.lists.items() if name != COUNTER]
        kinds = _kinds_of(tuple(self.lists), self.squares)
        found, rest = tables.partition(partners, kinds, CHUNK, counters=self.lists.get(COUNTER), memory=memory)
        for table in found:
            sample = self.tensors_at(table.members[0])
            backend: Any = gate.serves(sample[PARAM]) and gate.backend_of(sample[PARAM])
            if backend and not backend.is_capturing():
                rows, mean_chunk = backend.upload(table.rows[: table.count]), table.elements // table.chunks
                self.chunk_tables.append(DeviceTable(sample, rows, table.chunks, mean_chunk, backend.on_host))
            else:
                rest += table.members
        return sorted(rest)


@functools.cache
def _kinds_of(names: tuple[str, ...], squares: tuple[str, ...]) -> bytes:
    letters = {torch.int8: b"i", torch.uint8: b"u", torch.bfloat16: b"s"}
    partners = (name for name in names if name != COUNTER)
    return b"".join(
        letters[_packing.dtype_of(name, squares)] if _packing.is_packed(name) else b"f" for name in partners
    )


def buckets_of(per_param: list[ParamTensors], squares: tuple[str, ...] = ()) -> list[Bucket]:
    """For parameters whose state has the same names, and that have passed `check`."""
    by_sharding: dict[Sharding | None, list[ParamTensors]] = {}
    for tensors in per_param:
        by_sharding.setdefault(sharding_of(tensors[PARAM]), []).append(tensors)
    buckets = []
    for sharding, sharded in by_sharding.items():
        local = [_own_parts(tensors) for tensors in sharded]
        bucket = Bucket({name: [tensors[name] for tensors in local] for name in per_param[0]}, squares)
        if sharding is not None:
            bucket.sharding, bucket.wrappers = sharding, [tensors[PARAM] for tensors in sharded]
        buckets.append(bucket)
    return buckets


def _own_parts(tensors: ParamTensors) -> ParamTensors:
    """This rank's part of each. Floats that are placed unlike their parameter leave them all to DTensor's own ops."""
    sharding = sharding_of(tensors[PARAM])
    if sharding is None:
        return tensors
    grad: Any = tensors[GRAD]
    if sharding_of(grad) not in (sharding, None):  # such as a partial sum
        tensors = tensors | {GRAD: grad.redistribute(*sharding)}
    if any(map(_packing.is_packed, tensors)):
        return _packing.own_parts(tensors | {GRAD: resharded(tensors[GRAD], sharding)}, tensors[PARAM])
    if any(sharding_of(tensor) != sharding for name, tensor in tensors.items() if name != COUNTER):
        return tensors
    return {name: own_part(tensor) for name, tensor in tensors.items()}


def check(tensors: ParamTensors, refusal_of_sparse: str, label: str) -> None:
    """Raises what would otherwise come up in the middle of a step. `label` is a format for a tensor's name."""
    param = tensors[PARAM]
    if refusal_of_sparse and tensors[GRAD].layout != torch.strided:
        raise RuntimeError(refusal_of_sparse)
    for name, tensor in tensors.items():
        shape = tensor.shape if name.endswith(SCALES) else param.shape  # `_packing.check_forms` has seen to scales
        if name != COUNTER and (tensor.shape, tensor.device) != (shape, param.device):
            raise RuntimeError(
                f"{label.format(name)} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but its parameter has shape {tuple(param.shape)} on {param.device}"
            )
        if _packing.is_packed(name) and sharding_of(tensor) != _packing.sharding_for(name, param):
            raise RuntimeError(f"{label.format(name)} is not sharded as its parameter needs: use load_state_dict")
        if name != GRAD and tensor.layout == torch.strided and is_expanded(tensor):
            raise RuntimeError(f"{label.format(name)} is an expanded view, with strides {tensor.stride()}")
