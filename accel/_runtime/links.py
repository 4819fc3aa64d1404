"""Tensors with another's history and none of its memory.

torch's double backward reaches an op's input through the tensor that the op has kept. An op that keeps less needs
a link instead. A second output would do too, but hooks on the node would see it.
"""

from typing import Any

import torch
from torch import Tensor

from .._host import views

empty = views.empty_link  # good only for giving the tensor zeros: send it `zeros_like` itself


def tied(gradient: Tensor, link: Tensor) -> Tensor:
    """The same values, through which a double backward gives zeros to the tensor behind an `empty` link."""
    return gradient + torch.as_strided_copy(link, (0,), (0,)).sum() if torch.is_grad_enabled() else gradient


def shaped(tensor: Tensor) -> Tensor:
    """Has the shape of `tensor`, which gets whatever gradient it gets. Its values mean nothing."""
    return _Shaped.apply(tensor)


class _Shaped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)  # only a double backward gives it one
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def filled(link: Tensor, values: Tensor) -> Tensor:
    """These values, with the dtype and the history of a `shaped` link."""
    return _Filled.apply(link, values)


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, values: Tensor) -> Tensor:
        return values.to(link.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
