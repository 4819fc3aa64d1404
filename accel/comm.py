"""Many tensors as few buffers, in one process. Values travel bit for bit.

Devices may be CPUs, as in `["cpu", "cpu"]`. Results are differentiable, except with `out=`. The results of one bucket
share a storage but not a version counter, so changing one in place leaves the others valid for backward.

Contiguous tensors are copied without the GIL on the CPU, and in one launch on CUDA. Any other layout, channels_last
included, costs one torch copy for each tensor.
"""

import typing as _typing

import torch as _torch

from ._comm import coalesce as _coalesce
from ._comm import sums as _sums
from ._runtime.scalars import plain as _plain

__all__ = [
    "all_reduce_coalesced",
    "broadcast_coalesced",
    "buckets",
    "flatten",
    "gather",
    "reduce_add",
    "reduce_add_coalesced",
    "unflatten",
    "unflatten_into",
]

_Tensors = _typing.Iterable[_torch.Tensor]
_Device = _torch.device | str | int


def flatten(tensors: _Tensors, out: _torch.Tensor | None = None) -> _torch.Tensor:
    """One 1-d tensor with the elements of all, each in its logical order. They share a dtype and a device.

    >>> accel.comm.flatten([torch.tensor([[1, 2], [3, 4]]).t(), torch.tensor(5)])
    tensor([1, 3, 2, 4, 5])
    """
    return _coalesce.flatten(_coalesce.as_list("tensors", tensors), out)


def unflatten(flat: _torch.Tensor, like: _Tensors) -> list[_torch.Tensor]:
    """Views of `flat`, in the shapes of the tensors in `like`. An empty piece is a new tensor.

    >>> accel.comm.unflatten(torch.arange(3), [torch.empty(1, 2), torch.empty(())])
    [tensor([[0, 1]]), tensor(2)]
    """
    return _coalesce.unflatten(flat, _coalesce.as_list("like", like))


def unflatten_into(flat: _torch.Tensor, tensors: _Tensors) -> None:
    """Copies `flat` back into the tensors. As with `copy_`, parameters need `torch.no_grad()`."""
    _coalesce.unflatten_into(flat, _coalesce.as_list("tensors", tensors))


def buckets(tensors: _Tensors, buffer_size: int = _coalesce.BUFFER_SIZE) -> list[list[int]]:
    """Lists of indices, each of one dtype and device and of at most `buffer_size` bytes.

    A tensor that is larger than that, or sparse, has a bucket of its own.

    >>> accel.comm.buckets([torch.ones(2), torch.arange(1), torch.ones(2), torch.ones(2)], buffer_size=16)
    [[0, 2], [1], [3]]
    """
    return _coalesce.buckets(_coalesce.as_list("tensors", tensors), buffer_size)


def broadcast_coalesced(
    tensors: _Tensors, devices: _typing.Iterable[_Device], buffer_size: int = _coalesce.BUFFER_SIZE
) -> list[list[_torch.Tensor]]:
    """For each device, a list of copies of the tensors, which share a device.

    As in torch, if the tensors are on the first device, its list holds the tensors themselves.
    """
    originals = _coalesce.as_list("tensors", tensors)
    if isinstance(_plain(devices), (_torch.device, str, int)):  # the compiler of torch 2.10 takes no union
        raise TypeError(f"devices must be a sequence of devices, not {devices!r}")
    places = [_device(f"devices[{index}]", device) for index, device in enumerate(devices)]
    if not places:
        raise ValueError("devices is empty")
    _coalesce.check_tensors("tensors", originals[:1])
    if originals and originals[0].device == places[0]:
        return [originals, *_sums.exchange([originals], places[1:], buffer_size, ["tensors"])]
    return _sums.exchange([originals], places, buffer_size, ["tensors"])


def reduce_add(inputs: _Tensors, destination: _Device | None = None) -> _torch.Tensor:
    """The sum of tensors of one shape and dtype, as a new tensor on `destination`.

    That is by default the current device for CUDA tensors, and otherwise the device of the first.
    """
    tensors = _some("inputs", inputs)
    _sums.check_column(tensors, _names("inputs", tensors))
    return _sums.sum_on(_destination(destination, tensors[0]), tensors)


