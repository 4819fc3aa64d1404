"""Collectives across processes, on torch.distributed. With no process group they act as a world of one.

Every rank of the group must make the same calls in the same order, backward passes included. If a rank dies, the
others get an error within the group's time-out.

The coalesced calls pack the next bucket while one travels, and send sparse tensors dense. They accept parameters, but
no other tensor with a gradient history, since autograd would not see the change. One more small collective checks that
the ranks agree on shapes and dtypes. On a GPU only a call's first time waits for that answer; later it is a device-side
assertion.
"""

import typing as _typing

import torch as _torch

from ._comm import coalesce as _coalesce
from ._comm import collectives as _collectives

__all__ = ["all_gather", "all_reduce", "all_reduce_coalesced", "broadcast_coalesced", "sync_module"]


def broadcast_coalesced(
    tensors: _typing.Iterable[_torch.Tensor],
    src: int = 0,
    group: "_torch.distributed.ProcessGroup | None" = None,
    buffer_size: int = _coalesce.BUFFER_SIZE,
) -> None:
    """Overwrites the tensors with those of global rank `src`, bit for bit, in one collective for each bucket.

    All ranks pass tensors of the same shapes and dtypes, or all raise; their strides may differ.
    """
    _collectives.broadcast_coalesced(_coalesce.as_list("tensors", tensors), src, group, buffer_size)


def all_reduce_coalesced(
    tensors: _typing.Iterable[_torch.Tensor],
    group: "_torch.distributed.ProcessGroup | None" = None,
    average: bool = False,
    buffer_size: int = _coalesce.BUFFER_SIZE,
) -> None:
    """Overwrites each tensor with its sum over the ranks, or its mean, in one collective for each bucket.

    All ranks pass tensors of the same shapes and dtypes, or all raise; their strides may differ. Only float tensors can
    be averaged.
    """
    _collectives.all_reduce_coalesced(_coalesce.as_list("tensors", tensors), group, average, buffer_size)


def sync_module(module: _torch.nn.Module, src: int = 0, group: "_torch.distributed.ProcessGroup | None" = None) -> None:
    """Overwrites the module's parameters and buffers with those of global rank `src`."""
    if not isinstance(module, _torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {module!r}")
    with _torch.no_grad():
        broadcast_coalesced([*module.parameters(), *module.buffers()], src, group)


def all_reduce(tensor: _torch.Tensor, group: "_torch.distributed.ProcessGroup | None" = None) -> _torch.Tensor:
    """The sum over the ranks, as a new tensor. Backward sums the gradients over the ranks.

    >>> accel.distributed.all_reduce(torch.ones(2))  # a world of one
    tensor([1., 1.])
    """
    _coalesce.check_tensor("tensor", tensor)
    return tensor.clone() if _collectives.world_size(group) == 1 else _collectives.all_reduce(tensor, group)


def all_gather(
    tensor: _torch.Tensor, dim: int = 0, group: "_torch.distributed.ProcessGroup | None" = None
) -> _torch.Tensor:
    """The ranks' tensors joined along `dim`, where their sizes may differ.

    Backward sums the gradients over the ranks, and keeps this rank's slice. The ranks first exchange their shapes, so a
    misfit raises on all of them. That waits for the GPU, and breaks a compiled graph.
    """
    _coalesce.check_tensor("tensor", tensor)
    dim = _coalesce.checked_dim(dim, tensor)
    return tensor.clone() if _collectives.world_size(group) == 1 else _collectives.all_gather(tensor, dim, group)
