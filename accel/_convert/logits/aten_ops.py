"""The ATen ops that deferred logits stay deferred through: those between a head and its loss, and their backwards."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._host import views
from ..._ops.losses import tiled
from ..._ops.losses.lazy import Dense, DisjointSum, LazyMatrix, Mapped, RowMask, submatrix
from .tensor import FLOATS, DeferredLogits, Handler, Order, aten, deferred, dims_in, matrix_of, order_of, with_last

# A loop could else build an expression that is deeper than Python's stack, or that doubles at each turn.
_MOST_MATRICES = 100

NonzeroRows = Sequence[RowMask | None]  # for each operand, the rows that may not be zero; None for all


def _handles(*ops: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        DeferredLogits._below_autograd.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _of_the_first(masks: NonzeroRows) -> RowMask | None:
    return masks[0]


def _of_both(masks: NonzeroRows) -> RowMask | None:
    first, second = masks
    return second if first is None else first if second is None else first & second


def _of_either(masks: NonzeroRows) -> RowMask | None:
    first, second = masks[:2]
    return None if first is None or second is None else first | second


# Each op, with the rows of its result that may not be zero.
_ELEMENTWISE: dict[object, Callable[[NonzeroRows], RowMask | None]] = {
    **dict.fromkeys((aten.neg.default, aten.tanh.default, aten.div.Tensor, aten.div.Scalar), _of_the_first),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _of_both),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar), _of_either),
    aten.tanh_backward.default: _of_the_first,
}
_IN_PLACE = {
    aten.neg_.default: aten.neg.default, aten.tanh_.default: aten.tanh.default, aten.div_.Tensor: aten.div.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor, aten.add_.Tensor: aten.add.Tensor, aten.sub_.Tensor: aten.sub.Tensor,
}  # fmt: skip


def _operand(tensor: Tensor, like: Tensor, order: Order) -> LazyMatrix | None:
    """An ordinary tensor serves if it has a number for each row, or for each class. It is copied."""
    if isinstance(tensor, DeferredLogits):
        return matrix_of(tensor, order) if (tensor.shape, tensor.device) == (like.shape, like.device) else None
    sizes = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    if tensor.dim() > like.dim() or any(size not in (1, full) for size, full in sizes):
        return None
    if views.plain_device(tensor) != like.get_device():
        return None
    spread = tensor.detach().expand(like.shape).permute(order)
    count, width = spread.shape[:-1].numel(), spread.shape[-1]
    if not any(step and size > 1 for size, step in zip(spread.shape[:-1], spread.stride(), strict=False)):
        return Dense(spread[(0,) * (spread.dim() - 1)].clone().unsqueeze(0), count, width)
    return None if spread.stride(-1) else Dense(spread[..., 0].reshape(count, 1).clone(), count, width)


def _are_apart(first: LazyMatrix, second: LazyMatrix) -> bool:
    """As the gradients of two sequences' losses are. A loop may add up any number of those."""
    return first.dtype == second.dtype and not (first.nonzero_mask() & second.nonzero_mask()).any()


def _mapped(op: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Tensor, order: Order) -> LazyMatrix | None:
    matrices: dict[int, LazyMatrix] = {}  # by their place among the arguments
    constants: list[object] = []
    for place, argument in enumerate(args):
        if isinstance(argument, Tensor) and (argument.dim() or type(argument) not in (Tensor, torch.nn.Parameter)):
            if (matrix := _operand(argument, like, order)) is None:
                return None
            matrices[place] = matrix
            constants.append(None)
        else:
            constants.append(argument.detach().clone() if isinstance(argument, Tensor) else argument)

    if op is aten.add.Tensor and not kwargs and len(matrices) == 2 and _are_apart(*matrices.values()):
        return DisjointSum(list(matrices.values()))

    def compute(*tiles: Tensor) -> Tensor:
        by_place = dict(zip(matrices, tiles, strict=True))
        return op(*(by_place.get(place, constant) for place, constant in enumerate(constants)), **kwargs)

    dtype = compute(*(torch.empty(0, dtype=each.dtype, device=each.device) for each in matrices.values())).dtype
    if not dtype.is_floating_point or sum(each.size for each in matrices.values()) >= _MOST_MATRICES:
        return None
    masks = [matrices[place].nonzero if place in matrices else None for place in range(len(args))]
    return Mapped(compute, list(matrices.values()), dtype, _ELEMENTWISE[op](masks))


@_handles(*_ELEMENTWISE)
def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    like = next(each for each in args if isinstance(each, DeferredLogits))
    order = order_of(like)
    matrix = order and _mapped(op, args, kwargs, like, order)
    return deferred(matrix, like.shape, order) if matrix else None


