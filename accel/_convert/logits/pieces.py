"""The backwards of slices and splits, which put the gradients of pieces in their places."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..._ops.losses.lazy import DisjointSum, LazyMatrix, Mapped, submatrix
from .handlers import below_autograd
from .layouts import Order, dims_in, order_of, with_last
from .operands import operand
from .tensor import DEEPEST, DeferredLogits, aten, deferred, is_lazy, matrix_of


def _placed(part: LazyMatrix, sizes: Sequence[int], order: Order, dim: int, chosen: slice) -> LazyMatrix:
    """Zeros of these sizes, with the part in a slice of one dim."""
    rows, width = np.arange(part.count), sizes[order[-1]]
    if dim == order[-1]:
        return submatrix(part, rows, -chosen.indices(width)[0], width)
    all_rows = np.full([sizes[each] for each in order[:-1]], -1)
    places = all_rows[(*[slice(None)] * order.index(dim), chosen)]
    places[...] = rows.reshape(places.shape)
    return submatrix(part, all_rows.reshape(-1), 0, width)


def _is_column(tensor: Tensor) -> bool:
    return isinstance(tensor, DeferredLogits) and getattr(tensor._lazy_storage.matrix, "width", None) == 1


def _embedded(grad: Tensor, sizes: Sequence[int], dim: int, chosen: slice) -> Tensor | None:
    is_of_one_class = grad.shape[dim] == 1 and _is_column(grad)
    order = with_last(grad, dim) if is_of_one_class else order_of(grad)
    if order is None or (part := matrix_of(grad, order)) is None:
        return None
    if dim == order[-1] and chosen.step not in (None, 1):
        return None
    return deferred(_placed(part, sizes, order, dim, chosen), sizes, order)


@below_autograd(aten.slice_backward.default)
def _slice_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    return _embedded(grad, sizes, dim % len(sizes), slice(start, end, step))


@below_autograd(aten.select_backward.default)
def _select_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor | None:
    dim %= len(sizes)
    return _embedded(grad.unsqueeze(dim), sizes, dim, slice(index % sizes[dim], index % sizes[dim] + 1))


@below_autograd(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """It is also the backward of `chunk` and `split`, which has ordinary zeros for a piece that was not used."""
    first, dims = tensors[0], dims_in(tensors[0], dim)
    order = next(map(order_of, filter(is_lazy, tensors)), None)
    if dims is None or order is None or order[-1] != first.dim() - 1:
        return None
    (dim,), order = dims, tuple(range(first.dim()))
    kinds = {(each.dtype, each.device, each.shape[:dim], each.shape[dim + 1 :], each.dim()) for each in tensors}
    if len(kinds) > 1 or not all(each.numel() for each in tensors):
        return None
    edges = [0, *itertools.accumulate(each.shape[dim] for each in tensors)]
    sizes, parts = [edges[-1] if each == dim else size for each, size in enumerate(first.shape)], []
    for tensor, (start, stop) in zip(tensors, itertools.pairwise(edges), strict=True):
        if type(tensor) is Tensor and not tensor.any():
            continue
        part = operand(tensor, tensor, order)
        if part is None or part.depth >= DEEPEST:
            return None
        parts.append(_placed(part, sizes, order, dim, slice(start, stop)))
    if dim == order[-1]:
        return deferred(Mapped(lambda *tiles: functools.reduce(Tensor.add, tiles), parts, first.dtype), sizes)
    return deferred(DisjointSum(parts), sizes)


@below_autograd(aten.stack.default)
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The backward of `unbind`, and so of a loop over the logits."""
    if not -tensors[0].dim() - 1 <= dim <= tensors[0].dim() or len({each.shape for each in tensors}) > 1:
        return None
    return _cat(op, [each.unsqueeze(dim) for each in tensors], dim)
