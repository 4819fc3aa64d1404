"""Collectives on torch.distributed. Which ones run, and in what order, never depends on a tensor's strides."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.compiler import is_compiling

from .. import _torch
from .._runtime import devices, gate
from .._runtime.scalars import plain
from . import coalesce

Group = Any  # a process group, or None for the default one; a build of torch without distributed has no such class

# The back ends cannot add int16, and add bools as bytes.
_SUMMED_AS = {torch.bool: torch.int32, torch.int16: torch.int32}
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}  # unlike a dtype's hash, alike on all ranks

_DISAGREEMENT = (
    "all ranks must give a coalesced collective the same arguments, and tensors of the same shapes and dtypes in the "
    "same order"
)
_MOST_AGREED = 4096
_agreed: set[int] = set()  # the digests of calls that all ranks have made


def world_size(group: Group) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    size = dist.get_world_size(group)
    if size < 0:
        warnings.warn(f"rank {dist.get_rank()} is not in the group, so it acts as a world of one", stacklevel=3)
    return max(size, 1)


def broadcast_coalesced(tensors: list[Tensor], src: int, group: Group, buffer_size: float) -> None:
    if not isinstance(src := plain(src), int):
        raise TypeError(f"src must be an int, not {src!r}")
    ranks = [0]
    if dist.is_available() and dist.is_initialized():
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if dist.get_rank(group) >= 0 else [src]
    if src not in ranks:
        raise ValueError(f"src is {src}, but the group has ranks {ranks}")

    def start(flat: Tensor) -> Callable[[], Tensor | None]:
        work = dist.broadcast(flat.view(torch.uint8), src, group, async_op=True)

        def finish() -> Tensor | None:
            work.wait()
            return None if dist.get_rank() == src else flat

        return finish

    _in_buckets(tensors, group, buffer_size, start, (0, src))


def all_reduce_coalesced(tensors: list[Tensor], group: Group, average: bool, buffer_size: float) -> None:
    if average:
        coalesce.check_tensors("tensors", tensors)
        for index, tensor in enumerate(tensors):
            if not (tensor.is_floating_point() or tensor.is_complex()):
                raise TypeError(f"average=True needs floating-point tensors, but tensors[{index}] is {tensor.dtype}")

    def start(flat: Tensor) -> Callable[[], Tensor]:
        early = average and flat.dtype == torch.float16  # whose sum may overflow where its mean does not
        sent = flat.div_(world_size(group)) if early else flat.to(_SUMMED_AS.get(flat.dtype, flat.dtype))
        work = dist.all_reduce(sent, group=group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return sent.div_(world_size(group)) if average and not early else sent.to(flat.dtype)

        return finish

    _in_buckets(tensors, group, buffer_size, start, (1, bool(average)))


def _in_buckets(
    tensors: list[Tensor], group: Group, buffer_size: float, start: Callable[[Tensor], Callable[[], Tensor | None]],
    call: tuple[int, int],
) -> None:  # fmt: skip
    """`start` sends a buffer. What it returns waits, and gives the values to copy back, if any.

    `call` tells which collective that is, and with which argument.
    """
    buckets = coalesce.buckets(tensors, buffer_size)
    found = coalesce.survey(tensors, to_write=True)
    coalesce.check_all_writable(tensors, found)
    if torch.is_grad_enabled() and (found is None or found.needs_grad):
        for index, tensor in enumerate(tensors):
            if not _torch.base_of(tensor).is_leaf:
                raise RuntimeError(
                    f"tensors[{index}] comes from {tensor.grad_fn}, and autograd would not see it change: "
                    "detach it, or use accel.distributed.all_reduce"
                )
    _refuse_transforms()
    if world_size(group) == 1:
        return
    _check_ranks_agree(tensors, (*call, *map(len, buckets)), group)
    # If tensors share memory, a result written early would be sent again in a later bucket.
    disjoint = found is not None and not found.overlap()
    under_way: list[tuple[Callable[[], Tensor | None], list[Tensor], Tensor | None]] = []

    def finish_oldest() -> None:
        finish, members, own = under_way.pop(0)
        result = finish()
        if result is own is not None:
            _torch.bump_versions(members)
        elif result is not None:
            coalesce.unflatten_into(result, members)

    with torch.no_grad():
        for bucket in buckets:
            members = [tensors[index] for index in bucket]
            alone = disjoint and len(members) == 1 and members[0].is_contiguous()
            flat = members[0].detach().as_strided([members[0].numel()], [1]) if alone else coalesce.flatten(members)
            if flat.numel():
                under_way.append((start(flat), members, flat if alone else None))
            if disjoint and len(under_way) > 1:
                finish_oldest()
        while under_way:
            finish_oldest()


def _check_ranks_agree(tensors: list[Tensor], call: tuple[int, ...], group: Group) -> None:
    """Otherwise the back end would mix up the tensors, abort the process or hang."""
    digest = hash((call, *[tensor.shape for tensor in tensors], *[_DTYPE_NUMBERS[tensor.dtype] for tensor in tensors]))
    own = torch.full((), digest, dtype=torch.int64, device=_torch.device_for_messages(group))
    differing = torch.stack(from_each_rank(own, group)) != own
    if devices.behaviour_of(own.device).runs_ahead and digest in _agreed:  # a repeated call does not wait for the GPU
        _torch.assert_on_device(~differing.any(), f"{_DISAGREEMENT}, but they differ")
    elif differing.any():
        others = differing.nonzero().flatten().tolist()
        raise ValueError(
            f"{_DISAGREEMENT}, but ranks {others} of the group differ from this one, which has {len(tensors)} tensors "
            f"of {sum(tensor.numel() for tensor in tensors)} elements in all"
        )
    else:
        if len(_agreed) >= _MOST_AGREED:
            _agreed.clear()
        _agreed.add(digest)


def _refuse_transforms() -> None:
    if not is_compiling() and _torch.is_transforming():
        raise RuntimeError("a collective cannot run under torch.func, forward-mode AD or a tracer")


def _sendable(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, without lazy negation or conjugation."""
    _refuse_transforms()
    if not is_compiling() and _torch.is_batched_gradient(tensor):
        raise RuntimeError("a collective cannot run in a backward pass with is_grads_batched=True")
    dense = tensor.to_dense()
    return torch.empty(dense.shape, dtype=dtype, device=dense.device).copy_(dense)


