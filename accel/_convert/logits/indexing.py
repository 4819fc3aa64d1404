"""Gathering and indexing, which deferred logits catch above autograd. Each returns None to leave a call to torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._host import views
from . import nodes
from .handlers import above_autograd
from .layouts import order_of
from .operands import is_in_range
from .reductions import dim_of_classes, is_few
from .tensor import has_few_classes, matrix_of


def _is_index(index: object, input: Tensor, *dtypes: torch.dtype) -> bool:
    return isinstance(index, Tensor) and views.plain_device(index) == input.get_device() and index.dtype in dtypes


@above_autograd(torch.gather, Tensor.gather)
def _gather(input: Tensor, dim: object, index: Tensor) -> Tensor | None:
    if (dim := dim_of_classes(input, dim)) is None or not _is_index(index, input, torch.int64, torch.int32):
        return None
    if index.dim() != input.dim() or not is_few(index.shape[dim], input.shape[dim]):
        return None
    index, logits = index.movedim(dim, -1).long(), input.movedim(dim, -1)
    logits = logits[tuple(map(slice, index.shape[:-1]))]  # an index may leave out the last rows
    if index.shape[:-1] != logits.shape[:-1] or not is_in_range(index, logits.shape[-1]):
        return None
    return nodes.Gather.apply(logits, index).movedim(-1, dim).contiguous()


def _from_the_start(index: Tensor, classes: int) -> Tensor:
    return torch.where(index < 0, index + classes, index)


@above_autograd(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: object = None) -> Tensor | None:
    """It broadcasts where `gather` leaves rows out."""
    if (dim := dim_of_classes(input, dim)) is None or not _is_index(indices, input, torch.int64):
        return None
    if indices.dim() != input.dim():
        return None
    fits = indices.movedim(dim, -1).shape[:-1] == input.movedim(dim, -1).shape[:-1]
    return _gather(input, dim, _from_the_start(indices, input.shape[dim])) if fits else None


@above_autograd(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, dim: object, index: Tensor) -> Tensor | None:
    if (dim := dim_of_classes(input, dim)) is None or not isinstance(index, Tensor) or index.dim() != 1:
        return None
    return _gather(input, dim, index.expand(*input.movedim(dim, -1).shape[:-1], -1).movedim(-1, dim))


def _as_view(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input, *args, **kwargs)
    if has_few_classes(result) and result.numel() and not has_few_classes(input):
        nodes.defer_gradient(result, order_of(result))
    return result


for _function in (torch.select, Tensor.select, torch.narrow, Tensor.narrow):
    above_autograd(_function)(functools.partial(_as_view, _function))


@above_autograd(Tensor.__getitem__)
def _indexed(input: Tensor, index: Any) -> Tensor:
    parts = tuple(_as_tensor(each, input.device) for each in (index if isinstance(index, tuple) else [index]))
    for handler in (_listed_classes, _chosen_rows, _one_of_each_row) if parts else ():
        if (result := handler(input, parts)) is not None:
            return result
    return _as_view(Tensor.__getitem__, input, index)


def _as_tensor(part: object, device: torch.device) -> object:
    is_listed = isinstance(part, list) and part and all(type(each) is int for each in part)
    return torch.tensor(part, device=device) if is_listed else part


def _listed_classes(input: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """`logits[..., classes]`, where other dims may be sliced."""
    *others, last = index
    if not _is_index(last, input, torch.int64) or not all(each is ... or type(each) is slice for each in others):
        return None
    reaches_the_classes = len(others) <= input.dim() if ... in others else len(index) == input.dim()
    if not (reaches_the_classes and input.dim()):
        return None
    return _index_select(input[(*others, slice(None))], -1, _from_the_start(last, input.shape[-1]))


def _chosen_rows(input: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """`logits[mask]` and `logits[sequences, positions]`, unless a row is chosen twice."""
    if len(index) > 1 and (index[-1] is ... or (type(index[-1]) is slice and index[-1] == slice(None))):
        index = index[:-1]
    picking = [each for each in index if type(each) is not slice]
    if not picking or not all(_is_index(each, input, torch.bool, torch.int64) and each.dim() for each in picking):
        return None
    dims = sum(each.dim() if _is_index(each, input, torch.bool) else 1 for each in index)
    if dims >= input.dim() or matrix_of(input) is None:
        return None
    rows = torch.arange(input.shape[:-1].numel(), device=input.device).view(input.shape[:-1])[index].cpu().numpy()
    return nodes.SelectedRows.apply(input, rows) if 0 < rows.size == len(np.unique(rows)) else None


def _one_of_each_row(input: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """`logits[arange(n), labels]`, and the like for more dims."""
    if not 1 < len(index) == input.dim() or not all(_is_index(each, input, torch.int64) for each in index):
        return None
    try:
        *of_rows, classes = torch.broadcast_tensors(*index)
    except RuntimeError:
        return None  # torch's is an IndexError
    if (rows := _chosen_rows(input, tuple(of_rows))) is None:
        return None
    picked = _gather(rows, -1, _from_the_start(classes, input.shape[-1]).unsqueeze(-1))
    return None if picked is None else picked.squeeze(-1)