@_handles(*_IN_PLACE)
def _in_place(op: Any, written: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """A write to all of a lazy storage gives it another matrix. What was derived from the old one keeps that."""
    if (
        not isinstance(written, DeferredLogits)
        or written._lazy_storage.data is not None
        or not (order := order_of(written))
    ):
        return None
    if matrix_of(written, order) is not written._lazy_storage.matrix:
        return None
    matrix = _mapped(_IN_PLACE[op], (written, *args), kwargs, written, order)
    if matrix is None:
        return None
    written._lazy_storage.matrix = _cast(matrix, written.dtype)
    return written


def _cast(matrix: LazyMatrix, dtype: torch.dtype) -> LazyMatrix:
    return matrix if matrix.dtype == dtype else Mapped(lambda tile: tile.to(dtype), [matrix], dtype, matrix.nonzero)


@_handles(aten.clone.default, aten._to_copy.default)
def _copy(
    op: Any, tensor: Tensor, *, dtype: torch.dtype | None = None, layout: torch.layout | None = None,
    device: torch.device | None = None, pin_memory: bool | None = None, non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor | None:  # fmt: skip
    dtype = dtype or tensor.dtype
    if layout not in (None, torch.strided) or device not in (None, tensor.device) or pin_memory:
        return None
    if dtype not in FLOATS:
        return None
    if memory_format == torch.contiguous_format:
        order: Order | None = tuple(range(tensor.dim()))
    else:
        order = order_of(tensor) if memory_format in (None, torch.preserve_format) else None
    matrix = order and matrix_of(tensor, order)
    return deferred(_cast(matrix, dtype), tensor.shape, order) if matrix and matrix.size < _MOST_MATRICES else None


def _placed(part: LazyMatrix, sizes: Sequence[int], order: Order, dim: int, chosen: slice) -> LazyMatrix | None:
    """Zeros of these sizes, with the part in a slice of one dim."""
    rows, width = np.arange(part.count), sizes[order[-1]]
    if dim == order[-1]:
        start, _, step = chosen.indices(width)
        return submatrix(part, rows, -start, width) if step == 1 else None
    all_rows = np.full([sizes[each] for each in order[:-1]], -1)
    places = all_rows[(*[slice(None)] * order.index(dim), chosen)]
    places[...] = rows.reshape(places.shape)
    return submatrix(part, all_rows.reshape(-1), 0, width)


def _embedded(grad: Tensor, sizes: Sequence[int], dim: int, chosen: slice) -> Tensor | None:
    if (order := order_of(grad)) is None or (part := matrix_of(grad, order)) is None:
        return None
    matrix = _placed(part, sizes, order, dim, chosen)
    return None if matrix is None else deferred(matrix, sizes, order)


@_handles(aten.slice_backward.default)
def _slice_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    return _embedded(grad, sizes, dim % len(sizes), slice(start, end, step))


@_handles(aten.select_backward.default)
def _select_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor | None:
    dim %= len(sizes)
    return _embedded(grad.unsqueeze(dim), sizes, dim, slice(index % sizes[dim], index % sizes[dim] + 1))


@_handles(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The backward of `chunk` and `split`. It has ordinary zeros for a piece that was not used."""
    first, dims = tensors[0], dims_in(tensors[0], dim)
    if dims is None or dims[0] == first.dim() - 1:
        return None
    (dim,), order = dims, tuple(range(first.dim()))
    kinds = {(each.dtype, each.device, each.shape[:dim], each.shape[dim + 1 :], each.dim()) for each in tensors}
    if len(kinds) > 1 or not all(each.numel() for each in tensors):
        return None
    edge_cases = [0, *itertools.accumulate(each.shape[dim] for each in tensors)]
    sizes, parts = [edge_cases[-1] if each == dim else size for each, size in enumerate(first.shape)], []
    for tensor, (start, stop) in zip(tensors, itertools.pairwise(edge_cases), strict=True):
        if type(tensor) is Tensor and not tensor.any():
            continue
        part = matrix_of(tensor)
        if (
            part is None
            or part.size >= _MOST_MATRICES
            or not (part := _placed(part, sizes, order, dim, slice(start, stop)))
        ):
            return None
        parts.append(part)
    return deferred(DisjointSum(parts), sizes)


@_handles(aten.stack.default)
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The backward of `unbind`, and so of a loop over the logits."""
    if not -tensors[0].dim() - 1 <= dim <= tensors[0].dim() or len({each.shape for each in tensors}) > 1:
        return None
    return _cat(op, [each.unsqueeze(dim) for each in tensors], dim)


@_handles(aten.sum.default, aten.sum.dim_IntList)
def _sum(
    op: Any, tensor: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    """The gradient of a bias, of a temperature, or of a number for each row."""
    order, dims = order_of(tensor), dims_in(tensor, dims or range(tensor.dim()))
    if order is None or dims is None or dtype is not None:
        return None
    classes = order[-1]
    if (matrix := matrix_of(tensor, with_last(tensor, classes))) is None:
        return None
    if classes in dims:
        sums = tiled.row_sums(matrix).view([1 if dim == classes else size for dim, size in enumerate(tensor.shape)])
    elif all(dim in dims or tensor.shape[dim] == 1 for dim in order[:-1]):
        sums = tiled.column_sums(matrix).view([size if dim == classes else 1 for dim, size in enumerate(tensor.shape)])
    else:
        return None
    return sums.sum(dims, keepdim).to(tensor.dtype)


@_handles(aten.argmax.default)
def _argmax(op: Any, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    if not (dims := dims_in(tensor, dim)) or (matrix := matrix_of(tensor, with_last(tensor, dims[0]))) is None:
        return None
    sizes = [1 if each in dims else size for each, size in enumerate(tensor.shape) if keepdim or each not in dims]
    return tiled.argmax(matrix).view(sizes)
