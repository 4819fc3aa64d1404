"""Writes to deferred logits, or to a part of them, give their storage another matrix. What was derived keeps the old.

The backward of a write to a part makes a blank tensor and copies into that, so blank ones are deferred too.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._ops.losses.lazy import Dense, LazyMatrix, Zeros, cast, marked, overwritten
from . import elementwise
from .handlers import below_autograd
from .layouts import Order, order_of, place_of
from .operands import can_be_lazy, is_in_range, operand
from .tensor import DEEPEST, DeferredLogits, aten, deferred, is_lazy


def _with_a_class_dim(written: Tensor, *others: Any) -> tuple[Order, list[Any]]:
    """A single class, as in `logits[..., 0]`, has no dim. It gets one."""
    if (order := order_of(written)) is not None:
        return order, [written, *others]
    widened = [each.unsqueeze(-1) if isinstance(each, Tensor) and each.dim() else each for each in others]
    return tuple(range(written.dim() + 1)), [written.unsqueeze(-1), *widened]


def _can_write(tensor: object) -> bool:
    return isinstance(tensor, DeferredLogits) and tensor._lazy_storage.data is None and tensor.numel() > 0


def _write(written: Any, order: Order, part: LazyMatrix) -> bool:
    storage = written._lazy_storage
    old = _cut_to_fit(storage.matrix, written, order, part) if isinstance(storage.matrix, Zeros) else storage.matrix
    if storage.data is not None or old.depth >= DEEPEST or (place := place_of(written, order, old.width)) is None:
        return False
    if len(np.unique(place[0])) < part.count:  # it overlaps itself, which torch may refuse
        return False
    storage.matrix = overwritten(old, cast(part, written.dtype), *place)
    return True


def _cut_to_fit(blank: Zeros, written: Tensor, order: Order, part: LazyMatrix) -> Zeros:
    """Autograd makes a blank one flat. Its rows are as wide as those that the gradient comes from, if these fit."""
    if blank.count > 1:
        return blank
    widest = math.gcd(blank.width, *(written.stride(dim) for dim in order[:-1] if written.shape[dim] > 1))
    widths = [each.width for each in part.parts() if widest % each.width == 0]
    width = max((each for each in widths if place_of(written, order, each) is not None), default=widest)
    return Zeros(blank.width // width, width, blank.dtype, blank.device)


def _in_place(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not (args and _can_write(args[0]) and elementwise.is_elementwise(op, args, kwargs)):
        return None
    if list(map(id, _torch.written_by(op, args, kwargs))) != [id(args[0])]:
        return None
    order, given = _with_a_class_dim(*args)

    def on_a_copy(tile: Tensor, *others: object, **named: object) -> Any:
        return op(tile.clone(memory_format=torch.contiguous_format), *others, **named)

    results = elementwise.results_of(op, given, kwargs, given[0], order, on_a_copy)
    return args[0] if results and isinstance(results[0], LazyMatrix) and _write(given[0], order, results[0]) else None


DeferredLogits._for_other_ops.append(_in_place)


@below_autograd(aten.copy_.default)
def _copy(op: Any, written: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not _can_write(written):
        return None
    order, (view, source) = _with_a_class_dim(written, source if source.dim() else source.to(written.device))
    part = operand(source, view, order)
    return written if part is not None and _write(view, order, part) else None


@below_autograd(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(op: Any, written: Tensor, *value: Any) -> Tensor | None:
    if any(isinstance(each, DeferredLogits) for each in value):
        return None
    return _copy(op, written, op(_stand_in(written), *value))


def _masked(op: Any, tensor: Tensor, mask: Tensor, value: object) -> Tensor:
    fill = aten.masked_fill_ if op.overloadpacket.__name__.endswith("_") else aten.masked_fill
    return fill(tensor, mask, value)  # type: ignore[no-any-return]


@below_autograd(aten.index_put.default, aten.index_put_.default)
def _put(op: Any, tensor: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Tensor | None:
    """`logits[mask] = number`, and `logits[..., classes] = number`."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not is_lazy(tensor) or accumulate or len(given) != 1 or value.dim() or value.dtype != tensor.dtype:
        return None
    ((dim, index),) = given
    if index.dtype == torch.bool and index.shape == tensor.shape[dim : dim + index.dim()]:
        mask = index.to(tensor.device)
    elif index.dtype == torch.int64 and dim < tensor.dim() and views.plain_device(index) is not None:
        mask = torch.zeros(tensor.shape[dim], dtype=torch.bool, device=tensor.device)
        mask[index] = True
    else:
        return None
    return _masked(op, tensor, mask.view(*mask.shape, *[1] * (tensor.dim() - dim - mask.dim())), value)


