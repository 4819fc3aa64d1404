"""Noticing that a tensor has changed where its version does not say so, as after a write through `.data`.

A fingerprint is a 64-bit hash of the elements' bits, in the order of their memory. A change within one element of up
to four bytes always shows, and so does that of any one bit; any other is missed about once in 2^32 times. Shape,
strides and dtype are not hashed, so compare only fingerprints of one layout on one device.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._host import hashes, views
from .._host.launch import Launcher, backends, thread_count
from .._kernels.checksums import checksum
from .._lanes.kernel import SPAN
from . import gate
from .layout import Dims, walk

Fingerprint = int | Tensor  # on a GPU it stays there, as reading it would synchronise

_CPU_TILE = 256  # bytes. At 512, the keys no longer fit the registers of AVX2, which costs 8%
_GATHERED_LANES = 32
_MOST_WARPS = 16384  # more than a GPU runs at once
_ROW = 1021  # words. It is odd, so that a bit which flips in each word of a row changes the row's sum
_ODD = -0x61C8864680B583EB  # 2^64 over the golden ratio

# Totals for the host that are not in use, each with a view to read it by. Making one costs more than a small hash.
_idle: list[tuple[Tensor, memoryview]] = []


def take(tensor: Tensor) -> Fingerprint:
    """The fingerprint of a strided tensor of any dtype."""
    if (small := hashes.of_small(tensor)) is not None:
        return small
    # Not the whole gate: no transform needs to see a read that has no derivative, and backward may run under one.
    memory = views.memory_of(tensor)
    if memory is None:
        return _take_unusual(tensor)
    device, address, itemsize, length, dense = memory
    if itemsize > 8:
        return take(torch.view_as_real(tensor.detach()))
    if not gate.has_kernels(device):
        return _take_by_torch(tensor)
    launch, rows, length, numbers = (_launcher(itemsize), 1, length, (1,)) if dense else _strided(tensor)
    if not backends[device].on_host:
        with _torch.outside_transforms():
            total = torch.zeros((), dtype=torch.int64, device=tensor.device)
        teams = min(_MOST_WARPS, rows * ((length + SPAN - 1) // SPAN))
        launch(teams, rows * length // teams, total, address, teams, rows, length, *numbers)
        return total
    try:
        total, cell = spare = _idle.pop()
    except IndexError:
        total, cell = spare = _host_total()
    cell[0], teams = 0, thread_count()
    launch(teams, rows * length // teams or 1, total, address, teams, rows, length, *numbers)
    found = cell[0]
    _idle.append(spare)
    return found


def verify(tensor: Tensor, fingerprint: Fingerprint, message: str) -> None:
    """Raises RuntimeError(message) if the tensor has changed. On a GPU, a device-side assertion fails instead."""
    found = take(tensor)
    if type(found) is int and type(fingerprint) is int:
        if found != fingerprint:
            raise RuntimeError(message)
    elif isinstance(found, Tensor) and isinstance(fingerprint, Tensor) and found.device == fingerprint.device:
        _torch.assert_on_device(found == fingerprint, message)
    else:  # it was moved or emptied
        raise RuntimeError(message)


def _take_unusual(tensor: Tensor) -> Fingerprint:
    if tensor.numel() == 0:
        return 0
    if tensor.is_conj() or tensor.is_neg():
        return take(tensor.detach().resolve_conj().resolve_neg())
    if tensor.device.type != "meta" and _torch.has_storage(tensor) and tensor.untyped_storage().nbytes():
        return _take_by_torch(tensor)
    raise RuntimeError("a fingerprint needs an ordinary strided tensor with memory: was its storage freed?")


def _take_by_torch(tensor: Tensor) -> Fingerprint:
    """Where no kernel runs. It hashes the sums of the rows and columns of the words, which take no temporary."""
    with _torch.outside_transforms():
        octets = in_order_of_memory(tensor).view(torch.uint8)
        octets = octets.clone() if octets.storage_offset() % 8 else octets
        whole = len(octets) - len(octets) % (8 * _ROW)
        words = octets[:whole].view(torch.int64).view(-1, _ROW)
        sums = torch.cat([words.sum(0), words.sum(1), octets[whole:]])
        sums = (sums + torch.arange(len(sums), device=sums.device)) * _ODD
        total = ((sums ^ (sums >> 32)) * _ODD).sum()
    return int(total) if total.is_cpu else total


def in_order_of_memory(tensor: Tensor) -> Tensor:
    """Its elements as a vector: a view, unless it has gaps. What an expanded dim repeats is there once."""
    strides = tensor.stride()
    dims = sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim])
    once = tensor.detach().as_strided([tensor.shape[dim] for dim in dims], [strides[dim] for dim in dims])
    return once.contiguous().as_strided((once.numel(),), (1,))


def _host_total() -> tuple[Tensor, memoryview]:
    array = np.zeros(1, np.int64)
    with _torch.outside_transforms():
        return torch.from_numpy(array), array.data


@functools.cache
def _launcher(itemsize: int, dims: int = 0, step: int = 1) -> Launcher:
    lanes = _CPU_TILE // itemsize if step == 1 else _GATHERED_LANES
    return checksum(itemsize, dims, step, cpu_lanes=lanes, cuda_lanes=16 // itemsize)


def _strided(tensor: Tensor) -> tuple[Launcher, int, int, Dims]:
    """The kernel, the rows, their length and the kernel's `numbers`. What an expanded dim repeats is read once."""
    strides = tensor.stride()
    shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True))
    way = walk(((shape, strides),))
    return _launcher(tensor.itemsize, way.dims, way.steps[0]), way.rows, way.columns, way.numbers
