"""Autograd nodes that send back a deferred gradient, where torch's would send a whole one.

Each gets logits with the classes last. One that keeps them gets a private clone, which costs nothing, so that the user
may edit theirs afterwards, as torch allows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._ops.losses import rows, tiled
from ..._ops.losses.cross_entropy import shaped_loss
from ..._ops.losses.labels import Labels, dtype_of_loss
from ..._ops.losses.lazy import Dense, LazyMatrix, LossGradient, RowMask, Scattered, submatrix
from ..._runtime import gate
from .tensor import DeferredLogits, deferred, materialized, matrix_of


def _matrix(logits: Tensor) -> LazyMatrix:
    """They are materialized after all if a double backward has read them."""
    if (matrix := matrix_of(logits)) is not None:
        return matrix
    values = materialized(logits) if isinstance(logits, DeferredLogits) else logits
    dense = values.detach().reshape(-1, logits.shape[-1])
    return Dense(dense, *dense.shape)


def _apply_privately(function: type[torch.autograd.Function], logits: Tensor, *args: object) -> Any:
    """Out of the sight of saved-tensor hooks, which would compute the logits to offload or to measure them."""
    private = logits.clone(memory_format=torch.contiguous_format)
    if not _torch.saving_is_customised():
        return function.apply(private, *args)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        return function.apply(private, *args)


def _gradient(logits: Tensor, norms: Tensor, scales: Tensor, labels: Labels | None, counted: RowMask | None) -> Tensor:
    if not gate.serves_backward(scales):
        dense = rows.gradient_by_torch(logits.reshape(-1, logits.shape[-1]), scales, labels)
        return dense.to(logits.dtype).reshape(logits.shape)
    return deferred(LossGradient(_matrix(logits), norms, scales.clone(), labels, counted), logits.shape)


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
        norms = tiled.summarise(_matrix(logits), None).norms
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
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index.reshape(-1, index.shape[-1]).clone(), logits.shape
        return tiled.gather(_matrix(logits), ctx.index).view(index.shape).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        index, values, width = ctx.index, grad.reshape(ctx.index.shape), ctx.shape[-1]
        if not gate.serves_backward(grad):
            return values.new_zeros(len(index), width).scatter_add(1, index, values).reshape(ctx.shape), None
        return deferred(Scattered(index, values.clone(), width), ctx.shape), None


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
    """The rows where a mask over all other dims is set."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: RowMask) -> Tensor:
        ctx.mask, ctx.shape, chosen = mask, logits.shape, np.flatnonzero(mask)
        return deferred(submatrix(_matrix(logits), chosen, 0, logits.shape[-1]), (len(chosen), logits.shape[-1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        width = ctx.shape[-1]
        if torch.is_grad_enabled() or (matrix := matrix_of(grad)) is None:
            chosen = torch.from_numpy(np.flatnonzero(ctx.mask)).to(grad.device)
            return grad.new_zeros(ctx.mask.size, width).index_add(0, chosen, grad).reshape(ctx.shape), None
        return deferred(submatrix(matrix, np.where(ctx.mask, np.cumsum(ctx.mask) - 1, -1), 0, width), ctx.shape), None
