"""Reductions over the classes, which deferred logits catch above autograd.

Each takes the arguments of torch's call, and returns None to leave it to torch, which also raises for bad ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._ops.losses.labels import dtype_of_loss, wide
from ..._runtime import watch
from ..._runtime.scalars import plain
from . import nodes
from .handlers import above_autograd
from .layouts import dims_in, order_of, with_last
from .tensor import FLOATS, Handler, matrix_of

_MOST_STACKED = 8


def is_few(count: int, classes: int) -> bool:
    """To gather from each row: every tile looks at all of them."""
    return 0 < count <= max(256, classes // 8)


def dim_of_classes(input: Tensor, dim: object) -> int | None:
    """The one dim that `dim` names, if the input is still deferred and has its classes there."""
    dims = dims_in(input, dim) if input.dtype in FLOATS else None
    return dims[0] if dims and len(dims) == 1 and matrix_of(input, with_last(input, dims[0])) is not None else None


def note_loss(logits: Tensor) -> None:
    watch.note_loss(logits.numel() * dtype_of_loss(logits.dtype, logits.device).itemsize)


def _dtype_of_result(function: Callable[..., Tensor], input: Tensor, **named: object) -> torch.dtype:
    """Autocast widens these reductions on some devices, and torch knows on which."""
    return function(torch.empty(0, 1, dtype=input.dtype, device=input.device), 1, **named).dtype


def _over_a_stack(function: Callable[..., Tensor], input: Tensor, dim: object, keepdim: bool) -> Tensor | None:
    """A sum, mean or log-sum-exp of a few stacked logits, as of the parts of a mixture, is elementwise."""
    order, dims = order_of(input), dims_in(input, dim)
    if not (order and dims and len(dims) == 1 and input.dim() > 2 and dims[0] != order[-1]):
        return None
    if not 1 < input.shape[dims[0]] <= _MOST_STACKED or dim_of_classes(input, order[-1]) is None:
        return None
    parts = input.to(wide(input.dtype)).unbind(dims[0])
    total = functools.reduce(torch.logaddexp if function is torch.logsumexp else torch.add, parts)
    total = (total / len(parts) if function is torch.mean else total).to(_dtype_of_result(function, input))
    return total.unsqueeze(dims[0]) if keepdim else total


def _softmax(function: Callable[..., Tensor]) -> Handler:
    """torch's own, with its node. It stays deferred below autograd."""

    def handler(input: Tensor, dim: object, *args: Any, **kwargs: Any) -> Tensor | None:
        if dim_of_classes(input, dim) is None:
            return None
        note_loss(input)
        return nodes.unhooked(function, input, dim, *args, **kwargs)  # type: ignore[no-any-return]

    return handler


for _owner in (torch, Tensor, TF, torch.special):
    for _function in (_owner.softmax, _owner.log_softmax):
        above_autograd(_function)(_softmax(_function))


@above_autograd(torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp)
def _logsumexp(input: Tensor, dim: object, keepdim: bool = False) -> Tensor | None:
    if (mixture := _over_a_stack(torch.logsumexp, input, dim, keepdim)) is not None:
        return mixture
    if (dim := dim_of_classes(input, dim)) is None:
        return None
    note_loss(input)
    largest, rest = nodes.log_sum_exp(input.movedim(dim, -1))
    total = torch.where(largest == torch.inf, largest, largest + rest)
    total = total.movedim(-1, dim) if keepdim else total.squeeze(-1)
    return total.to(_dtype_of_result(torch.logsumexp, input)).contiguous()


def _with_classes(input: Tensor, dim: object) -> tuple[list[int], int] | None:
    """The dims that a reduction names, or all, and that of the classes, if it is among them."""
    names_none = dim is None or (isinstance(dim, (tuple, list)) and not dim)
    order, dims = order_of(input), dims_in(input, range(input.dim()) if names_none else dim)
    if not (order and dims and order[-1] in dims) or dim_of_classes(input, order[-1]) is None:
        return None
    return dims, order[-1]


def summed(
    function: Callable[..., Tensor], input: Tensor, dim: object = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    """`function` is `torch.sum` or `torch.mean`."""
    if dtype is None and (mixture := _over_a_stack(function, input, dim, keepdim)) is not None:
        return mixture
    if dtype not in (None, *FLOATS) or (found := _with_classes(input, dim)) is None:
        return None
    dims, classes = found
    sums = nodes.RowSums.apply(input.movedim(classes, -1).to(dtype or input.dtype)).movedim(-1, classes)
    total = function(sums / input.shape[classes] if function is torch.mean else sums, dims, keepdim)
    return total.to(_dtype_of_result(function, input, dtype=dtype))


def _extreme(is_largest: bool, input: Tensor, dim: object = None, keepdim: bool = False) -> Tensor | None:
    if (found := _with_classes(input, dim)) is None:
        return None
    dims, classes = found
    moved = [with_last(input, classes).index(each) for each in dims]
    best = nodes.extreme(input.movedim(classes, -1), is_largest, moved).movedim(-1, classes)
    return _own(best if keepdim else best.squeeze(dims))


def _own(result: Tensor) -> Tensor:
    """Contiguous, and no view of a Function's result, which autograd would forbid writing to."""
    return result.clone(memory_format=torch.contiguous_format)


def _picked(input: Tensor, dim: int, pick: Callable[[Tensor], Any]) -> list[Tensor]:
    """The values and indices that `pick` finds in each row."""
    logits = input.movedim(dim, -1)
    values, index = nodes.of_whole_rows(logits, pick)
    return [each.movedim(-1, dim) for each in (nodes.Gather.apply(logits, index, values), index)]


def _extreme_and_place(function: Any, input: Tensor, dim: object = None, keepdim: bool = False) -> Any:
    """`function` is `torch.max` or `torch.min`. With a tensor for `dim`, they are elementwise."""
    if dim is None:
        return None if keepdim else _extreme(function is torch.max, input)
    if isinstance(dim, (Tensor, tuple, list)) or (dim := dim_of_classes(input, dim)) is None:
        return None
    found = _picked(input, dim, lambda rows: function(rows, 1, keepdim=True))
    return getattr(torch.return_types, function.__name__)([_own(x if keepdim else x.squeeze(dim)) for x in found])


above_autograd(torch.sum, Tensor.sum)(functools.partial(summed, torch.sum))
above_autograd(torch.mean, Tensor.mean)(functools.partial(summed, torch.mean))
above_autograd(torch.amax, Tensor.amax)(functools.partial(_extreme, True))
above_autograd(torch.amin, Tensor.amin)(functools.partial(_extreme, False))
above_autograd(torch.max, Tensor.max)(functools.partial(_extreme_and_place, torch.max))
above_autograd(torch.min, Tensor.min)(functools.partial(_extreme_and_place, torch.min))


@above_autograd(torch.topk, Tensor.topk)
def _topk(input: Tensor, k: Any, dim: object = -1, largest: bool = True, sorted: bool = True) -> Any:
    if isinstance(dim, (tuple, list)) or (dim := dim_of_classes(input, dim)) is None:
        return None
    if type(k := plain(k)) is not int or not is_few(k, input.shape[dim]):
        return None
    values, indices = _picked(input, dim, lambda rows: rows.topk(k, 1, largest, sorted))
    return torch.return_types.topk((_own(values), _own(indices)))
