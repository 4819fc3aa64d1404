"""The ATen ops that deferred logits stay deferred through: those between a head and its loss, and their backwards."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._host import views
from ..._ops.losses import walks
from ..._ops.losses.sources import Joined, Mapped, RowMask, Source, Stored, window
from .tensor import FLOATS, DeferredLogits, Order, Rule, aten, deferred, dims_in, matrix_of, order_of, with_last

# A loop could else build an expression that is deeper than Python's stack, or that doubles at each turn.
_MOST_SOURCES = 100

Lives = Sequence[RowMask | None]  # for each operand, the rows that may not be zero; None for all


def _rule_for(*ops: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        DeferredLogits._below_autograd.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _of_the_first(lives: Lives) -> RowMask | None:
    return lives[0]


def _of_both(lives: Lives) -> RowMask | None:
    first, second = lives
    return second if first is None else first if second is None else first & second


def _of_either(lives: Lives) -> RowMask | None:
    first, second = lives[:2]
    return None if first is None or second is None else first | second


# Each op, with the rows of its result that may not be zero.
_ELEMENTWISE: dict[object, Callable[[Lives], RowMask | None]] = {
    **dict.fromkeys((aten.neg.default, aten.tanh.default, aten.div.Tensor, aten.div.Scalar), _of_the_first),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _of_both),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar), _of_either),
    aten.tanh_backward.default: _of_the_first,
}
_IN_PLACE = {
    aten.neg_.default: aten.neg.default, aten.tanh_.default: aten.tanh.default, aten.div_.Tensor: aten.div.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor, aten.add_.Tensor: aten.add.Tensor, aten.sub_.Tensor: aten.sub.Tensor,
}  # fmt: skip


def _operand(tensor: Tensor, like: Tensor, order: Order) -> Source | None:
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
        return Stored(spread[(0,) * (spread.dim() - 1)].clone().unsqueeze(0), count, width)
    return None if spread.stride(-1) else Stored(spread[..., 0].reshape(count, 1).clone(), count, width)


def _are_apart(first: Source, second: Source) -> bool:
    """As the gradients of two sequences' losses are. A loop may add up any number of those."""
    return first.dtype == second.dtype and not (first.live_mask() & second.live_mask()).any()


def _mapped(op: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Tensor, order: Order) -> Source | None:
    sources: dict[int, Source] = {}  # by their place among the arguments
    constants: list[object] = []
    for place, argument in enumerate(args):
        if isinstance(argument, Tensor) and (argument.dim() or type(argument) not in (Tensor, torch.nn.Parameter)):
            if (source := _operand(argument, like, order)) is None:
                return None
            sources[place] = source
            constants.append(None)
        else:
            constants.append(argument.detach().clone() if isinstance(argument, Tensor) else argument)

    if op is aten.add.Tensor and not kwargs and len(sources) == 2 and _are_apart(*sources.values()):
        return Joined(list(sources.values()))

    def compute(*tiles: Tensor) -> Tensor:
        by_place = dict(zip(sources, tiles, strict=True))
        return op(*(by_place.get(place, constant) for place, constant in enumerate(constants)), **kwargs)

    dtype = compute(*(torch.empty(0, dtype=each.dtype, device=each.device) for each in sources.values())).dtype
    if not dtype.is_floating_point or sum(each.size for each in sources.values()) >= _MOST_SOURCES:
        return None
    lives = [sources[place].live if place in sources else None for place in range(len(args))]
    return Mapped(compute, list(sources.values()), dtype, _ELEMENTWISE[op](lives))


@_rule_for(*_ELEMENTWISE)
def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    like = next(each for each in args if isinstance(each, DeferredLogits))
    order = order_of(like)
    source = order and _mapped(op, args, kwargs, like, order)
    return deferred(source, like.shape, order) if source else None


