"""The softmax family. It keeps what torch keeps, so a kernel serves only the shapes where it is the faster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._host import views
from ..._host.launch import Launcher
from ..._kernels import softmax as kernels
from ..._lanes.kernel import BLOCK, WARP
from ..._runtime import gate
from ..._runtime.scalars import plain

# Below this size, the Python around the kernel costs more than the kernel gains.
_FEWEST_ELEMENTS = 1 << 16
# On CUDA a warp takes a row up to this width, and a whole block beyond it, as in torch's kernels.
_WIDEST_FOR_A_WARP = 1024


class _Kind(NamedTuple):
    logarithmic: bool
    negated: bool


def _launch(kernel: Callable[..., Launcher], kind: _Kind, *tensors: Tensor) -> None:
    first, width = tensors[0], tensors[0].shape[-1]
    is_wide = width > _WIDEST_FOR_A_WARP and not gate.backend_of(first).on_host
    kernel(*kind, cuda_team=BLOCK if is_wide else WARP)(first.numel() // width, width, *tensors)


class SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, kind: _Kind) -> Tensor:
        output = views.result_like(input)
        _launch(kernels.softmax, kind, output, input)
        ctx.save_for_backward(output)
        ctx.kind = kind
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (output,), (logarithmic, negated) = ctx.saved_tensors, ctx.kind
        if gate.serves_backward(grad, output):
            output = output.contiguous()
            result = views.empty_like(output)
            _launch(kernels.softmax_backward, ctx.kind, result, grad.contiguous(), output)
            return result, None
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if logarithmic:
            result = grad - output.exp() * grad.sum(-1, keepdim=True, dtype=output.dtype)
        else:
            result = output * (grad - (grad * output).sum(-1, keepdim=True))
        return -result if negated else result, None


def _kernel_is_faster(input: Tensor, dim: object) -> bool:
    if not isinstance(dim, int) or dim not in (-1, input.dim() - 1) or input.numel() < _FEWEST_ELEMENTS:
        return False
    return input.shape[-1] >= 32


def _softmax(
    twin: Callable[..., Tensor], input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    if gate.serves(input) and _kernel_is_faster(input, plain(dim)) and not gate.is_autocasting(input):
        cast = input if dtype is None else input.to(dtype)
        if gate.serves(cast):
            return SoftmaxFunction.apply(
                cast.contiguous(), _Kind(logarithmic=twin is TF.log_softmax, negated=twin is TF.softmin)
            )
    return twin(input, dim, stacklevel + 2, dtype)


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`. Keeps its output.

    The kernels serve the last dim, from 32 wide and 65,536 elements on. Other shapes go to torch, as they do for
    `softmin` and `log_softmax`.
    """
    return _softmax(TF.softmax, input, dim, _stacklevel, dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """softmax(-x). Keeps its output."""
    return _softmax(TF.softmin, input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """x - log(sum(exp(x))) along `dim`. Keeps its output."""
    return _softmax(TF.log_softmax, input, dim, _stacklevel, dtype)
