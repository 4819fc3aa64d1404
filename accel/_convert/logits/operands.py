"""The other tensors that an op on deferred logits gets, as lazy matrices. Ordinary ones are copied."""

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._ops.losses.lazy import Dense, LazyMatrix, submatrix
from ..._runtime import devices
from .layouts import Order
from .tensor import FLOATS, has_few_classes, is_lazy, matrix_of, values_to_read


def can_be_lazy(dtype: torch.dtype) -> bool:
    return dtype in FLOATS or not (dtype.is_floating_point or dtype.is_complex)


def is_in_range(index: Tensor, width: int) -> bool:
    """If not, torch's op is left to raise. A GPU is not waited for: there it fails on the device, as torch's would."""
    fits = ((index >= 0) & (index < width)).all()
    if not devices.behaviour_of(index.device).runs_ahead:
        return bool(fits)
    _torch.assert_on_device(fits, f"An index is out of bounds for {width} classes.")
    return True


def operand(tensor: Tensor, like: Tensor, order: Order) -> LazyMatrix | None:
    """The tensor, broadcast to the shape of `like`. None where the op must have its arguments whole."""
    sizes = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    if tensor.dim() > like.dim() or any(size not in (1, full) for size, full in sizes) or tensor.device != like.device:
        return None
    if is_lazy(tensor):
        matrix = matrix_of(tensor if tensor.shape == like.shape else tensor.expand(like.shape), order)
        if matrix is not None or not has_few_classes(tensor):
            return matrix
    values = values_to_read(tensor)
    if views.plain_device(values) is None or not can_be_lazy(values.dtype):
        return None
    spread = values.detach().expand(like.shape).permute(order)
    count, width = spread.shape[:-1].numel(), spread.shape[-1]
    if not any(step and size > 1 for size, step in zip(spread.shape[:-1], spread.stride(), strict=False)):
        return Dense(spread[(0,) * (spread.dim() - 1)][: width if spread.stride(-1) else 1].clone()[None], count, width)
    if not spread.stride(-1) or width == 1:
        return Dense(spread[..., 0].reshape(count, 1).clone(), count, width)
    if tensor.requires_grad and torch.is_grad_enabled():
        return None  # its gradient is about as large as the logits, and would reach nodes that need it whole
    once = spread[tuple(slice(None if step else 1) for step in spread.stride())]
    copy = once.clone(memory_format=torch.contiguous_format).view(-1, width)
    rows = np.broadcast_to(np.arange(len(copy)).reshape(once.shape[:-1]), spread.shape[:-1]).flatten()
    return submatrix(Dense(copy, len(copy), width), rows, 0, width)
