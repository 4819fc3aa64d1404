"""Telling whether a tensor that was computed again has the values of the first time, to rounding.

A fingerprint cannot, since it changes with any bit. A summary is a sample of the elements, which shows a change to
many of them, and sums over all of them, which show a large change to a few.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .fingerprints import in_order_of_memory

_LENGTH = 251  # a prime, so that rows which change places change the sums


class Summary(NamedTuple):
    numbers: Tensor  # the sample, and for floats a second row with the sums
    tolerance: float  # relative


def take(tensor: Tensor, precision: float) -> Summary:
    """Of a tensor that was computed with rounding errors of that relative size."""
    return Summary(_numbers_of(tensor), math.sqrt(precision))


def verify(tensor: Tensor, summary: Summary, message: str) -> None:
    """Raises RuntimeError(message) if the tensor has other values. On a GPU, a device-side assertion fails instead."""
    found = _numbers_of(tensor)
    if found.shape != summary.numbers.shape:
        raise RuntimeError(message)
    error, size = torch.linalg.vector_norm(torch.stack([found - summary.numbers, summary.numbers]), dim=2)
    differs = error > summary.tolerance * torch.maximum(size, size[0])  # the sums may have cancelled
    if not differs.is_cpu:
        _torch.assert_on_device(differs.any().logical_not(), message)
    elif differs.any():
        raise RuntimeError(message)


def precision_of(tensors: list[Tensor]) -> float:
    """The coarsest that a computation with these tensors may have had."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    for tensor in tensors:
        dtypes.add(_torch.autocast_dtype(tensor.device) or torch.float64)
        if not tensor.is_cpu and tensor.dtype in (torch.float32, torch.complex64):
            dtypes.add(torch.float16)  # TF32 has as many digits
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1), default=0)


def _numbers_of(tensor: Tensor) -> Tensor:
    flat = in_order_of_memory(tensor.resolve_conj())
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    wide = torch.float64 if flat.dtype == torch.float64 else torch.float32
    count = len(flat) // _LENGTH
    rows = [flat[:: max(0, count - 1) | 1][:_LENGTH]]
    if count and flat.is_floating_point() and flat.itemsize > 1:
        sums = flat[: count * _LENGTH].view(count, _LENGTH).sum(0)
        rows.append((sums + flat[-_LENGTH:]) / math.sqrt(count))
    with _torch.outside_autocast():
        return torch.stack([row.to(wide) for row in rows]).nan_to_num_(0, 0, 0)
