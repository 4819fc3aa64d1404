"""Sums lists of tensors and hands the sums to devices, a bucket at a time.

A broadcast has one list going in, and a reduction one coming out. The backward is the same exchange, reversed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._host import coalesce as host
from .._runtime import gate
from . import coalesce

Rows = list[list[Tensor]]  # one list for each device


def check_column(column: Sequence[Tensor], names: Sequence[str]) -> None:
    first = column[0]
    for name, tensor in zip(names, column, strict=True):
        coalesce.check_tensor(name, tensor)
        if tensor.shape != first.shape or tensor.dtype != first.dtype:
            raise ValueError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                f"but {names[0]} is {first.dtype} of shape {tuple(first.shape)}"
            )


def sum_on(device: torch.device, tensors: Sequence[Tensor], owned: bool = False) -> Tensor:
    """A new tensor; or, if they are `owned`, perhaps the first one, overwritten."""
    # torch adds sparse to dense, not dense to sparse.
    first, *others = [each for each in tensors if not each.is_sparse] + [each for each in tensors if each.is_sparse]
    narrow = len(others) > 1 and first.dtype in (torch.float16, torch.bfloat16)
    total = first.to(device, torch.float32 if narrow else first.dtype, copy=not owned and len(others) == 0)
    for other in others:
        total = total.add_(other.to(device)) if owned else total + other.to(device)
    return total.to(first.dtype)


def exchange(rows: Rows, devices: list[torch.device], buffer_size: float, names: Sequence[str]) -> Rows:
    """For each device, new tensors with the sums of the columns. `names` are those of the rows, for errors."""
    coalesce.check_buffer_size(buffer_size)
    width = len(rows[0])
    for name, row in zip(names, rows, strict=True):
        if len(row) != width:
            raise ValueError(f"{name} has {len(row)} tensors, but {names[0]} has {width}")
        coalesce.check_tensors(name, row[:1])
    singles = host.irregular(rows) if width and coalesce.unobserved() else list(range(width))
    for index in singles:
        check_column([row[index] for row in rows], [f"{name}[{index}]" for name in names])
        for name, row in zip(names, rows, strict=True):
            if row[index].device != row[0].device:
                raise ValueError(f"{name}[{index}] is on {row[index].device}, but {name}[0] is on {row[0].device}")
    if not devices:
        return []

    results: list[list[Any]] = [[None] * width for _ in devices]
    for index in singles:
        total = sum_on(devices[0], [row[index] for row in rows])
        for place, device in enumerate(devices):
            results[place][index] = total.to(device, copy=place > 0)
    if len(singles) < width:
        regular = sorted(set(range(width)).difference(singles))
        for bucket in coalesce.buckets([rows[0][index] for index in regular], buffer_size):
            members = [regular[position] for position in bucket]
            tensors = [row[index] for row in rows for index in members]
            run = _Exchange.apply if gate.wants_grad(*tensors) else _exchange_bucket
            outputs = iter(run(len(members), devices, buffer_size, *tensors))
            for result in results:
                for index in members:
                    result[index] = next(outputs)
    return results


def _rows_of(tensors: Sequence[Any], width: int) -> list[list[Any]]:
    return [list(tensors[start : start + width]) for start in range(0, len(tensors), width)]


def _exchange_bucket(width: int, devices: list[torch.device], _: float, *tensors: Tensor) -> tuple[Tensor, ...]:
    rows = _rows_of(tensors, width)
    total = sum_on(devices[0], [coalesce.flatten(row) for row in rows], owned=True)
    flats = [total.to(device, copy=place > 0) for place, device in enumerate(devices)]
    return tuple(piece for flat in flats for piece in host.carve(flat, rows[0], True))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, width: int, devices: list[torch.device], buffer_size: float, *tensors: Tensor) -> Any:
        ctx.call = width, devices, [tensor.device for tensor in tensors[::width]], buffer_size
        ctx.set_materialize_grads(False)
        outputs = _exchange_bucket(width, devices, buffer_size, *tensors)
        wanted = [any(ctx.needs_input_grad[3 + index :: width]) for index in range(width)]
        ctx.mark_non_differentiable(*[output for at, output in enumerate(outputs) if not wanted[at % width]])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        width, devices, sources, buffer_size = ctx.call
        # A tensor none of whose copies was used gets no gradient rather than zeros, which an optimizer would act on.
        samples = {at % width: grad for at, grad in enumerate(grads) if grad is not None}
        rows = [
            [torch.zeros_like(like, device=device) if row[at] is None else row[at] for at, like in samples.items()]
            for row, device in zip(_rows_of(grads, width), devices, strict=True)
        ]
        sums = [
            dict(zip(samples, row, strict=True)) for row in exchange(rows, sources, buffer_size, ["grad"] * len(rows))
        ]
        return None, None, None, *[row.get(index) for row in sums for index in range(width)]
