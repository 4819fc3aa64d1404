"""torch's functions that deferred logits catch above autograd: losses, and the ops that losses are written with.

Each takes the arguments of torch's call, and returns None to leave it to torch, which also raises for bad ones.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._host import views
from ..._ops.losses.cross_entropy import by_kernels, class_dim, labels_of_call, shaped_loss, suits_kernels
from ..._ops.losses.labels import dtype_of_loss, wide
from ..._runtime import watch
from ..._runtime.scalars import plain
from . import nodes
from .tensor import FLOATS, DeferredLogits, Handler, dims_in, materialized, matrix_of, order_of, with_last

_MOST_GATHERED = 256  # from each row: every tile looks at all of them


def _handles(*functions: object) -> Callable[[Handler], Handler]:
    """A call that does not fit the handler's signature goes to torch."""

    def register(handler: Handler) -> Handler:
        signature = inspect.signature(handler)

        def if_it_fits(*args: object, **kwargs: object) -> object:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError:
                return None
            return handler(*args, **kwargs) if isinstance(given["input"], DeferredLogits) else None

        DeferredLogits._above_autograd.update(dict.fromkeys(functions, if_it_fits))
        return handler

    return register


def _dim_of_classes(input: Tensor, dim: object) -> int | None:
    """The one dim that `dim` names, if the input is still deferred and has its classes there."""
    dims = dims_in(input, dim)
    return dims[0] if dims and len(dims) == 1 and matrix_of(input, with_last(input, dims[0])) is not None else None


def _note_loss(logits: Tensor) -> None:
    watch.note_loss(logits.numel() * dtype_of_loss(logits.dtype, logits.device).itemsize)


@_handles(TF.cross_entropy)
def _cross_entropy(input: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    if (labels := labels_of_call(input, *args, **kwargs)) is None:
        return None
    if (dim := _dim_of_classes(input, class_dim(input))) is None:
        # The clone is what torch's log-softmax would be: a copy that no later edit of the logits reaches.
        return by_kernels(materialized(input).clone(), labels) if suits_kernels(materialized(input)) else None
    labels.check(input.shape[dim])
    _note_loss(input)
    return nodes.cross_entropy(input.movedim(dim, -1), labels)


@_handles(TF.nll_loss)
def _nll_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    dim, labels = _dim_of_classes(input, class_dim(input)), labels_of_call(input, target, *args, **kwargs)
    if dim is None or labels is None:
        return None
    labels.check(input.shape[dim])
    counted = labels.counted()
    index = torch.where(counted, labels.target, 0)
    picked = nodes.Gather.apply(input.movedim(dim, -1), index.view(*target.shape, 1)).view(-1).to(wide(input.dtype))
    shares = (counted if labels.weight is None else torch.where(counted, labels.weight[index], 0)).to(picked.dtype)
    loss, _ = labels.reduced(torch.where(counted, -picked, 0) * shares, shares)
    return shaped_loss(loss, target.shape, dtype_of_loss(input.dtype, input.device))


def _dtype_of_result(function: Callable[..., Tensor], input: Tensor, **named: object) -> torch.dtype:
    """Autocast widens these reductions on some devices, and torch knows on which."""
    return function(torch.empty(0, 1, dtype=input.dtype, device=input.device), 1, **named).dtype


@_handles(torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax)
def _log_softmax(input: Tensor, dim: object, dtype: torch.dtype | None = None) -> Tensor | None:
    if (dim := _dim_of_classes(input, plain(dim))) is None or dtype not in (None, *FLOATS):
        return None
    _note_loss(input)
    logits = input.movedim(dim, -1).contiguous().to(dtype or input.dtype)
    logits = logits.to(wide(logits.dtype))
    largest, rest = nodes.log_sum_exp(logits)
    return (logits - largest - rest).to(_dtype_of_result(torch.log_softmax, input, dtype=dtype)).movedim(-1, dim)


@_handles(TF.log_softmax)
def _functional_log_softmax(
    input: Tensor, dim: object = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor | None:
    return _log_softmax(input, dim, dtype)


@_handles(torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp)
def _logsumexp(input: Tensor, dim: object, keepdim: bool = False) -> Tensor | None:
    if (dim := _dim_of_classes(input, dim)) is None:
        return None
    _note_loss(input)
    largest, rest = nodes.log_sum_exp(input.movedim(dim, -1))
    total = torch.where(largest == torch.inf, largest, largest + rest)
    total = total.movedim(-1, dim) if keepdim else total.squeeze(-1)
    return total.to(_dtype_of_result(torch.logsumexp, input)).contiguous()


def _summed(function: Callable[..., Tensor]) -> Handler:
    def handler(input: Tensor, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        order, dims = order_of(input), dims_in(input, range(input.dim()) if dim is None else dim)
        if not (order and dims and order[-1] in dims and dtype in (None, *FLOATS)):
            return None
        if (classes := _dim_of_classes(input, order[-1])) is None:
            return None
        sums = nodes.RowSums.apply(input.movedim(classes, -1).to(dtype or input.dtype)).movedim(-1, classes)
        total = function(sums / input.shape[classes] if function is torch.mean else sums, dims, keepdim)
        return total.to(_dtype_of_result(function, input, dtype=dtype))

    return handler


_handles(torch.sum, Tensor.sum)(_summed(torch.sum))
_handles(torch.mean, Tensor.mean)(_summed(torch.mean))


def _is_index(index: object, input: Tensor, *dtypes: torch.dtype) -> bool:
    return isinstance(index, Tensor) and views.plain_device(index) == input.get_device() and index.dtype in dtypes


@_handles(torch.gather, Tensor.gather)
def _gather(input: Tensor, dim: object, index: Tensor) -> Tensor | None:
    if (dim := _dim_of_classes(input, dim)) is None or not _is_index(index, input, torch.int64, torch.int32):
        return None
    if index.dim() != input.dim() or index.shape[dim] > _MOST_GATHERED:
        return None
    index, logits = index.movedim(dim, -1).long(), input.movedim(dim, -1)
    logits = logits[tuple(map(slice, index.shape[:-1]))]  # an index may leave out the last rows
    if index.shape[:-1] != logits.shape[:-1] or not ((index >= 0) & (index < logits.shape[-1])).all():
        return None
    return nodes.Gather.apply(logits, index).movedim(-1, dim).contiguous()


@_handles(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: object = None) -> Tensor | None:
    """It broadcasts where `gather` leaves rows out."""
    if (dim := _dim_of_classes(input, dim)) is None or not isinstance(indices, Tensor) or indices.dim() != input.dim():
        return None
    fits = indices.movedim(dim, -1).shape[:-1] == input.movedim(dim, -1).shape[:-1]
    return _gather(input, dim, indices) if fits else None


@_handles(Tensor.__getitem__)
def _indexed(input: Tensor, index: Any) -> Tensor | None:
    """`logits[mask]`, and `logits[arange(n), labels]`."""
    if _is_index(index, input, torch.bool) and index.shape == input.shape[:-1] and matrix_of(input) is not None:
        mask = index.cpu().numpy().flatten()
        return nodes.SelectedRows.apply(input, mask) if mask.any() else None
    if not (isinstance(index, tuple) and len(index) == input.dim() == 2):
        return None
    if not all(_is_index(each, input, torch.int64) and each.shape == input.shape[:1] for each in index):
        return None
    is_each_row = torch.equal(index[0], torch.arange(len(input), device=input.device))
    picked = _gather(input, 1, index[1].unsqueeze(1)) if is_each_row else None
    return None if picked is None else picked.squeeze(1)
