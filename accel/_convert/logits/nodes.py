"""Autograd nodes that send back a deferred gradient, where torch's would send a whole one.

Each gets logits with the classes last. One that keeps them gets a private clone, which costs nothing, so that the user
may edit theirs afterwards, as torch allows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._ops.losses import rows, softmaxes, tiled
from ..._ops.losses.cross_entropy import shaped_loss
from ..._ops.losses.labels import Labels, dtype_of_loss
from ..._ops.losses.lazy import (
    Dense,
    LazyMatrix,
    Mapped,
    RowMask,
    Rows,
    Scattered,
    Zeros,
    marked,
    overwritten,
    submatrix,
)
from ..._runtime import gate
from .layouts import Order
from .tensor import DeferredLogits, deferred, materialized, matrix_of


def _matrix(logits: Tensor) -> LazyMatrix:
    """They are materialized after all if a double backward has read them."""
    if (matrix := matrix_of(logits)) is not None:
        return matrix
    values = materialized(logits) if isinstance(logits, DeferredLogits) else logits
    dense = values.detach().reshape(-1, logits.shape[-1])
    return Dense(dense, *dense.shape)


def unhooked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it out of the sight of saved-tensor hooks, which would compute the logits to offload or to measure them."""
    if not _torch.saving_is_customised():
        return function(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(_private, lambda tensor: tensor):
        return function(*args, **kwargs)


def _private(saved: Tensor) -> Tensor:
    """Under hooks, torch does not check versions."""
    with _torch.outside_torch_function():
        return saved.detach().clone()


def _apply_privately(function: type[torch.autograd.Function], logits: Tensor, *args: object) -> Any:
    return unhooked(function.apply, logits.clone(memory_format=torch.contiguous_format), *args)


def _gradient(logits: Tensor, norms: Tensor, scales: Tensor, labels: Labels | None, counted: RowMask | None) -> Tensor:
    if not gate.serves_backward(scales):
        dense = rows.gradient_by_torch(logits.reshape(-1, logits.shape[-1]), scales, labels)
        return dense.to(logits.dtype).reshape(logits.shape)
    return deferred(softmaxes.LossGradient(_matrix(logits), norms, scales.clone(), labels, counted), logits.shape)


class _DeferredCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Labels) -> Tensor:
        ctx.labels, ctx.counted = labels.copied(), labels.counted_on_host()
        summary = tiled.summarise(_matrix(logits), labels, ctx.counted)
        loss, divisor = labels.reduced(summary.losses, summary.shares)
        ctx.save_for_backward(logits, summary.norms, divisor)
        return shaped_loss(loss, logits.shape[:-1], dtype_of_loss(logits.dtype, logits.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, norms, divisor = ctx.saved_tensors
        return _gradient(logits, norms, rows.scales_from(grad, divisor), ctx.labels, ctx.counted), None


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    return _apply_privately(_DeferredCrossEntropy, logits, labels)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        norms = tiled.norms(_matrix(logits))
        largest, rest = (part.view(*logits.shape[:-1], 1).clone() for part in norms.unbind(1))
        ctx.save_for_backward(logits, norms)
        ctx.mark_non_differentiable(largest)
        return largest, rest

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> Tensor:
        logits, norms = ctx.saved_tensors
        return _gradient(logits, norms, rows.scales_from(grad, None), None, None)


def log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, as its largest logit and the rest. All of the gradient goes through the rest."""
    return _apply_privately(_LogSumExp, logits)


class Gather(torch.autograd.Function):
    """`values` are the logits at `index`, if a pass has found them already."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, values: Tensor | None = None) -> Tensor:
        ctx.index, ctx.shape = index.reshape(-1, index.shape[-1]).clone(), logits.shape
        return (tiled.gather(_matrix(logits), ctx.index) if values is None else values).view(index.shape).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        index, values, width = ctx.index, grad.reshape(ctx.index.shape), ctx.shape[-1]
        if not gate.serves_backward(grad):
            return values.new_zeros(len(index), width).scatter_add(1, index, values).reshape(ctx.shape), None, None
        return deferred(Scattered(index, values.clone(), width), ctx.shape), None, None


def of_whole_rows(logits: Tensor, reduce: Callable[[Tensor], Any]) -> list[Tensor]:
    """What `reduce` gives, which keeps the dim of the classes. It has no history."""
    return [each.view(*logits.shape[:-1], -1) for each in tiled.of_whole_rows(_matrix(logits), reduce)]


class _Extreme(torch.autograd.Function):
    """`amax` or `amin` over the classes and maybe more dims, which it keeps. Equal logits share the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_largest: bool, dims: list[int]) -> Tensor:
        values, index = of_whole_rows(logits, lambda rows: (rows.max if is_largest else rows.min)(1, keepdim=True))
        best = (values.amax if is_largest else values.amin)(dims, keepdim=True)
        ctx.dims = dims
        ctx.save_for_backward(logits, values, index, values == best)
        return best

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, values, index, has_the_best = ctx.saved_tensors
        matrix = _matrix(logits)

        def column(of_rows: Tensor) -> Dense:
            return Dense(of_rows.expand_as(values).reshape(-1, 1).clone(), matrix.count, matrix.width)

        # The one that forward found counts even if it now rounds differently, as with another number of threads.
        inputs = [matrix, column(values), marked(index.view(-1, 1), matrix.width), column(has_the_best)]
        ties = Mapped(
            lambda tile, best, found, counts: ((tile == best) | found) & counts, inputs, torch.bool, None, False
        )
        if not gate.serves_backward(grad):
            mask = tiled.materialize(ties).view(logits.shape)
            return grad / mask.sum(ctx.dims, keepdim=True) * mask, None, None
        if len(ctx.dims) == 1:
            counts: LazyMatrix = softmaxes.sums_of(ties)
        else:
            counts = column(tiled.row_sums(ties).view(values.shape).sum(ctx.dims, keepdim=True))
        shares = Mapped(_share, [column(grad), counts, ties], grad.dtype)
        return deferred(shares, logits.shape), None, None


def _share(grad: Tensor, counts: Tensor, ties: Tensor) -> Tensor:
    return (grad[:, :1] / counts[:, :1]).to(grad.dtype) * ties


def extreme(logits: Tensor, is_largest: bool, dims: list[int]) -> Tensor:
    return _apply_privately(_Extreme, logits, is_largest, dims)


def defer_gradient(view: Tensor, order: Order | None) -> None:
    """For a few classes of the logits. torch's node would put an ordinary gradient among whole rows of zeros."""

    def deferring(grads: tuple[Tensor | None, ...]) -> tuple[Tensor, ...] | None:
        with _torch.outside_torch_function():
            (grad,) = grads
            if grad is None or (matrix_of(grad, order) is not None and order):
                return None
            grad = materialized(grad) if isinstance(grad, DeferredLogits) else grad
            if not gate.serves_backward(grad):
                return None
            rows = grad.permute(order).reshape(-1, grad.shape[order[-1]]) if order else grad.reshape(-1, 1)
            return (deferred(Dense(rows.clone(), *rows.shape), grad.shape, order),)

    if view.grad_fn is not None:
        view.grad_fn.register_prehook(deferring)


class RowSums(torch.autograd.Function):
    """In float32 or float64, with a last dim of size 1."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        return tiled.row_sums(_matrix(logits)).view(*logits.shape[:-1], 1).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad = grad.to(ctx.dtype)
        if not gate.serves_backward(grad):
            return grad.expand(ctx.shape)
        return deferred(Dense(grad.reshape(-1, 1).clone(), grad.numel(), ctx.shape[-1]), ctx.shape)


class SelectedRows(torch.autograd.Function):
    """`chosen` numbers the rows, each once at most, and has the result's shape but for the classes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, chosen: Rows) -> Tensor:
        ctx.chosen, ctx.shape, width = chosen.reshape(-1), logits.shape, logits.shape[-1]
        return deferred(submatrix(_matrix(logits), ctx.chosen, 0, width), (*chosen.shape, width))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        count, width = ctx.shape[:-1].numel(), ctx.shape[-1]
        if torch.is_grad_enabled() or (matrix := matrix_of(grad)) is None:
            chosen = torch.from_numpy(ctx.chosen).to(grad.device)
            return grad.new_zeros(count, width).index_add(0, chosen, grad.reshape(-1, width)).reshape(ctx.shape), None
        zeros = Zeros(count, width, grad.dtype, grad.device)
        return deferred(overwritten(zeros, matrix, ctx.chosen, 0), ctx.shape), None