@_rule_for(*_IN_PLACE)
def _in_place(op: Any, written: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """A write to all of a store gives it another source. What was derived from the old one keeps that."""
    if not isinstance(written, DeferredLogits) or written._store.data is not None or not (order := order_of(written)):
        return None
    if matrix_of(written, order) is not written._store.source:
        return None
    source = _mapped(_IN_PLACE[op], (written, *args), kwargs, written, order)
    if source is None:
        return None
    written._store.source = _cast(source, written.dtype)
    return written


def _cast(source: Source, dtype: torch.dtype) -> Source:
    return source if source.dtype == dtype else Mapped(lambda tile: tile.to(dtype), [source], dtype, source.live)


@_rule_for(aten.clone.default, aten._to_copy.default)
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
    source = order and matrix_of(tensor, order)
    return deferred(_cast(source, dtype), tensor.shape, order) if source and source.size < _MOST_SOURCES else None


def _placed(part: Source, sizes: Sequence[int], order: Order, dim: int, chosen: slice) -> Source | None:
    """Zeros of these sizes, with the part in a slice of one dim."""
    rows, width = np.arange(part.count), sizes[order[-1]]
    if dim == order[-1]:
        start, _, step = chosen.indices(width)
        return window(part, rows, -start, width) if step == 1 else None
    all_rows = np.full([sizes[each] for each in order[:-1]], -1)
    places = all_rows[(*[slice(None)] * order.index(dim), chosen)]
    places[...] = rows.reshape(places.shape)
    return window(part, all_rows.reshape(-1), 0, width)


def _embedded(grad: Tensor, sizes: Sequence[int], dim: int, chosen: slice) -> Tensor | None:
    if (order := order_of(grad)) is None or (part := matrix_of(grad, order)) is None:
        return None
    source = _placed(part, sizes, order, dim, chosen)
    return None if source is None else deferred(source, sizes, order)


@_rule_for(aten.slice_backward.default)
def _slice_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    return _embedded(grad, sizes, dim % len(sizes), slice(start, end, step))


@_rule_for(aten.select_backward.default)
def _select_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor | None:
    dim %= len(sizes)
    return _embedded(grad.unsqueeze(dim), sizes, dim, slice(index % sizes[dim], index % sizes[dim] + 1))


@_rule_for(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The backward of `chunk` and `split`. It has ordinary zeros for a piece that was not used."""
    first, dims = tensors[0], dims_in(tensors[0], dim)
    if dims is None or dims[0] == first.dim() - 1:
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
        part = matrix_of(tensor)
        if (
            part is None
            or part.size >= _MOST_SOURCES
            or not (part := _placed(part, sizes, order, dim, slice(start, stop)))
        ):
            return None
        parts.append(part)
    return deferred(Joined(parts), sizes)


@_rule_for(aten.stack.default)
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The backward of `unbind`, and so of a loop over the logits."""
    if not -tensors[0].dim() - 1 <= dim <= tensors[0].dim() or len({each.shape for each in tensors}) > 1:
        return None
    return _cat(op, [each.unsqueeze(dim) for each in tensors], dim)


@_rule_for(aten.sum.default, aten.sum.dim_IntList)
def _sum(
    op: Any, tensor: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    """The gradient of a bias, of a temperature, or of a number for each row."""
    order, dims = order_of(tensor), dims_in(tensor, dims or range(tensor.dim()))
    if order is None or dims is None or dtype is not None:
        return None
    classes = order[-1]
    if (source := matrix_of(tensor, with_last(tensor, classes))) is None:
        return None
    if classes in dims:
        sums = walks.row_sums(source).view([1 if dim == classes else size for dim, size in enumerate(tensor.shape)])
    elif all(dim in dims or tensor.shape[dim] == 1 for dim in order[:-1]):
        sums = walks.column_sums(source).view([size if dim == classes else 1 for dim, size in enumerate(tensor.shape)])
    else:
        return None
    return sums.sum(dims, keepdim).to(tensor.dtype)


@_rule_for(aten.argmax.default)
def _argmax(op: Any, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    if not (dims := dims_in(tensor, dim)) or (source := matrix_of(tensor, with_last(tensor, dims[0]))) is None:
        return None
    sizes = [1 if each in dims else size for each, size in enumerate(tensor.shape) if keepdim or each not in dims]
    return walks.argmax(source).view(sizes)
