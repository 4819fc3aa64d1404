"""Passes over a batch, by a kernel or else by torch's ops, which autograd can follow.

The operands of a rule are tensors of the batch's shape, and then 1-d tensors with a value for each channel, floats
or None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._kernels import channels
from ..._rules import norms
from ..._runtime import broadcast, gate
from ..._runtime.layout import Layout

# A warp that takes one small plane at a time leaves most lanes idle. Summing over the samples first does not, but its
# partial results are as large as a few samples.
_SMALL_PLANE, _FEWEST_SAMPLES = 128, 32


def real_type(batch: Tensor) -> torch.dtype:
    return torch.float64 if batch.dtype == torch.float64 else torch.float32


def per_channel(operand: Any, batch: Tensor) -> Any:
    """The operand, viewed so that it broadcasts against the batch."""
    if isinstance(operand, Tensor) and operand.dim() == 1:
        return operand.view(operand.shape[0], *[1] * (batch.dim() - 2))
    return operand


def memory_format(batch: Tensor) -> torch.memory_format:
    """That of the result of torch's batch norm."""
    if batch.is_contiguous():
        return torch.contiguous_format
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(batch.dim())
    return last if last and batch.is_contiguous(memory_format=last) else _torch.memory_format_of(batch)


def _served(operands: tuple[Any, ...]) -> bool:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    return gate.serves_all(*tensors) and not gate.wants_grad(*tensors)


def _with_torch(rule: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    batch = operands[0]
    wide = [each.to(real_type(batch)) if isinstance(each, Tensor) else each for each in operands]
    return rule(*[per_channel(each, batch) for each in wide])


def apply(rule: Callable[..., Any], *operands: Any) -> Tensor:
    """`rule` for each element, in the dtype of the first operand."""
    batch = operands[0]
    if not _served(operands):
        return _with_torch(rule, operands).to(batch.dtype)
    out = views.prefer_huge_pages(torch.empty_like(batch, memory_format=memory_format(batch)))
    broadcast.run(rule, [out], *[per_channel(each, batch) for each in operands])
    return out


def in_layout_of(batch: Tensor, other: Tensor) -> Tensor:
    """`other` as kernels read it best beside the batch: a copy, if its layout differs."""
    if _served((batch, other)) and views.dense(batch) and not views.alike(batch, other):
        return Layout.of(batch).holding(other)
    return other


def fold(rule: channels.Rule, results: int, *operands: Any, combine: channels.Combine = norms.add) -> Tensor:
    """[results, channels]: the sums of the rule's results; or, with `norms.highest`, the largest of them and 0."""
    batch = operands[0]
    reduce = torch.sum if combine is norms.add else torch.amax
    if not _served(operands):
        dims = [0, *range(2, batch.dim())]
        folded = torch.stack([reduce(values, dims) for values in _with_torch(rule, operands)])
        return folded if combine is norms.add else folded.clamp(min=0)
    batch = batch if views.dense(batch) else batch.contiguous()
    full = [batch, *[in_layout_of(batch, each) for each in operands[1:] if isinstance(each, Tensor) and each.dim() > 1]]
    args = *full, *[each.contiguous() if isinstance(each, Tensor) else each for each in operands[len(full) :]]
    count = batch.shape[1]
    inner = batch.stride(1) if count > 1 else batch.numel()
    outer = batch.numel() // (count * inner)
    if not gate.backend_of(batch).on_host and (inner == 1 or (inner < _SMALL_PLANE and outer >= _FEWEST_SAMPLES)):
        blocks, width = -(-outer // channels.PATCH_ROWS), count * inner
        partials = batch.new_empty((blocks, results, count, inner), dtype=real_type(batch))
        launch = channels.patches(rule, combine, results, len(full), inner > 1)
        launch(blocks * -(-width // channels.PATCH_COLUMNS), width, partials, outer, inner, *args)
        return reduce(partials, (0, 3))
    block = channels.ROWS if inner == 1 else min(max(channels.PIECE // inner, 1), outer)
    blocks, pieces = -(-outer // block), -(-inner // channels.PIECE)
    partials = batch.new_empty((blocks * pieces, results, count), dtype=real_type(batch))
    if inner == 1:
        channels.columns(rule, combine, results, len(full))(blocks, count, partials, outer, *args)
    else:
        launch = channels.planes(rule, combine, results, len(full))
        work = block * min(inner, channels.PIECE)
        launch(blocks * count * pieces, work, partials, outer, count, inner, block, pieces, *args)
    return reduce(partials, 0)
