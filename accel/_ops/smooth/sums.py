"""add_n and addcmul."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._host import tables, views
from ..._kernels import sums as kernels
from ..._rules import smooth as rules
from ..._runtime import broadcast, gate, watch
from ..._runtime.layout import Layout, common_dtype
from ..._runtime.scalars import as_floats


class AddN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        output = views.prefer_huge_pages(torch.empty_like(tensors[0], dtype=dtype))
        addresses = tables.addresses([output, *tensors])
        if addresses is None:
            tensors = tuple(map(Layout.of(output).holding, tensors))
            addresses = tables.addresses([output, *tensors])
        kernels.add_n()(1, output.numel(), output, gate.backend_of(output).upload(addresses), len(tensors))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(grad if wanted else None for wanted in ctx.needs_input_grad)


def add_n(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of a list or tuple of tensors of one shape, in one pass, as a new tensor. Keeps nothing.

    Mixed dtypes promote, and half types add up in float32.

    >>> accel.add_n([torch.tensor(1.0), torch.tensor(2.0), torch.tensor(4.0)])
    tensor(7.)
    """
    tensors = tensors if isinstance(tensors, Tensor) else tuple(tensors)
    if isinstance(tensors, Tensor) or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"tensors must be a list or tuple of tensors, not {tensors!r}")
    if not tensors:
        raise ValueError("tensors is empty, so the sum has no shape")
    if any(each.shape != tensors[0].shape for each in tensors):
        raise ValueError(f"tensors must have one shape, but have {[tuple(each.shape) for each in tensors]}")
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
    if gate.serves_all(*tensors) and not gate.backend_of(tensors[0]).is_capturing():
        return AddN.apply(dtype, *tensors)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return sum((each.to(wide) for each in tensors[1:]), tensors[0].to(wide, copy=True)).to(dtype)


class Addcmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, first: Tensor, second: Tensor, value: float, layout: Layout | None) -> Tensor:
        output = input if layout is None else layout.empty()
        if layout is None:
            ctx.mark_dirty(input)
        broadcast.run(rules.addcmul, [output], input, first, second, value)
        ctx.save_for_backward(first if ctx.needs_input_grad[2] else None, second if ctx.needs_input_grad[1] else None)
        ctx.value, ctx.layout = value, Layout.like(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, wanted = ctx.saved_tensors, ctx.needs_input_grad
        if any(wanted[1:3]) and gate.serves_backward(grad, *(each for each in factors if each is not None)):
            results: Sequence[Tensor | None] = [ctx.layout.empty() if needed else None for needed in wanted[1:3]]
            broadcast.run(rules.addcmul_backward, results, grad, *factors, ctx.value)
        else:
            results = rules.addcmul_backward(grad, factors[0], factors[1], ctx.value)
        return grad if wanted[0] else None, *results, None, None


def _addcmul_layout(operands: tuple[Tensor, Tensor, Tensor], value: object) -> Layout | None:
    """None where torch serves the call. Without a backward to fuse, its forward is one pass already."""
    if not (gate.serves_all(*operands) and gate.wants_grad(*operands)):
        return None
    dtype = common_dtype(*operands)
    if as_floats([value], dtype) is None or any(map(gate.is_autocasting, operands)):
        return None
    return Layout.of_result(dtype, *operands)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1, out: Tensor | None = None) -> Tensor:
    """input + value * tensor1 * tensor2, with broadcasting. Backward is one pass, and keeps the factors it needs."""
    operands = input, tensor1, tensor2
    layout = _addcmul_layout(operands, value) if out is None else None
    if layout is None:
        return torch.addcmul(*operands, value=value, out=out)
    return Addcmul.apply(*(operand.to(layout.dtype) for operand in operands), float(value), layout)


def addcmul_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`addcmul` in place."""
    layout = _addcmul_layout((input, tensor1, tensor2), value)
    if (
        layout is None
        or (layout.shape, layout.dtype) != (input.shape, input.dtype)
        or any(factor.untyped_storage() is input.untyped_storage() for factor in (tensor1, tensor2))
    ):
        return input.addcmul_(tensor1, tensor2, value=value)
    if not gate.may_overwrite(input, tensor1, tensor2):
        return input.copy_(addcmul(input, tensor1, tensor2, value=value))  # which raises whatever torch would
    factors = tensor1.to(input.dtype), tensor2.to(input.dtype)
    return watch.overwrite(input, lambda: Addcmul.apply(input, *factors, float(value), None))
