"""Runs a masked rule under autograd: the forward keeps bits, and the backward is one pass over them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._lanes.values import Rule
from ..._rules.masked import Masked
from ..._runtime import edge_cases, gate, links, seeds, watch
from ..._runtime.broadcast import flat_launcher, run_in_order
from ..._runtime.layout import Layout
from ..._runtime.scalars import as_floats

Scalars = tuple[float, ...]  # a random rule's end in its seed
Planes = tuple[Tensor, ...]  # int32 words: one tensor for each of a rule's bits


@dataclass(slots=True)
class MaskedCall:
    """One use of a rule. Its node has saved the planes and nothing else."""

    rule: Masked
    scalars: Scalars
    link: Tensor | None  # through which a double backward gives the input zeros
    inplace: bool = False
    wanted: Layout | None = None  # the order to walk in, where that is not the one operand's own
    layout: Layout = field(init=False)  # the order of the planes, and of the gradients


def unary(
    rule: Masked | Callable[[edge_cases.EdgeCases], Masked], twin: Callable[..., Tensor], input: Tensor, inplace: bool,
    *scalars: object,
) -> Tensor:  # fmt: skip
    """Applies `rule`; or calls `twin(input, *scalars, inplace)` where torch has to serve the call or to refuse it.

    A rule that depends on the device comes as a function of its edge cases.
    """
    if gate.saves(input):
        if not isinstance(rule, Masked):
            rule = rule(edge_cases.of(input.device))
        floats = as_floats(scalars, input.dtype, rule.narrow_scalars) if scalars else ()
        if floats is not None:
            if inplace or rule.random or watch.current.watcher is not None:
                return apply(rule, (input,), floats, inplace)
            return _forward(MaskedCall(rule, floats, links.empty(input) if rule.linked else None), input)
    return twin(input, *scalars, inplace)


def apply(
    rule: Masked, operands: tuple[Tensor, ...], scalars: Scalars, inplace: bool, layout: Layout | None = None
) -> Tensor:
    """The operands have passed the gate. Several need their `layout`, which in place has the first one's shape.

    They share a dtype, or are packed bits in the order of that layout.
    """
    first = operands[0]
    if inplace and not gate.may_overwrite(*operands):
        result = apply(rule, operands, scalars, inplace=False, layout=layout)
        return first.copy_(result)  # which raises whatever torch would
    if inplace and layout is None and not views.dense(first):
        layout = Layout.like(first)
    if rule.random:
        scalars += seeds.draw(first.device)

    call = MaskedCall(rule, scalars, None, inplace, layout)
    watcher = watch.current.watcher
    if watcher is None:
        return watch.overwrite(first, partial(_run, call, operands)) if inplace else _run(call, operands)
    formula = None
    if not rule.random:
        formula = watch.Formula(rule.forward, operands + scalars, exact=True, smooth=rule.continuous, masked=rule)
    return watcher.watch(partial(_run, call, operands), first if inplace else None, formula)


def _run(call: MaskedCall, operands: tuple[Tensor, ...]) -> Tensor:
    if call.rule.linked:
        call.link = links.empty(operands[0])
    return _forward(call, *operands)


class MaskedOp(torch.autograd.Function):
    # Small tensors spend more time here than in the kernel: hence the helpers in Cython, and the attributes behind
    # `save_for_backward` and `set_materialize_grads`.

    @staticmethod
    def forward(ctx: Any, call: MaskedCall, *operands: Tensor) -> Tensor:
        rule, first = call.rule, operands[0]
        if call.inplace:
            ctx.mark_dirty(first)
        if call.wanted is None:
            output, source = (first, first) if call.inplace else views.result_and_source(first, rule.keeps_strides)
            launch = flat_launcher(rule.forward, 1 + rule.bits, rule.random)
            ctx.to_save = views.launch_with_planes(launch, output, rule.bits, source, call.scalars)
            call.layout = views.layout_of(Layout, output)
        else:
            output = first if call.inplace else call.wanted.empty()
            ctx.to_save = planes = views.planes_for(output, rule.bits)
            run_in_order(rule.forward, call.wanted, (output, *planes), *operands, *call.scalars, random=rule.random)
            call.layout, ctx.shapes = call.wanted, [operand.shape for operand in operands]
        ctx.call, ctx.materialize_grads = call, False
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        call, planes, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(wanted)
        if len(wanted) == 2:
            apply_rule = _launch if gate.serves_backward(grad) else _scale
            return None, apply_rule(grad, call.rule.backwards[0], call, planes)
        results: list[Tensor | None] = [None] * len(wanted)
        # Smallest first, and each summed at once: so a broadcast operand's gradient never adds to the peak.
        for at, shape in sorted(enumerate(ctx.shapes), key=lambda operand: operand[1].numel()):
            if wanted[1 + at]:
                results[1 + at] = _scale(grad, call.rule.backwards[at], call, planes).sum_to_size(shape)
        return tuple(results)


def _scale(grad: Tensor, backward: Rule, call: MaskedCall, planes: Planes) -> Tensor:
    """Applies one of a rule's backwards, whatever kind of tensor the gradient is."""
    if gate.serves(grad):
        if torch.is_grad_enabled():
            return _scale_again(grad, call.link, backward, call, *planes)
        return _launch(grad, backward, call, planes)
    # Batched, dual or otherwise out of a kernel's reach. The map is diagonal, so read it off and let torch apply it.
    wide = call.layout._replace(dtype=torch.promote_types(call.layout.dtype, torch.float32))
    with _torch.outside_transforms():
        factor, marks = (_launch(wide.empty().fill_(probe), backward, call, planes) for probe in (1, math.nan))
    dense = grad if grad.layout == torch.strided else grad.to_dense()
    return torch.where(marks.isnan(), dense * factor, 0).to(call.layout.dtype)


def _launch(grad: Tensor, backward: Rule, call: MaskedCall, planes: Planes) -> Tensor:
    launch = flat_launcher(backward, 1, call.rule.random)
    if grad.stride() == call.layout.strides:
        return views.launch_like(launch, grad, planes, call.scalars)
    result = call.layout.empty().copy_(grad)
    launch(1, result.numel(), result, result, *planes, *call.scalars)
    return result


class MaskedOpBackward(torch.autograd.Function):
    """A diagonal linear map is its own transpose, so this serves every further order."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, link: Tensor | None, backward: Rule, call: MaskedCall, *planes: Tensor
    ) -> Tensor:
        ctx.rule, ctx.call = backward, call
        ctx.save_for_backward(*planes)
        return _launch(grad, backward, call, planes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        planes, (to_grad, to_link, *others) = ctx.saved_tensors, ctx.needs_input_grad
        scaled = _scale(grad, ctx.rule, ctx.call, planes) if to_grad else None
        return scaled, torch.zeros_like(ctx.call.link) if to_link else None, *[None] * len(others)


_forward, _scale_again = _torch.direct_apply(MaskedOp), _torch.direct_apply(MaskedOpBackward)
_torch.call_backward_directly(MaskedOp)


def masks_of(tensor: Tensor, rule: Masked, others: tuple[float | Tensor, ...], layout: Layout) -> Planes:
    """The planes that a rule would keep for this tensor and its other arguments, in the order of `layout`."""
    planes = views.planes_for(tensor, rule.bits)
    run_in_order(rule.forward, layout, (None, *planes), tensor, *others, random=rule.random)
    return planes