def reduce_add_coalesced(
    inputs: _typing.Iterable[_Tensors], destination: _Device | None = None, buffer_size: int = _coalesce.BUFFER_SIZE
) -> tuple[_torch.Tensor, ...]:
    """`reduce_add` for each position in the lists of `inputs`, which has one list for each device.

    >>> accel.comm.reduce_add_coalesced([[torch.ones(2), torch.tensor(3)], [torch.ones(2), torch.tensor(4)]])
    (tensor([2., 2.]), tensor(7))
    """
    rows = _rows(inputs)
    device = _destination(destination, rows[0][0] if rows[0] else None)
    return tuple(_sums.exchange(rows, [device], buffer_size, _names("inputs", rows))[0])


def all_reduce_coalesced(inputs: _typing.Iterable[_Tensors]) -> list[list[_torch.Tensor]]:
    """Takes one list of tensors for each device, and returns for each a list of new tensors with the sums."""
    rows = _rows(inputs)
    devices = [row[0].device if row else _torch.device("cpu") for row in rows]
    return _sums.exchange(rows, devices, _coalesce.BUFFER_SIZE, _names("inputs", rows))


def gather(
    tensors: _Tensors, dim: int = 0, destination: _Device | None = None, *, out: _torch.Tensor | None = None
) -> _torch.Tensor:
    """The tensors joined along `dim`, in `out` or on `destination`, whose default is that of `reduce_add`."""
    parts = _some("tensors", tensors)
    _coalesce.check_tensors("tensors", parts)
    first = parts[0]
    dim = _coalesce.checked_dim(dim, first)
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    for index, part in enumerate(parts):
        if part.dim() != first.dim() or part.shape[:dim] != before or part.shape[dim + 1 :] != after:
            raise RuntimeError(
                f"tensors[{index}] has shape {tuple(part.shape)}, but tensors[0] has shape {tuple(first.shape)}: "
                f"they may differ only in dim {dim}"
            )
        if part.dtype != first.dtype:
            raise ValueError(f"tensors[{index}] is {part.dtype}, but tensors[0] is {first.dtype}")
    length = sum(part.shape[dim] for part in parts)
    _coalesce.check_size(max(length, sum(part.numel() for part in parts)), first)
    if out is None:
        device = _destination(destination, first)
        return _torch.cat([part.to(device) for part in parts], dim)
    _coalesce.check_tensor("out", out)
    if destination is not None:
        raise RuntimeError(f"destination must be None when out is given, but is {destination!r}")
    shape = (*before, length, *after)
    if out.shape != shape or out.dtype != first.dtype:
        raise RuntimeError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, but must be {first.dtype} of shape {shape}"
        )
    return _torch.cat([part.to(out.device) for part in parts], dim, out=out)


def _some(name: str, values: _typing.Iterable[_typing.Any]) -> list[_typing.Any]:
    found = _coalesce.as_list(name, values)
    if not found:
        raise ValueError(f"{name} is empty")
    return found


def _names(name: str, values: _typing.Sized) -> list[str]:
    return [f"{name}[{index}]" for index in range(len(values))]


def _rows(inputs: _typing.Iterable[_Tensors]) -> _sums.Rows:
    rows = [_coalesce.as_list(f"inputs[{index}]", row) for index, row in enumerate(_some("inputs", inputs))]
    for index, row in enumerate(rows):
        _coalesce.check_tensors(f"inputs[{index}]", row[:1])
    return rows


def _device(name: str, value: _Device) -> _torch.device:
    """The device as a tensor on it would name it. An int is a GPU, or the CPU if it is -1."""
    if not isinstance(value := _plain(value), (_torch.device, str, int)):
        raise TypeError(f"{name} must be a device, a string or an int, not {value!r}")
    if isinstance(value, int):
        value = "cpu" if value == -1 else f"cuda:{value}"
    try:
        return _torch.empty(0, device=value).device
    except (RuntimeError, AssertionError) as error:  # the latter from a build of torch without that device
        raise RuntimeError(f"{name} is {value!r}, which cannot be used: {error}") from None


def _destination(destination: _Device | None, first: _torch.Tensor | None) -> _torch.device:
    if destination is None:
        destination = "cpu" if first is None else "cuda" if first.is_cuda else first.device
    return _device("destination", destination)
