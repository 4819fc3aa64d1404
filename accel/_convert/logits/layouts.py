"""Where a view of logits lies in the matrix of its storage. All of it is read off shapes and strides."""

from typing import Any

import numpy as np
from torch import Tensor

from ..._ops.losses.lazy import Rows
from ..._runtime.scalars import plain

Order = tuple[int, ...]  # of all dims, with that of the classes last


def order_of(tensor: Tensor) -> Order | None:
    """Its dims from the widest step to the narrowest. None unless that one runs along a row of its storage."""
    classes = [dim for dim in range(tensor.dim()) if tensor.stride(dim) == 1 and tensor.shape[dim] > 1]
    if len(classes) != 1:
        return None
    strides, others = tensor.stride(), with_last(tensor, classes[0])[:-1]
    widest_first = iter(sorted((dim for dim in others if strides[dim]), key=lambda dim: -strides[dim]))
    return (*(next(widest_first) if strides[dim] else dim for dim in others), classes[0])  # expanded dims stay


def with_last(tensor: Tensor, dim: int) -> Order:
    return (*(each for each in range(tensor.dim()) if each != dim), dim)


def dims_in(tensor: Tensor, given: object) -> list[int] | None:
    """The dims that a `dim` argument names, counted from 0. None if torch may refuse it."""
    dims: list[Any] = [plain(dim) for dim in (given if isinstance(given, (tuple, list, range)) else [given])]
    if not all(type(dim) is int and -tensor.dim() <= dim < tensor.dim() for dim in dims):
        return None
    dims = [dim % tensor.dim() for dim in dims]
    return dims if len(set(dims)) == len(dims) else None


def place_of(tensor: Tensor, order: Order, width: int) -> tuple[Rows, int] | None:
    """Its rows and its first column, in a storage that is cut into rows of this width. None if it lies across them."""
    *others, last = order
    first_row, first_column = divmod(int(tensor.storage_offset()), width)
    if (tensor.stride(last) != 1 and tensor.shape[last] > 1) or first_column + tensor.shape[last] > width:
        return None
    rows = np.array(first_row)
    for dim in others:
        step, rest = divmod(tensor.stride(dim), width)
        if rest and tensor.shape[dim] > 1:
            return None
        rows = rows[..., None] + np.arange(tensor.shape[dim]) * step
    return rows.reshape(-1), first_column


def in_own_order(matrix: Tensor, shape: tuple[int, ...], order: Order) -> Tensor:
    """From a matrix whose rows and columns follow `order`, a tensor of this shape."""
    return matrix.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
