"""The SGD step over many tensors: one launch for each device and dtype, and slower ways for the rest."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._host import tables, views
from .._kernels import chunks
from .._rules import sgd as rules
from .._runtime import gate
from .._runtime.layout import Layout

_GRADS = 1


class Batch:
    """Tensors to step together, checked and sorted into tables. It holds addresses, so it serves one step only.

    The columns are parameters, gradients and, as `parts` says, momentum buffers and master weights.
    """

    def __init__(self, columns: list[list[Tensor]], parts: tuple[bool, bool], memory: bytearray | None = None) -> None:
        self.columns, self.parts = columns, parts
        everything = range(len(columns[0]))
        self.tables, self.rest = (
            ([], list(everything)) if is_compiling() else tables.partition(columns, chunks.CHUNK, memory)
        )
        names = ["grads", *["momentum_buffers"] * parts[0], *["master_weights"] * parts[1]]
        for row in self.rest:  # a table takes only rows that match
            param = columns[0][row]
            for name, column in zip(names, columns[1:], strict=True):
                if (column[row].shape, column[row].device) != (param.shape, param.device):
                    raise RuntimeError(
                        f"{name}[{row}] has shape {tuple(column[row].shape)} on {column[row].device}, "
                        f"but its parameter has shape {tuple(param.shape)} on {param.device}"
                    )


@dataclass
class Step:
    """The settings of one step. Those that are tensors are read on their device."""

    lr: float | Tensor
    weight_decay: float | Tensor
    momentum: float
    dampening: float
    nesterov: bool
    maximize: bool
    grad_scale: Tensor | None
    found_inf: Tensor | None

    @property
    def options(self) -> rules.Options:
        decays = isinstance(self.weight_decay, Tensor) or self.weight_decay != 0
        return rules.Options(bool(decays), bool(self.nesterov), bool(self.maximize))

    def run(self, batch: Batch, first: bool | Tensor) -> None:
        """The caller has turned gradients off."""
        rest, parts = batch.rest, batch.parts
        if not is_compiling():
            rest = self._launch(batch, first)
            if rest and (shards := _local_shards([[column[row] for row in rest] for column in batch.columns])):
                self.run(Batch(shards, parts), first)
                rest = []
            for position, column in enumerate(batch.columns):
                if position != _GRADS or self.grad_scale is not None:
                    _torch.bump_versions(column)
        for row in rest:
            tensors = [column[row] for column in batch.columns]
            if tensors[0].numel() and not self._launch_on_copies(tensors, parts, first):
                self._with_torch(tensors, parts, first)

    def _launch(self, batch: Batch, first: bool | Tensor) -> list[int]:
        """Returns the rows that it left."""
        columns, parts, rest = batch.columns, batch.parts, list(batch.rest)
        for table in batch.tables:
            sample = [column[table.members[0]] for column in columns]
            if not gate.serves(sample[0]) or (backend := gate.backend_of(sample[0])).is_capturing():
                rest += table.members
                continue
            dtypes = tuple(tensor.dtype for tensor in sample)
            real = torch.promote_types(dtypes[0], torch.float32)
            first_there, scale, found_inf, *numbers = (
                _for_kernel(value, sample[0].device, real, backend.on_host)
                for value in (first, self.grad_scale, self.found_inf, *self._numbers())
            )
            if isinstance(found_inf, float):
                if found_inf:
                    continue
                found_inf = None
            rows = backend.upload(table.rows[: table.count])
            launch = chunks.sgd(self.options, dtypes, *parts, dtype=dtypes[0])
            mean_chunk = table.elements // table.chunks
            launch(table.chunks, mean_chunk, rows, table.count, first_there, scale, found_inf, *numbers)
        return sorted(rest)

    def _numbers(self) -> tuple[Any, ...]:
        return self.lr, self.weight_decay, self.momentum, 1 - self.dampening

    def _launch_on_copies(self, tensors: list[Tensor], parts: tuple[bool, bool], first: bool | Tensor) -> bool:
        """For a strided parameter, or a gradient in another layout."""
        if not gate.serves_all(*tensors):
            return False
        like = tensors[0] if views.dense(tensors[0]) else tensors[0].contiguous()
        copies = [
            each if views.alike(like, each) else Layout.of(like).empty(each.dtype).copy_(each) for each in tensors
        ]
        if self._launch(Batch([[copy] for copy in copies], parts), first):
            return False
        for column, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
            if copy is not tensor and (column != _GRADS or self.grad_scale is not None):
                tensor.copy_(copy)
        return True

    def _with_torch(self, tensors: list[Tensor], parts: tuple[bool, bool], first: Any) -> None:
        param, grad, *state = tensors
        if self.found_inf is not None and self.found_inf.item():
            return
        if self.grad_scale is not None:
            grad.div_(self.grad_scale.to(grad.device).reshape(()))
        wide = torch.promote_types(param.dtype, torch.float32)
        value = param.to(wide)
        if parts[1]:
            value = rules.precise(value, state[-1], param.dtype)
        lr, *numbers = [
            each.to(param.device).reshape(()) if isinstance(each, Tensor) else each for each in self._numbers()
        ]
        buffer = state[0].to(wide) if parts[0] else None
        direction, buffer = rules.direction(self.options, value, grad.to(wide), buffer, bool(first), *numbers)
        if parts[0]:
            state[0].copy_(buffer.coalesce() if buffer.is_sparse else buffer)
        if parts[1]:
            param.copy_(state[-1].copy_(value - direction * lr))
        else:
            param.sub_(direction * lr)  # in place, so that a sparse gradient touches only its rows


def _for_kernel(value: Any, device: torch.device, dtype: torch.dtype, on_host: bool) -> Tensor | float | None:
    """A setting as a float if it can be read without waiting for a GPU, else as a tensor beside the parameters."""
    if isinstance(value, Tensor) and not on_host and (not value.is_cpu or value.device == device):
        return value.to(device, dtype, non_blocking=True)
    return None if value is None else float(value)


def _local_shards(columns: list[list[Any]]) -> list[list[Tensor]] | None:
    """This rank's part of DTensors, if each row is placed in one way."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return None
    for param, *others in zip(*columns, strict=True):
        if not all(
            isinstance(each, module.DTensor) and each.placements == param.placements for each in (param, *others)
        ):
            return None
    return [[tensor.to_local() for tensor in column] for column in columns]