def _summed(tensor: Tensor, group: Group) -> Tensor:
    total = _sendable(tensor, _SUMMED_AS.get(tensor.dtype, tensor.dtype))
    if total.numel():
        dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """For a group of several ranks."""
    _refuse_transforms()
    return _AllReduce.apply(tensor, group) if gate.wants_grad(tensor) else _summed(tensor, group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _torch.as_output(_summed(tensor, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_reduce(grad, ctx.group), None


def from_each_rank(tensor: Tensor, group: Group) -> list[Tensor]:
    """Every rank's tensor, in one collective. They have one shape, and no gradient."""
    sent = _sendable(tensor, tensor.dtype)
    parts = [torch.empty_like(sent) for _ in range(world_size(group))]
    dist.all_gather(parts, sent, group=group)
    return parts


_MOST_DIMS = 64  # torch's reductions take no more


def all_gather(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """For a group of several ranks. They compare shapes first, so that all raise if one does not fit."""
    # The shapes are read on the host, which breaks a graph; and torch 2.11 would trace the rest without a gradient.
    return (_gather_eagerly if is_compiling() else _gather)(tensor, dim, group)


def _gather(tensor: Tensor, dim: int, group: Group) -> Tensor:
    if tensor.dim() > _MOST_DIMS:
        raise ValueError(f"tensor has {tensor.dim()} dims, but at most {_MOST_DIMS} are supported")
    header = [_DTYPE_NUMBERS[tensor.dtype], dim, tensor.dim(), *tensor.shape, *[0] * (_MOST_DIMS - tensor.dim())]
    headers = torch.stack(from_each_rank(torch.tensor(header, device=tensor.device), group)).tolist()
    sizes = []
    for rank, (dtype, its_dim, dims, *shape) in enumerate(headers):
        if [dtype, its_dim, dims, *shape[:dim], header[3 + dim], *shape[dim + 1 :]] != header:
            raise ValueError(
                f"rank {rank} gathers {_DTYPES[dtype]} of shape {tuple(shape[:dims])} along dim {its_dim}, "
                f"but this rank gathers {tensor.dtype} of shape {tuple(tensor.shape)} along dim {dim}"
            )
        sizes.append(shape[dim])
    return _AllGather.apply(tensor.to_dense(), dim, sizes, group)


_gather_eagerly = _torch.outside_compiler(_gather)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
        rank = dist.get_rank(group)
        ctx.call = dim, sum(sizes[:rank]), sizes[rank], group
        shape = (*tensor.shape[:dim], max(sizes), *tensor.shape[dim + 1 :])
        padded = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
        padded.narrow(dim, 0, sizes[rank]).copy_(tensor)
        parts = padded.new_empty((len(sizes), *shape))
        if padded.numel():
            received = parts.view(-1).view(torch.uint8).chunk(len(sizes))
            dist.all_gather(list(received), padded.view(-1).view(torch.uint8), group=group)
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dim, start, size, group = ctx.call
        # A copy, so that the slice does not keep every rank's gradient alive.
        return all_reduce(grad, group).narrow(dim, start, size).clone(), None, None, None
