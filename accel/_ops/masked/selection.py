"""Selection by a mask, which is kept at one bit per element of its own size."""

from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._lanes import values
from ..._rules import arithmetic
from ..._runtime import bits, broadcast, gate, watch
from ..._runtime.bits import Bits
from ..._runtime.layout import Layout, order_of, strides_in_order
from ..._runtime.scalars import as_floats, plain

Choice = Tensor | float
Gradients = tuple[Tensor | None, ...]
_NUMBER = torch.empty((), device="meta")  # torch makes one a 0-d tensor, which has a say in the result's strides
# Unpacked masks and indices are made in pieces, to stay out of the peak. On CUDA each waits for the device.
_PIECES, _SMALLEST_PIECE = 8, 1 << 14


def _pack(mask: Tensor, like: Layout) -> Bits:
    watch.note_mask([mask], lambda again: [_packed(again, like).words])
    return _packed(mask, like)


def _packed(mask: Tensor, like: Layout) -> Bits:
    """Packs the mask before broadcasting, with its dims in the order of `like`, where kernels can read it in runs."""
    own_sizes = [1 if stride == 0 else size for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    shape = (*[1] * (len(like.shape) - mask.dim()), *own_sizes)
    own = mask.as_strided(own_sizes, mask.stride()).view(shape)
    layout = Layout(shape, strides_in_order(shape, order_of(like.strides)), torch.bool, mask.device)
    words = bits.empty_words(own.numel(), mask.device)
    broadcast.run_in_order(arithmetic.copy, layout, [words], own)
    return Bits(words, shape, layout.strides)


def _keep(ctx: Any, mask: Bits) -> None:
    ctx.save_for_backward(mask.words)
    ctx.mask_geometry = mask.shape, mask.strides


def _kept(ctx: Any) -> Bits:
    return Bits(*ctx.saved_tensors, *ctx.mask_geometry)


def _unpacked(mask: Bits) -> Tensor:
    with _torch.outside_transforms():
        return mask.unpack()


class Select(torch.autograd.Function):
    """Its backward is a selection too."""

    @staticmethod
    def forward(ctx: Any, other: Choice, chosen: Choice, mask: Bits, layout: Layout, inplace: bool) -> Tensor:
        output = layout.empty() if not inplace else other
        assert isinstance(output, Tensor)
        if inplace:
            ctx.mark_dirty(output)
        broadcast.run(values.where, [output], mask, chosen, other)
        _keep(ctx, mask)
        ctx.layout = layout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        mask, wanted = _kept(ctx), ctx.needs_input_grad
        to_other = _gated(grad, mask, ctx.layout, where_set=False) if wanted[0] else None
        to_chosen = _gated(grad, mask, ctx.layout, where_set=True) if wanted[1] else None
        return to_other, to_chosen, None, None, None


def _gated(grad: Tensor, mask: Bits, layout: Layout, where_set: bool) -> Tensor:
    chosen, other = (grad, 0.0) if where_set else (0.0, grad)
    if gate.serves(grad):
        return Select.apply(other, chosen, mask, layout, False)
    return torch.where(_unpacked(mask), chosen, other)


def _choice(value: object, dtype: torch.dtype, mask: Tensor) -> Choice | None:
    """The value as the kernel takes it, or None if it cannot."""
    if isinstance(value, Tensor):
        if views.plain_device(value) is None or value.is_complex():
            return None
        if value.is_cpu and not (value.dim() or gate.wants_grad(value)):  # a copy to a GPU would wait for it
            return value.to(dtype).item()
        return value.to(dtype) if value.device == mask.device else None
    if isinstance(number := plain(value), float) and number != number:
        return number
    floats = as_floats([value], dtype)
    return None if floats is None else floats[0]


def where(condition: Tensor, input: Any = None, other: Any = None, *, out: Tensor | None = None) -> Any:
    """`input` where `condition` holds, else `other`. Keeps 1 bit per element of `condition`."""
    if input is None and other is None and out is None:
        return torch.where(condition)
    if out is not None:
        return torch.where(condition, input, other, out=out)
    like = input if gate.saves(input) else other
    if gate.saves(like) and gate.serves_mask(condition, like):
        dtype = torch.result_type(input, other)
        first, second = (
            _choice(each, dtype, condition) if dtype.is_floating_point else None for each in (input, other)
        )
        if first is not None and second is not None:
            choices = (each if isinstance(each, Tensor) else _NUMBER for each in (first, second))
            layout = Layout.of_result(dtype, condition, *choices)
            return Select.apply(second, first, _pack(condition, layout), layout, False)
    return torch.where(condition, input, other)


def _takes(input: Tensor, mask: Tensor, other: object = None) -> bool:
    return gate.serves(input) and gate.wants_grad(input, other) and gate.serves_mask(mask, input)


def _joint_layout(input: Tensor, mask: Tensor) -> Layout:
    return Layout.contiguous(Layout.of_result(input.dtype, input, mask).shape, input.dtype, input.device)


def _filler(input: Tensor, mask: Tensor, value: Choice) -> Choice | None:
    if not _takes(input, mask, value) or (isinstance(value, Tensor) and value.dim()):
        return None
    return _choice(value, input.dtype, mask)


def masked_fill(input: Tensor, mask: Tensor, value: Choice) -> Tensor:
    """`value` where `mask` holds, else `input`. Keeps 1 bit per element of `mask`."""
    filler = _filler(input, mask, value)
    if filler is None:
        return torch.masked_fill(input, mask, value)  # type: ignore[arg-type]
    layout = _joint_layout(input, mask)
    return Select.apply(input, filler, _pack(mask, layout), layout, False)


def masked_fill_(input: Tensor, mask: Tensor, value: Choice) -> Tensor:
    """`masked_fill` in place."""
    filler = _filler(input, mask, value)
    if filler is None or _joint_layout(input, mask).shape != input.shape:
        return input.masked_fill_(mask, value)  # type: ignore[arg-type]
    if isinstance(filler, Tensor):
        filler = filler.clone()  # it may be an element of the input
    if not gate.may_overwrite(input, filler):
        return input.copy_(masked_fill(input, mask, value))  # which raises whatever torch would
    layout = Layout.like(input)
    return watch.overwrite(input, lambda: Select.apply(input, filler, _pack(mask, layout), layout, True))


def _pieces(flat: Tensor) -> tuple[Tensor, ...]:
    return flat.split(max(-(-len(flat) // _PIECES), _SMALLEST_PIECE))


class MaskedSelect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor) -> Tensor:
        output = torch.masked_select(input, mask)
        ctx.layout = _joint_layout(input, mask)
        _keep(ctx, _pack(mask, ctx.layout))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if not gate.serves_backward(grad):
            return grad.new_zeros(ctx.layout.shape).masked_scatter_(_unpacked(_kept(ctx)), grad), None
        result, used = ctx.layout.empty(), 0
        broadcast.run(arithmetic.copy, [result], _kept(ctx))  # so that the mask is never whole beside the result
        for piece in _pieces(result.view(-1)):
            chosen = piece.bool()
            count = int(chosen.count_nonzero())
            piece.masked_scatter_(chosen, grad[used : used + count])
            used += count
        return result, None


def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements where `mask` holds, in one dim. Keeps 1 bit per element of `mask`, and not the input."""
    if out is None and _takes(input, mask):
        return MaskedSelect.apply(input, mask)
    return torch.masked_select(input, mask, out=out)


class MaskedScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, source: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(input)
        output = input.masked_scatter_(mask, source) if inplace else torch.masked_scatter(input, mask, source)
        ctx.layout, ctx.source_shape = Layout.like(output), source.shape
        _keep(ctx, _pack(mask, ctx.layout))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        mask, wanted = _kept(ctx), ctx.needs_input_grad
        to_source = _collected(grad, _unpacked(mask), ctx.source_shape) if wanted[2] else None
        return _gated(grad, mask, ctx.layout, where_set=False) if wanted[0] else None, None, to_source, None


def _collected(grad: Tensor, mask: Tensor, shape: torch.Size) -> Tensor:
    """The gradient where the mask holds, in order, and then zeros."""
    values, mask = grad.reshape(-1), mask.expand(grad.shape).flatten()
    if not gate.serves_backward(grad):
        used = values.index_select(0, mask.nonzero().squeeze(1))
        return torch.cat([used, used.new_zeros(shape.numel() - used.shape[0])]).view(shape)
    result, filled = grad.new_zeros(shape), 0
    for piece, chosen in zip(_pieces(values), _pieces(mask), strict=True):
        indices = chosen.nonzero().squeeze(1)
        torch.index_select(piece, 0, indices, out=result.view(-1)[filled : filled + len(indices)])
        filled += len(indices)
    return result


def _scatters(input: Tensor, mask: Tensor, source: Tensor) -> bool:
    return _takes(input, mask, source) and gate.serves_all(input, source)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Fills the places where `mask` holds from `source`, in order. Keeps 1 bit per element of `mask`."""
    if _scatters(input, mask, source):
        return MaskedScatter.apply(input, mask, source, False)
    return torch.masked_scatter(input, mask, source)


def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter` in place."""
    if not _scatters(input, mask, source) or _joint_layout(input, mask).shape != input.shape:
        return input.masked_scatter_(mask, source)
    # On the CPU, torch finds out that the source is too short only after it has written.
    short = (
        input.is_cpu and source.numel() < input.numel() and source.numel() < mask.expand(input.shape).count_nonzero()
    )
    if short or not gate.may_overwrite(input, source):
        return input.copy_(masked_scatter(input, mask, source))  # which raises whatever torch would
    return watch.overwrite(input, lambda: MaskedScatter.apply(input, mask, source, True))
