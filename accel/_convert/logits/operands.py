"""The other tensors that an op on deferred logits gets, as lazy matrices. No later write to one reaches its matrix."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._host import views
from ..._ops.losses.lazy import Dense, LazyMatrix, submatrix
from ..._runtime import lazy_copies
from .layouts import Order, place_of
from .tensor import FLOATS, DeferredLogits, is_lazy, matrix_of, values_of


def can_be_lazy(dtype: torch.dtype) -> bool:
    return dtype in FLOATS or not (dtype.is_floating_point or dtype.is_complex)


def operand(tensor: Tensor, like: Tensor, order: Order) -> LazyMatrix | None:
    """The tensor, broadcast to the shape of `like`. None where the op must have its arguments whole."""
    sizes = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    if tensor.dim() > like.dim() or any(size not in (1, full) for size, full in sizes) or tensor.device != like.device:
        return None
    if is_lazy(tensor):
        return matrix_of(tensor if tensor.shape == like.shape else tensor.expand(like.shape), order)
    values = values_of(tensor) if isinstance(tensor, DeferredLogits) else tensor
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
    return _large(spread)


def _large(spread: Tensor) -> LazyMatrix:
    """Such as the logits of a teacher that is not converted. They are copied only when one side is written to."""
    once = spread[tuple(slice(None if step else 1) for step in spread.stride())]
    width, steps = spread.shape[-1], [step for size, step in zip(once.shape, once.stride(), strict=True) if size > 1]
    lies_in_rows = steps[-1] == 1 and math.gcd(*steps[:-1]) >= width
    if lies_in_rows and 2 * once.nbytes > once.untyped_storage().nbytes():
        once, row_step = lazy_copies.of(once), math.gcd(*steps[:-1])
    else:
        once, row_step = once.clone(memory_format=torch.contiguous_format), width
    from_its_start = torch.empty_strided(once.shape, once.stride(), device="meta").expand(spread.shape)
    place = place_of(from_its_start, tuple(range(spread.dim())), row_step)
    assert place is not None
    count = int(np.max(place[0])) + 1
    return submatrix(Dense(once.as_strided((count, width), (row_step, 1)), count, width), place[0], 0, width)
