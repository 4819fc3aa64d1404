"""torch's losses, which deferred logits catch above autograd. Each returns None to leave a call to torch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._ops.losses.cross_entropy import by_kernels, class_dim, labels_of_call, shaped_loss, suits_kernels
from ..._ops.losses.labels import dtype_of_loss, wide
from . import nodes
from .handlers import above_autograd
from .reductions import dim_of_classes, note_loss, summed
from .tensor import DeferredLogits, materialized


@above_autograd(TF.cross_entropy)
def _cross_entropy(input: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    if (labels := labels_of_call(input, *args, **kwargs)) is None:
        return _with_probabilities(input, *args, **kwargs)
    if (dim := dim_of_classes(input, class_dim(input))) is None:
        # The clone is what torch's log-softmax would be: a copy that no later edit of the logits reaches.
        return by_kernels(materialized(input).clone(), labels) if suits_kernels(materialized(input)) else None
    labels.check(input.shape[dim])
    note_loss(input)
    return nodes.cross_entropy(input.movedim(dim, -1), labels)


def _with_probabilities(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor | None:  # fmt: skip
    if not (isinstance(target, Tensor) and target.shape == input.shape and target.is_floating_point()):
        return None
    if (size_average, reduce) != (None, None) or ignore_index >= 0 or reduction not in ("none", "mean", "sum"):
        return None
    if (dim := dim_of_classes(input, class_dim(input))) is None or not 0 <= label_smoothing <= 1:
        return None
    classes = input.shape[dim]
    if weight is not None and weight.shape != (classes,):
        return None
    note_loss(input)
    logits, target = (each.movedim(dim, -1).to(dtype_of_loss(each.dtype, each.device)) for each in (input, target))
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / classes
    terms = nodes.unhooked(torch.log_softmax, logits, -1) * target
    terms = terms if weight is None else terms * weight
    total = _reduced(torch.sum, terms, -1 if reduction == "none" else None)
    return -total / (input.numel() // classes) if reduction == "mean" else -total


def _reduced(function: Callable[..., Tensor], terms: Tensor, dim: int | None = None) -> Tensor:
    total = summed(function, terms, dim)
    return function(terms, dim) if total is None else total


@above_autograd(TF.nll_loss)
def _nll_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    dim, labels = dim_of_classes(input, class_dim(input)), labels_of_call(input, target, *args, **kwargs)
    if dim is None or labels is None:
        return None
    labels.check(input.shape[dim])
    counted = labels.counted()
    index = torch.where(counted, labels.target, 0)
    picked = nodes.Gather.apply(input.movedim(dim, -1), index.view(*target.shape, 1)).view(-1).to(wide(input.dtype))
    shares = (counted if labels.weight is None else torch.where(counted, labels.weight[index], 0)).to(picked.dtype)
    loss, _ = labels.reduced(torch.where(counted, -picked, 0) * shares, shares)
    return shaped_loss(loss, target.shape, dtype_of_loss(input.dtype, input.device))


def _elementwise_loss(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    """torch would reduce it by a node that sends back a whole gradient."""
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    reduction, reductions = given.pop("reduction", "mean"), ["mean", "sum", *["batchmean"] * (function is TF.kl_div)]
    if reduction not in reductions or given.get("size_average") is not None or given.get("reduce") is not None:
        return None
    if given.get("weight") is not None and function not in _MEAN_IGNORES_WEIGHTS:
        return None
    total = _reduced(torch.mean if reduction == "mean" else torch.sum, function(**given, reduction="none"))
    return total / len(given["input"]) if reduction == "batchmean" and given["input"].dim() else total


_MEAN_IGNORES_WEIGHTS = TF.binary_cross_entropy, TF.binary_cross_entropy_with_logits
for _function in (TF.kl_div, TF.mse_loss, TF.l1_loss, TF.smooth_l1_loss, TF.huber_loss, *_MEAN_IGNORES_WEIGHTS):
    DeferredLogits._above_autograd[_function] = functools.partial(_elementwise_loss, _function)