@below_autograd(
    aten.index_fill.int_Scalar, aten.index_fill_.int_Scalar, aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor
)
def _fill_at(op: Any, tensor: Tensor, dim: int, index: Tensor, value: Any) -> Tensor | None:
    """It is what `logits[..., classes] = number` comes to in torch 2.16."""
    if index.dtype != torch.int64 or index.dim() > 1 or not -tensor.dim() <= dim < tensor.dim():
        return None
    if isinstance(value, DeferredLogits):
        return None
    return _put(op, tensor, [None] * (dim % tensor.dim()) + [index], aten.fill(_stand_in(tensor), value))


@below_autograd(aten.scatter.value, aten.scatter_.value)
def _scatter(op: Any, tensor: Tensor, dim: int, index: Tensor, value: object) -> Tensor | None:
    """A number at some classes of each row, as in a one-hot target."""
    if not is_lazy(tensor) or dim not in (-1, tensor.dim() - 1) or views.plain_device(index) != tensor.get_device():
        return None
    width = tensor.shape[-1]
    if index.dtype != torch.int64 or not index.dim() or index.shape[:-1] != tensor.shape[:-1] or not index.numel():
        return None
    if not is_in_range(index, width):
        return None
    return _masked(op, tensor, deferred(marked(index.reshape(-1, index.shape[-1]).clone(), width), tensor.shape), value)


# New tensors, for which the logits lend only a shape, a dtype and a device.


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device)


def _constant(number: Tensor, like: Tensor, shape: Sequence[int], order: Order, is_blank: bool = False) -> Any:
    """`number` is what torch's op gives for a single element."""
    if number.device != like.device or views.plain_device(number) is None or not can_be_lazy(number.dtype):
        return None
    width = shape[order[-1]]
    count = math.prod(shape) // width
    matrix = Zeros(count, width, number.dtype, number.device) if is_blank else Dense(number.view(1, 1), count, width)
    return deferred(matrix, shape, order)


@below_autograd(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default)
def _like(op: Any, tensor: Tensor, *value: object, memory_format: Any = None, **options: Any) -> Tensor:
    constant = None
    if is_lazy(tensor) and tensor.numel() and (order := elementwise.order_for(tensor, memory_format)):
        fill = aten.zeros_like.default if op is aten.empty_like.default else op
        constant = _constant(fill(_stand_in(tensor), *value, **options), tensor, tensor.shape, order)
    return _ordinary_like(op, tensor, *value, memory_format=memory_format, **options) if constant is None else constant


@below_autograd(aten.rand_like.default, aten.randn_like.default)
def _ordinary_like(op: Any, tensor: Tensor, *value: object, **options: Any) -> Any:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return op(like, *value, **options | {"device": options.get("device") or tensor.device})


@below_autograd(aten.new_ones.default, aten.new_full.default, aten.new_empty.default)
def _new(op: Any, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    return op(_stand_in(tensor), *args, **options)  # type: ignore[no-any-return]


@below_autograd(aten.new_zeros.default, aten.new_empty_strided.default)
def _new_blank(op: Any, tensor: Tensor, shape: Sequence[int], *strides: Any, **options: Any) -> Tensor:
    """In backward, it is about to get the gradient of the part that was written to."""
    if is_lazy(tensor) and _torch.current_backward() >= 0 and shape and math.prod(shape) >= max(tensor.numel(), 1):
        like = op(torch.empty((), device="meta"), shape, *strides)
        order = order_of(like) if strides else tuple(range(len(shape)))
        if order and like.permute(order).is_contiguous():
            number = aten.new_zeros(_stand_in(tensor), (), **options)
            if (blank := _constant(number, tensor, shape, order, True)) is not None:
                return blank
    return _new(op, tensor, shape, *strides, **options)
