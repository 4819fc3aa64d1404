"""Telling whether a tensor that was computed again has the values of the first time, to rounding.

A fingerprint cannot, since it changes with any bit. A summary is a sample of the elements, which shows a change to
many of them, and sums over the rest, which show a large change to a few.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .fingerprints import in_order_of_memory

_OF_A_MASK = 0.3  # the tolerance: rounding may flip an element or two of the sample
_LENGTH = 251  # a prime, so that rows which change places change the sums


class TensorSummary(NamedTuple):
    parts: list[Tensor]  # the sample, and for floats the sums
    tolerance: float  # relative


def take(tensor: Tensor, precision: float) -> TensorSummary:
    """Of a tensor that was computed with rounding errors of that relative size."""
    is_discrete = not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1
    return TensorSummary(_parts_of(tensor), _OF_A_MASK if is_discrete else math.sqrt(precision))


def verify(tensor: Tensor, summary: TensorSummary, message: str) -> None:
    """Raises RuntimeError(message) if the tensor has other values. On a GPU, a device-side assertion fails instead."""
    found, expected = _parts_of(tensor), summary.parts
    if tensor.is_cpu and all(map(torch.equal, found, expected)):
        return
    if [part.shape for part in found] != [part.shape for part in expected]:
        raise RuntimeError(message)
    wide = torch.float64 if found[0].dtype == torch.float64 else torch.float32
    numbers = torch.stack([*found, *expected]).to(wide).nan_to_num_(0, 0, 0).unflatten(0, (2, -1))
    numbers[0] -= numbers[1]
    error, size = torch.linalg.vector_norm(numbers, dim=2)
    size[1:].clamp_(min=size[0] * math.sqrt(tensor.numel() / _LENGTH))  # the sums may have cancelled
    is_near = (error > summary.tolerance * size).any().logical_not()
    if not tensor.is_cpu:
        _torch.assert_on_device(is_near, message)
    elif not is_near:
        raise RuntimeError(message)


def precision_of(tensors: list[Tensor]) -> float:
    """The coarsest that a computation with these tensors may have had."""
    precision = max([_precision(tensor.dtype, tensor.is_cpu) for tensor in tensors], default=0)
    if _torch.any_autocast():
        precision = max(precision, _precision(torch.bfloat16, True))
    return precision


@functools.cache
def _precision(dtype: torch.dtype, is_cpu: bool) -> float:
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
        return 0
    may_be_tf32 = not is_cpu and dtype in (torch.float32, torch.complex64)
    return torch.finfo(torch.float16 if may_be_tf32 else dtype).eps


def _parts_of(tensor: Tensor) -> list[Tensor]:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    flat = tensor.detach() if tensor.is_contiguous() else in_order_of_memory(tensor)
    total = flat.numel()
    count = total // _LENGTH
    sample = flat.as_strided((min(total, _LENGTH),), (max(0, count - 1) | 1,)).clone()
    if not count or not flat.is_floating_point() or flat.itemsize == 1:
        return [sample]
    # In two halves, which may share a row. Else two threads would each read a part of every row, three times slower.
    halves = flat.as_strided((2, count - count // 2, _LENGTH), (count // 2 * _LENGTH, _LENGTH, 1))
    return [sample, halves.sum(1, dtype=flat.dtype).sum(0, dtype=flat.dtype)]  # but for the last few elements
