"""torch's training-mode batch norm, by faster CPU kernels. The time that they gain pays for rebuilding its output."""

from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._host import channels
from ..._kernels import whole_channels as kernels
from ..._rules import arithmetic
from ..._runtime import gate, watch

_FORWARD, _BACKWARD = kernels.batch_norm(), kernels.batch_norm_backward()


class LocalBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, written: tuple[Tensor | None, ...],
        momentum: float, eps: float,
    ) -> Tensor:  # fmt: skip
        # As in torch, the running statistics keep their version: earlier nodes of torch's may have saved them.
        ctx.to_save, ctx.statistics, ctx.eps = (input, weight), written[0], eps
        return channels.forward(_FORWARD, input, (weight, bias, *written), momentum, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if gate.serves_backward(grad) and channels.suits_backward(input, weight):
            return *channels.backward(_BACKWARD, wanted, grad, input, weight, ctx.statistics), None, None, None
        backward = torch.ops.aten.native_batch_norm_backward  # differentiable, and takes any kind of gradient
        mean, rstd = ctx.statistics
        return *backward(grad, input, weight, None, None, mean, rstd, True, ctx.eps, wanted), None, None, None


_apply = _torch.direct_apply(LocalBatchNorm)
_torch.call_backward_directly(LocalBatchNorm)


def batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor | None:  # fmt: skip
    """`F.batch_norm` for `convert`, which has passed the gate; or None where torch should serve the call."""
    if not (training is True and type(momentum) is type(eps) is float and eps > 0):
        return None
    if not channels.suits_forward(input, weight, bias, running_mean, running_var):
        return None
    statistics, scale, shift = channels.statistics_for(input)
    result = _apply(input, weight, bias, (statistics, scale, shift, running_mean, running_var), momentum, eps)
    return watch.announce(result, watch.Formula(arithmetic.affine, (input, scale, shift), exact=True, private=True))
