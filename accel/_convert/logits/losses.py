"""Reductions over the classes that deferred logits serve in tiles.

They are caught above autograd, since torch's own nodes would send back a whole gradient. Each Function gets a private
clone with the classes last. That costs nothing, and lets the user edit the logits afterwards, as torch does.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._host import views
from ..._ops.losses import rows, walks
from ..._ops.losses.cross_entropy import by_kernels, labels_of_call, shaped_loss, suits_kernels
from ..._ops.losses.labels import Labels, dtype_of_loss, wide
from ..._ops.losses.sources import LossGradient, RowMask, Scattered, Source, Stored
from ..._runtime import gate, watch
from ..._runtime.scalars import plain
from .tensor import DeferredLogits, Rule, deferred, matrix_of, whole

_MOST_GATHERED = 256  # from each row: every tile looks at all of them


def _rule_for(*functions: object) -> Callable[[Rule], Rule]:
    """A call that does not fit the rule's signature goes to torch."""

    def register(rule: Rule) -> Rule:
        signature = inspect.signature(rule)

        def if_it_fits(*args: object, **kwargs: object) -> object:
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                return None
            return rule(*args, **kwargs)

        DeferredLogits._above_autograd.update(dict.fromkeys(functions, if_it_fits))
        return rule

    return register


def _dim_of(input: Tensor, dim: object) -> int | None:
    """The one dim that `dim` names, if the input is deferred and has its classes there."""
    dim = plain(dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim)
    if type(dim) is not int or not isinstance(input, DeferredLogits) or not -input.dim() <= dim < input.dim():
        return None
    dim %= input.dim()
    return None if matrix_of(input, (*(each for each in range(input.dim()) if each != dim), dim)) is None else dim


def _private(input: Tensor, dim: int) -> Tensor:
    return input.movedim(dim, -1).clone(memory_format=torch.contiguous_format)


def _source(logits: Tensor) -> Source:
    """They are whole after all if saved-tensor hooks have copied them, or a double backward has read them."""
    if (source := matrix_of(logits)) is not None:
        return source
    matrix = (whole(logits) if isinstance(logits, DeferredLogits) else logits).detach().reshape(-1, logits.shape[-1])
    return Stored(matrix, *matrix.shape)


def _nonzero_rows(grad: Tensor, count: int) -> RowMask:
    """A masked token costs nothing in backward either."""
    return (grad != 0).reshape(count if grad.dim() else 1, -1).any(1).expand(count).cpu().numpy()


