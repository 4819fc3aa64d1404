"""Runs a masked rule under autograd: the forward keeps bits, and the backward is one pass over them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._host.launch import Launcher
from ..._kernels.elementwise import WORDS, flat
from ..._rules.masked import Masked
from ..._runtime import gate, seeds, watch
from ..._runtime.layout import Layout
from ..._runtime.scalars import as_floats


def unary(rule: Masked, twin: Callable[..., Tensor], input: Tensor, inplace: bool, *scalars: Any) -> Tensor:
    """Applies `rule`; or calls `twin(input, *scalars, inplace)` where torch has to serve the call or to refuse it."""
    if gate.saves(input) and (floats := scalars and as_floats(scalars, input.dtype, rule.narrow_scalars)) is not None:
        if inplace or rule.random or watch.current.watcher is not None:
            return apply(rule, (input,), floats, inplace)
        return _forward((rule, floats, False, None), input)[0]
    return twin(input, *scalars, inplace)


def apply(
    rule: Masked, operands: tuple[Tensor, ...], scalars: tuple[Any, ...], inplace: bool, layout: Layout | None = None
) -> Tensor:
    """The operands have passed the gate. Several cannot be `inplace`, and need their `layout`.

    They share a dtype, or are packed bits in the order of that layout.
    """
    first = operands[0]
    if inplace and not (
        views.dense(first) and _torch.allows_in_place(first, first.requires_grad and torch.is_grad_enabled())
    ):
        return first.copy_(apply(rule, operands, scalars, False, layout))  # which raises whatever torch would
    if rule.random:
        scalars += seeds.draw(first.device)
    watcher = watch.current.watcher
    call = rule, scalars, inplace, layout
    return _forward(call, *operands)[0] if watcher is None else _watched(watcher, call, operands)


def _watched(watcher: watch.Watcher, call: Any, operands: tuple[Tensor, ...]) -> Tensor:
    rule, scalars, inplace, _ = call

    def formula() -> watch.Formula:
        return watch.Formula(rule.forward, (*operands, *scalars), exact=True, smooth=rule.continuous, masked=rule)

    written = operands[0] if inplace else None
    return watcher.watch(lambda: _forward(call, *operands)[0], written, None if rule.random else formula)


@functools.cache
def launcher(function: Callable[..., Any], outputs: int, random: bool, single: tuple[int, ...] = ()) -> Launcher:
    # One Philox call serves eight elements.
    return flat(function, outputs, random, single, cuda_lanes=8 if random else None)


def _spread(operands: tuple[Tensor, ...], layout: Layout) -> tuple[Tensor, ...]:
    return tuple(each if each.numel() == 1 or each.dtype == WORDS else layout.holding(each) for each in operands)


class MaskedOp(torch.autograd.Function):
    """Returns the result and, for a `linked` rule, an empty anchor.

    A saved output comes back in backward with this node as its history. So the anchor lets a double backward
    reach the input, with zeros, as torch's does through the tensor that it keeps.
    """

    # Small tensors spend more time here than in the kernel: hence plain tuples, and the attributes behind
    # `save_for_backward` and `set_materialize_grads`.

    @staticmethod
    def forward(ctx: Any, call: tuple[Masked, tuple[Any, ...], bool, Layout | None], *operands: Tensor) -> Any:
        rule, scalars, inplace, layout = call
        single: tuple[int, ...] = ()
        if layout is not None:
            output = layout.empty()
            single = tuple(position for position, each in enumerate(operands) if each.numel() == 1)
            operands = _spread(operands, layout)
        elif inplace:
            output = operands[0]
            ctx.mark_dirty(output)
        else:
            output, source = views.result_and_source(operands[0], rule.keeps_strides)
            operands = (source,)
        count, masks, geometry = views.masks_for(output, rule.bits)
        launcher(rule.forward, 1 + rule.bits, rule.random, single)(1, count, output, *masks, *operands, *scalars)
        ctx.call = rule, scalars, geometry
        ctx.materialize_grads = False
        if rule.linked and not (inplace and _torch.base_of(output) is not output):  # a view must be the only output
            anchor = views.nothing_beside(output)
            ctx.to_save = *masks, anchor
            return output, anchor
        ctx.to_save = masks
        return (output,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, through_anchor: Tensor | None = None) -> Any:
        call, saved, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if len(wanted) == 2 and grad is not None:
            return None, _scale(grad, call[0].backwards[0], call, saved)
        results: list[Tensor | None] = [None] * len(wanted)
        for operand in range(1, len(wanted)):
            if wanted[operand] and grad is not None:
                results[operand] = _scale(grad, call[0].backwards[operand - 1], call, saved)
            elif wanted[operand] and through_anchor is not None:
                results[operand] = Layout(*call[2]).empty().zero_()
        return tuple(results)


Call = tuple[Masked, tuple[Any, ...], tuple[Any, ...]]  # the rule, its scalars, and the fields of the result's Layout


def _scale(grad: Tensor, backward: Callable[..., Any], call: Call, saved: Sequence[Tensor]) -> Tensor:
    """Applies one of a rule's backwards, whatever kind of tensor the gradient is."""
    if gate.serves(grad):
        if torch.is_grad_enabled():
            return _scale_again(grad, backward, call, *saved)
        return _launch(grad, backward, call, saved)
    # Batched, dual or otherwise out of a kernel's reach. The map is diagonal, so read it off and let torch apply it.
    layout = Layout(*call[2])
    wide = layout._replace(dtype=torch.promote_types(layout.dtype, torch.float32))
    with _torch.outside_transforms():
        factor, marks = (_launch(wide.empty().fill_(probe), backward, call, saved) for probe in (1, math.nan))
    dense = grad if grad.layout == torch.strided else grad.to_dense()
    return torch.where(marks.isnan(), dense * factor, 0).to(layout.dtype)


def _launch(grad: Tensor, backward: Callable[..., Any], call: Call, saved: Sequence[Tensor]) -> Tensor:
    rule, scalars, geometry = call
    if grad.stride() == geometry[1]:
        result = views.empty_like(grad)
    else:
        result = grad = Layout(*geometry).empty().copy_(grad)
    launcher(backward, 1, rule.random)(1, result.numel(), result, grad, *saved[: rule.bits], *scalars)
    return result


class MaskedOpBackward(torch.autograd.Function):
    """A diagonal linear map is its own transpose, so this serves every further order."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, backward: Callable[..., Any], call: Call, *saved: Tensor) -> Tensor:
        ctx.scaling = backward, call
        ctx.save_for_backward(*saved)
        return _launch(grad, backward, call, saved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        anchors = [torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in saved]
        backward, call = ctx.scaling
        return _scale(grad, backward, call, saved) if ctx.needs_input_grad[0] else None, None, None, *anchors


_forward, _scale_again = _torch.direct_apply(MaskedOp), _torch.direct_apply(MaskedOpBackward)
NODE: Any = _torch.node_type(MaskedOp)


def masks_of(tensor: Tensor, call: Call) -> tuple[Tensor, ...]:
    """What a unary rule would keep for this tensor."""
    rule, scalars, geometry = call
    count, masks, _ = views.masks_for(tensor, rule.bits)
    launcher(rule.forward, 1 + rule.bits, rule.random)(
        1, count, None, *masks, Layout(*geometry).holding(tensor), *scalars
    )
    return masks
