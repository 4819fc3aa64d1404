"""The ATen ops over the classes that need no node of ours: softmaxes, and reductions that backward calls or skips."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.losses import softmaxes, tiled
from ..._ops.losses.lazy import cast
from .handlers import below_autograd
from .layouts import dims_in, order_of, with_last
from .operands import operand
from .tensor import DEEPEST, FLOATS, aten, deferred, matrix_of


@below_autograd(aten._softmax.default, aten._log_softmax.default)
def _softmax(op: Any, tensor: Tensor, dim: int, half_to_float: bool) -> Tensor | None:
    if tensor.dtype not in FLOATS or not (dims := dims_in(tensor, dim)):
        return None
    if (logits := matrix_of(tensor, order := with_last(tensor, dims[0]))) is None or logits.depth >= DEEPEST:
        return None
    function = softmaxes.softmax if op is aten._softmax.default else softmaxes.log_softmax
    return deferred(function(cast(logits, torch.float32) if half_to_float else logits), tensor.shape, order)


@below_autograd(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def _softmax_backward(op: Any, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor | None:
    if not (dims := dims_in(output, dim)) or (result := matrix_of(output, order := with_last(output, dims[0]))) is None:
        return None
    if (of_result := operand(grad, output, order)) is None or of_result.depth >= DEEPEST:
        return None
    is_plain = op is aten._softmax_backward_data.default
    function = softmaxes.softmax_backward if is_plain else softmaxes.log_softmax_backward
    return deferred(cast(function(of_result, result), input_dtype), output.shape, order)


def _along(values: Tensor, tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """With the tensor's sizes in these dims, and 1 in the others."""
    return values.view([size if dim in dims else 1 for dim, size in enumerate(tensor.shape)])


@below_autograd(aten.sum.default, aten.sum.dim_IntList)
def _sum(
    op: Any, tensor: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    """A count; or the gradient of a bias, of a temperature, or of a number for each row."""
    order, dims = order_of(tensor), dims_in(tensor, dims or range(tensor.dim()))
    if order is None or dims is None or dtype not in (None, torch.int64, *FLOATS):
        return None
    classes = order[-1]
    if (matrix := matrix_of(tensor, with_last(tensor, classes))) is None:
        return None
    matrix = cast(matrix, dtype or matrix.dtype)
    if classes in dims:
        sums = _along(tiled.row_sums(matrix), tensor, order[:-1])
    elif all(dim in dims or tensor.shape[dim] == 1 for dim in order[:-1]):
        sums = _along(tiled.column_sums(matrix), tensor, [classes])
    else:
        return None
    return sums.sum(dims, keepdim).to(matrix.dtype if matrix.dtype in FLOATS else torch.int64)


@below_autograd(aten.argmax.default, aten.argmin.default)
def _place_of_extreme(op: Any, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    if not (dims := dims_in(tensor, dim)) or (matrix := matrix_of(tensor, order := with_last(tensor, dims[0]))) is None:
        return None
    places = _along(tiled.of_whole_rows(matrix, lambda rows: [op(rows, 1)])[0], tensor, order[:-1])
    return places if keepdim else places.squeeze(dims[0])


@below_autograd(aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims)
def _truth(op: Any, tensor: Tensor, dim: object = None, keepdim: bool = False) -> Tensor | None:
    """As in a check for NaN."""
    order, dims = order_of(tensor), dims_in(tensor, range(tensor.dim()) if dim is None else dim)
    if not (order and dims and order[-1] in dims):
        return None
    if (matrix := matrix_of(tensor, with_last(tensor, order[-1]))) is None:
        return None
    reduce = op.overloadpacket
    found = _along(tiled.of_whole_rows(matrix, lambda rows: [reduce(rows, 1)])[0], tensor, order[:-1])
    return reduce(found, dims, keepdim)  # type: ignore[no-any-return]