def _gradient(logits: Tensor, norms: Tensor, scales: Tensor, labels: Labels | None) -> Tensor:
    if not gate.serves_backward(scales):
        dense = rows.gradient_by_torch(logits.reshape(-1, logits.shape[-1]), scales, labels)
        return dense.to(logits.dtype).reshape(logits.shape)
    live = _nonzero_rows(scales if labels is None else torch.where(labels.counted(), scales, 0), len(norms))
    return deferred(LossGradient(_source(logits), norms, scales.clone(), labels, live), logits.shape)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Labels) -> Tensor:
        summary = walks.summarise(_source(logits), labels, labels.counted_on_host())
        loss, divisor = labels.reduced(summary.losses, summary.shares)
        ctx.save_for_backward(logits, summary.norms, divisor)
        ctx.labels = labels.copied()
        return shaped_loss(loss, logits.shape[:-1], dtype_of_loss(logits.dtype, logits.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, norms, divisor = ctx.saved_tensors
        return _gradient(logits, norms, rows.scales_from(grad, divisor), ctx.labels), None


class _Norm(torch.autograd.Function):
    """Each row's log-sum-exp, as its largest logit and the rest. All of the gradient goes through the rest."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        norms = walks.summarise(_source(logits), None).norms
        largest, rest = (part.view(*logits.shape[:-1], 1).clone() for part in norms.unbind(1))
        ctx.save_for_backward(logits, norms)
        ctx.mark_non_differentiable(largest)
        return largest, rest

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> Tensor:
        logits, norms = ctx.saved_tensors
        return _gradient(logits, norms, rows.scales_from(grad, None), None)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index.reshape(-1, index.shape[-1]).clone(), logits.shape
        return walks.gather(_source(logits), ctx.index).view(index.shape).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        index, values, width = ctx.index, grad.reshape(ctx.index.shape), ctx.shape[-1]
        if not gate.serves_backward(grad):
            return values.new_zeros(len(index), width).scatter_add(1, index, values).reshape(ctx.shape), None
        return deferred(Scattered(index, values.clone(), width, _nonzero_rows(values, len(index))), ctx.shape), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        return walks.row_sums(_source(logits)).view(*logits.shape[:-1], 1).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad, count = grad.to(ctx.dtype), grad.numel()
        if not gate.serves_backward(grad):
            return grad.expand(ctx.shape)
        column = grad.reshape(count, 1).clone()
        return deferred(Stored(column, count, ctx.shape[-1], _nonzero_rows(column, count)), ctx.shape)


def _note_spared(logits: Tensor) -> None:
    watch.note_loss(logits.numel() * dtype_of_loss(logits.dtype, logits.device).itemsize)


def _class_dim(input: Tensor) -> int:
    return min(1, input.dim() - 1)


@_rule_for(TF.cross_entropy)
def _cross_entropy(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    labels = labels_of_call(input, *args, **kwargs) if isinstance(input, DeferredLogits) else None
    if not isinstance(input, DeferredLogits) or labels is None:
        return None
    if (dim := _dim_of(input, _class_dim(input))) is None:
        # The clone is what torch's log-softmax would be: a copy that no later edit of the logits reaches.
        return by_kernels(whole(input).clone(), labels) if suits_kernels(whole(input)) else None
    labels.check(input.shape[dim])
    _note_spared(input)
    return _CrossEntropy.apply(_private(input, dim), labels)


@_rule_for(TF.nll_loss)
def _nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean",
) -> Tensor | None:  # fmt: skip
    dim = _dim_of(input, _class_dim(input))
    labels = (
        None if dim is None else labels_of_call(input, target, weight, size_average, ignore_index, reduce, reduction)
    )
    if dim is None or labels is None:
        return None
    labels.check(input.shape[dim])
    counted = labels.counted()
    index = torch.where(counted, labels.target, 0)
    picked = _Gather.apply(_private(input, dim), index.view(*target.shape, 1)).view(-1).to(wide(input.dtype))
    shares = counted.to(picked.dtype) if labels.weight is None else torch.where(counted, labels.weight[index], 0)
    loss, _ = labels.reduced(torch.where(counted, -picked, 0) * shares, shares.to(picked.dtype))
    return shaped_loss(loss, target.shape, dtype_of_loss(input.dtype, input.device))


def _dtype_of_result(function: Callable[..., Tensor], input: Tensor, **named: object) -> torch.dtype:
    """Autocast widens these reductions on some devices, and torch knows on which."""
    return function(torch.empty(0, 1, dtype=input.dtype, device=input.device), 1, **named).dtype


def _is_float(dtype: object) -> bool:
    return dtype in (None, torch.float64, torch.float32, torch.bfloat16, torch.float16)


@_rule_for(torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax)
def _log_softmax(input: Tensor, dim: object, dtype: torch.dtype | None = None) -> Tensor | None:
    if (dim := _dim_of(input, dim)) is None or not _is_float(dtype):
        return None
    _note_spared(input)
    logits = _private(input, dim).to(dtype or input.dtype)
    logits = logits.to(wide(logits.dtype))
    largest, rest = _Norm.apply(logits.clone())
    return (logits - largest - rest).to(_dtype_of_result(torch.log_softmax, input, dtype=dtype)).movedim(-1, dim)


@_rule_for(TF.log_softmax)
def _functional_log_softmax(
    input: Tensor, dim: object = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor | None:
    return _log_softmax(input, dim, dtype)


def _placed(reduced: Tensor, dim: int, keepdim: bool, dtype: torch.dtype) -> Tensor:
    return (reduced.movedim(-1, dim) if keepdim else reduced.squeeze(-1)).to(dtype).contiguous()


@_rule_for(torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp)
def _logsumexp(input: Tensor, dim: object, keepdim: bool = False) -> Tensor | None:
    if (dim := _dim_of(input, dim)) is None:
        return None
    _note_spared(input)
    largest, rest = _Norm.apply(_private(input, dim))
    total = torch.where(largest == torch.inf, largest, largest + rest)
    return _placed(total, dim, keepdim, _dtype_of_result(torch.logsumexp, input))


def _summed(mean: bool) -> Rule:
    def rule(input: Tensor, dim: object, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor | None:
        if (dim := _dim_of(input, dim)) is None or not _is_float(dtype):
            return None
        total = _Sum.apply(_private(input, dim).to(dtype or input.dtype))
        dtype = _dtype_of_result(torch.mean if mean else torch.sum, input, dtype=dtype)
        return _placed(total / input.shape[dim] if mean else total, dim, keepdim, dtype)

    return rule


_rule_for(torch.sum, Tensor.sum)(_summed(mean=False))
_rule_for(torch.mean, Tensor.mean)(_summed(mean=True))


@_rule_for(torch.gather, Tensor.gather)
def _gather(input: Tensor, dim: object, index: Tensor) -> Tensor | None:
    if (dim := _dim_of(input, dim)) is None or views.plain_device(index) != input.get_device():
        return None
    if index.dim() != input.dim() or index.dtype not in (torch.int64, torch.int32):
        return None
    index = index.movedim(dim, -1).long()
    if index.shape[:-1] != input.movedim(dim, -1).shape[:-1] or index.shape[-1] > _MOST_GATHERED:
        return None
    if not ((index >= 0) & (index < input.shape[dim])).all():
        return None
    return _Gather.apply(_private(input, dim), index).movedim(-1, dim).contiguous()


@_rule_for(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: object = None) -> Tensor | None:
    return _gather(input, dim, indices)
