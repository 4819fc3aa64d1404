"""softplus, SwiGLU and linear."""

from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._host import views
from ..._rules import smooth as rules
from ..._runtime import broadcast, gate
from ..._runtime.layout import Layout
from ..._runtime.scalars import as_floats


class SoftplusFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *settings: float) -> Tensor:
        output = views.result_like(input)
        broadcast.run(rules.softplus, [output], input, *settings)
        ctx.save_for_backward(input)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (input,) = ctx.saved_tensors
        if not gate.serves_backward(grad, input):
            return rules.softplus_backward(grad, broadcast.widened(input), *ctx.settings), None, None
        result = views.empty_like(input)
        broadcast.run(rules.softplus_backward, [result], grad, input, *ctx.settings)
        return result, None, None


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x where beta * x exceeds `threshold`. Keeps its input."""
    if gate.serves(input) and not gate.is_autocasting(input):
        settings = as_floats((beta, threshold), input.dtype)
        if settings is not None:
            return SoftplusFunction.apply(input, *settings)
    return TF.softplus(input, beta, threshold)


class SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Tensor:
        halves = input.chunk(2, dim)
        output = Layout.of_result(input.dtype, *halves).empty()
        broadcast.run(rules.swiglu, [output], *halves)
        ctx.save_for_backward(input)
        ctx.dim = dim
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (input,) = ctx.saved_tensors
        if not gate.serves_backward(grad, input):
            return torch.cat(rules.swiglu_backward(grad, *broadcast.widened(input).chunk(2, ctx.dim)), ctx.dim), None
        result = views.empty_like(input)
        broadcast.run(rules.swiglu_backward, result.chunk(2, ctx.dim), grad, *input.chunk(2, ctx.dim))
        return result, None


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """silu(first half) * second half, with the halves taken along `dim`. Keeps its input only.

    >>> accel.nn.functional.swiglu(torch.tensor([0.0, 20.0, 5.0, 3.0]))
    tensor([ 0., 60.])
    """
    if isinstance(input, Tensor) and input.size(dim) % 2:
        raise ValueError(f"swiglu halves dim={dim}, but the shape {tuple(input.shape)} is odd there")
    if gate.serves(input):
        return SwiGLUFunction.apply(input, dim)
    gate_half, up_half = torch.chunk(input, 2, dim)
    return TF.silu(gate_half) * up_half


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. It is torch's own, which keeps only what the wanted gradients need."""
    return TF.linear(input, weight, bias)
