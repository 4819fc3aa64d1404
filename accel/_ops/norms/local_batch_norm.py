"""torch's training-mode batch norm, by faster CPU kernels. The time that they gain pays for rebuilding its output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._host.launch import thread_count
from ..._kernels import whole_channels as kernels
from ..._rules import arithmetic
from ..._runtime import gate, watch

_SMALLEST_PLANE = 16  # below it most lanes would idle


class _Call(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    # The kernel fills these: the output is input * scale + shift.
    scale: Tensor
    shift: Tensor


class LocalBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, call: _Call) -> Tensor:
        batch, channels = input.shape[:2]
        output, statistics = views.result_like(input), input.new_empty((2, channels))
        # As in torch, the running statistics keep their version: earlier nodes of torch's may have saved them.
        tensors = output, statistics, call.scale, call.shift, input, weight, bias, call.running_mean, call.running_var
        kernels.batch_norm()(channels, input.numel() // channels, *tensors, batch, channels, call.momentum, call.eps)
        ctx.save_for_backward(input, weight)
        ctx.statistics, ctx.eps = statistics, call.eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if not (gate.serves_backward(grad) and views.are_rows_for(input, weight) and input.is_contiguous()):
            backward = torch.ops.aten.native_batch_norm_backward  # differentiable, and takes any kind of gradient
            mean, rstd = ctx.statistics
            return *backward(grad, input, weight, None, None, mean, rstd, True, ctx.eps, wanted), None
        batch, channels = input.shape[:2]
        results = [views.empty_like(input) if wanted[0] else None]
        results += [input.new_empty(channels) if needed else None for needed in wanted[1:]]
        tensors = *results, grad.contiguous(), input, weight, ctx.statistics
        kernels.batch_norm_backward()(channels, input.numel() // channels, *tensors, batch, channels)
        return *results, None


_apply = _torch.direct_apply(LocalBatchNorm)
_torch.node_type(LocalBatchNorm)


def batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor | None:  # fmt: skip
    """`F.batch_norm`; or None unless its arguments are sound, and in the form where the kernels are faster."""
    if not (
        training is True
        and gate.serves(input)
        and gate.backend_of(input).on_host
        and input.itemsize > 2
        and input.dim() > 2
        and input.is_contiguous()
        and input.shape[1] >= thread_count()
        and input.numel() >= _SMALLEST_PLANE * input.shape[0] * input.shape[1]
        and type(momentum) is type(eps) is float
        and eps > 0
        and (running_mean is None) == (running_var is None)
        and views.are_rows_for(input, running_mean, running_var, weight, bias)
        and not gate.wants_grad(running_mean, running_var)
    ):
        return None
    rows = input.shape[1], *[1] * (input.dim() - 2)
    call = _Call(running_mean, running_var, momentum, eps, input.new_empty(rows), input.new_empty(rows))
    operands = input, watch.Private(call.scale), watch.Private(call.shift)
    return watch.described(
        lambda: _apply(input, weight, bias, call), lambda _: watch.Formula(arithmetic.affine, operands, exact=True)
    )
