"""Shapes and strides: the layout that torch would give a result, and the cheapest walk over strided operands."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._host import views

Dims = tuple[int, ...]
Geometry = tuple[Dims, Dims]  # shape and strides


class Layout(NamedTuple):
    """A dense tensor, without its values."""

    shape: Dims
    strides: Dims
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def like(cls, tensor: Tensor) -> "Layout":
        """The tensor's own if it is dense, and otherwise one with its dims in the same order."""
        return cls.of(tensor) if views.dense(tensor) else cls.of_result(tensor.dtype, tensor)

    @classmethod
    def contiguous(cls, shape: Dims, dtype: torch.dtype, device: torch.device) -> "Layout":
        return cls(shape, strides_in_order(shape, range(len(shape))[::-1]), dtype, device)

    @classmethod
    def of_result(cls, dtype: torch.dtype, *operands: Tensor) -> "Layout":
        """That of an elementwise result in torch. Shapes that do not broadcast raise."""
        return cls(*_broadcast(tuple((each.shape, each.stride()) for each in operands)), dtype, operands[0].device)

    def empty(self, dtype: torch.dtype | None = None) -> Tensor:
        fresh = torch.empty_strided(self.shape, self.strides, dtype=dtype or self.dtype, device=self.device)
        return views.prefer_huge_pages(fresh)

    def holding(self, tensor: Tensor) -> Tensor:
        """The tensor if it has this layout, else a copy that does."""
        if tensor.stride() == self.strides and tensor.shape == self.shape and tensor.dtype == self.dtype:
            return tensor
        return self.empty().copy_(tensor)


def common_dtype(*operands: Tensor) -> torch.dtype:
    """torch's promotion among float tensors: those without dims count only if all are such."""
    dtypes = [operand.dtype for operand in operands if operand.dim()] or [operand.dtype for operand in operands]
    return functools.reduce(torch.promote_types, dtypes)


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def may_overlap(tensor: Tensor) -> bool:
    """Whether two of its elements might share memory. Slices of a dense tensor never do."""
    if views.dense(tensor):
        return False
    extent = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += (size - 1) * stride
    return False


def expanded_strides(geometry: Geometry, shape: Dims) -> Dims:
    own_shape, strides = geometry
    kept = (0 if size == 1 else stride for size, stride in zip(own_shape, strides, strict=True))
    return (*[0] * (len(shape) - len(own_shape)), *kept)


def strides_in_order(shape: Sequence[int], innermost_first: Sequence[int]) -> Dims:
    strides, covered = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], covered = covered, covered * shape[dim]
    return tuple(strides)


def order_of(strides: Dims) -> list[int]:
    """The dims, innermost first."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim], -dim))


@functools.lru_cache(maxsize=1024)
def _broadcast(operands: tuple[Geometry, ...]) -> Geometry:
    """Follows TensorIterator, for dims of size 1 too: a later convolution reads its memory format off their strides."""
    ghosts = [torch.empty_strided(*operand, device="meta") for operand in operands]
    shape = tuple(torch.broadcast_tensors(*ghosts)[0].shape)
    order = list(reversed(range(len(shape))))
    if all(ghost.shape == shape for ghost in ghosts):
        if all(ghost.is_contiguous() for ghost in ghosts):
            return shape, strides_in_order(shape, order)
        if all(ghost.is_contiguous(memory_format=torch.channels_last) for ghost in ghosts):
            return shape, strides_in_order(shape, (1, 3, 2, 0))
        if len(set(operands)) == 1 and _is_dense(*operands[0]):
            return shape, operands[0][1]
    votes = [[0] * (len(shape) - len(sizes)) for sizes, _ in operands]
    for vote, (sizes, strides) in zip(votes, operands, strict=True):
        vote += [stride * (size == full) for size, stride, full in zip(sizes, strides, shape[len(vote) :], strict=True)]

    def verdict(inner: int, outer: int) -> int:
        """Positive to swap the dims. The first operand that tells them apart decides."""
        for strides in votes:
            found = strides[inner] - strides[outer] or int(shape[inner] > shape[outer])
            if found and strides[inner] and strides[outer]:
                return found
        return 0

    for position in range(1, len(order)):  # an insertion sort, as the verdicts need not be transitive
        moving = position
        for earlier in reversed(range(position)):
            if (found := verdict(order[earlier], order[moving])) > 0:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif found < 0:
                break
    return shape, strides_in_order(shape, order)


def _is_dense(shape: Dims, strides: Dims) -> bool:
    packed = strides_in_order(shape, order_of(strides))
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, packed, strict=True))


class Walk(NamedTuple):
    """The arguments of the strided kernel."""

    rows: int
    columns: int
    dims: int
    steps: Dims
    numbers: Dims


@functools.lru_cache(maxsize=1024)
def walk(operands: tuple[Geometry, ...]) -> Walk:
    """Follows the first operand's memory, and joins the dims that are adjacent in all operands."""
    shape = operands[0][0]
    strides = [expanded_strides(operand, shape) for operand in operands]
    sizes: list[int] = []
    columns: list[list[int]] = []  # for each joined dim, every operand's stride
    for dim in order_of(strides[0]):
        here = [each[dim] for each in strides]
        if sizes and here == [stride * sizes[-1] for stride in columns[-1]]:
            sizes[-1] *= shape[dim]
        elif shape[dim] != 1:
            sizes.append(shape[dim])
            columns.append(here)
    if not sizes:
        sizes, columns = [1], [[1] * len(operands)]
    steps = tuple(stride if stride in (0, 1) else -1 for stride in columns[0])
    numbers = (*sizes[:0:-1], *(stride for each in zip(*columns[::-1], strict=True) for stride in each))
    return Walk(torch.Size(sizes[1:]).numel(), sizes[0], len(sizes) - 1, steps, numbers)
