"""Moves many tensors into one buffer and back: by the host's threads, by one CUDA launch, or by torch's ops."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._host import coalesce as host
from .._host import views
from .._kernels import copies
from .._kernels.chunks import CHUNK
from .._runtime import gate, watch
from .._runtime.layout import is_expanded
from .._runtime.scalars import plain

BUFFER_SIZE = 10 * 2**20
_LARGEST_SIZE = 2**63 - 1


def as_list(name: str, tensors: Iterable[Any]) -> list[Any]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be a sequence of tensors, not a {type(tensors).__name__}")
    return list(tensors)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {value!r}")


def check_tensors(name: str, values: list[Any]) -> None:
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            check_tensor(f"{name}[{index}]", value)


def checked_dim(dim: int, tensor: Tensor) -> int:
    if not isinstance(dim := plain(dim), int):
        raise TypeError(f"dim must be an int, not {dim!r}")
    if not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"dim is {dim}, which is out of range for shape {tuple(tensor.shape)}")
    return dim % tensor.dim()


def check_buffer_size(buffer_size: float) -> None:
    if not isinstance(plain(buffer_size), (int, float)):
        raise TypeError(f"buffer_size must be a number of bytes, not {buffer_size!r}")
    if not buffer_size >= 0:
        raise ValueError(f"buffer_size must not be negative, but is {buffer_size}")


def check_size(elements: int, like: Tensor) -> None:
    """For torch's `cat`, whose own sum of the sizes wraps around."""
    if (size := elements * like.element_size()) > _LARGEST_SIZE:
        raise RuntimeError(f"the tensors come to {size} bytes, which is more than int64 can count")


def check_writable(name: str, tensor: Tensor, recorded: bool) -> None:
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        raise RuntimeError(f"{name} has layout {tensor.layout}, which cannot be overwritten")
    if not tensor.is_sparse and tensor.numel() and is_expanded(tensor):
        raise RuntimeError(f"{name} is an expanded view, with strides {tensor.stride()}: clone it first")
    if not is_compiling() and not _torch.allows_in_place(tensor, recorded):
        if tensor.is_inference():
            raise RuntimeError(f"{name} is an inference tensor, which may be overwritten only in inference mode")
        raise RuntimeError(
            f"{name} is a leaf that requires grad, or a view that autograd does not allow in an in-place operation: "
            "make the call under torch.no_grad()"
        )


def check_all_writable(tensors: list[Tensor], found: host.Survey | None, recorded: bool = False) -> None:
    suspects: Iterable[int] = range(len(tensors))
    if found is not None and not recorded and not found.inference:
        suspects = [position for position, _ in found.strided]
    for position in suspects:
        check_writable(f"tensors[{position}]", tensors[position], recorded)


def unobserved() -> bool:
    """Whether no tracer, transform or conversion is at work that would have to see a copy."""
    return not is_compiling() and not _torch.is_transforming() and watch.current.watcher is None


def survey(tensors: list[Tensor], to_write: bool) -> host.Survey | None:
    """Where the tensors lie, or None if torch's ops must serve them."""
    return found if unobserved() and (found := host.Survey(tensors, to_write)).plain else None


def buckets(tensors: list[Tensor], buffer_size: float) -> list[list[int]]:
    check_buffer_size(buffer_size)
    return host.buckets(tensors, int(min(plain(buffer_size), _LARGEST_SIZE)))


def flatten(tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
    if not tensors:
        raise ValueError("tensors is empty, so the result would have no dtype or device")
    found = _survey_of_one_kind(tensors, to_write=False)
    recorded = _recorded(tensors, found)
    if out is None:
        if found is None:
            return _concatenated(tensors)
        return _Flatten.apply(found, *tensors) if recorded else _packed(tensors, found)
    _check_buffer("out", out, tensors, found)
    if recorded or gate.wants_grad(out):
        raise RuntimeError("out= does not support automatic differentiation, but a tensor requires grad")
    check_writable("out", out, recorded=False)
    if found is None or not _is_buffer(out) or found.collides(out):
        return out.copy_(flatten(tensors))
    _copy(tensors, found, out, inward=True)
    _torch.bump_versions((out,))
    return out


def unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    check_tensor("flat", flat)
    check_tensors("like", like)
    if unobserved() and _is_buffer(flat) and not flat.requires_grad:
        _check_length("flat", flat, host.element_count(like))
        return host.carve(flat, like, separate=False)
    _check_length("flat", flat, sum(tensor.numel() for tensor in like))
    return _split(flat, [tensor.shape for tensor in like])


def unflatten_into(flat: Tensor, tensors: list[Tensor]) -> None:
    found = _survey_of_one_kind(tensors, to_write=True)
    _check_buffer("flat", flat, tensors, found)
    recorded = _recorded(tensors, found) or gate.wants_grad(flat)
    check_all_writable(tensors, found, recorded)
    if found is None or recorded or not _is_buffer(flat) or _would_race(found, flat):
        # In order, so that the last of two overlapping tensors wins; from a copy, in case they lie in the buffer.
        for tensor, piece in zip(tensors, _split(flat.clone(), [tensor.shape for tensor in tensors]), strict=True):
            tensor.copy_(piece.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else piece)
        return
    _torch.bump_versions(tensors)  # first, while the survey has left them in the cache
    _copy(tensors, found, flat.clone() if found.collides(flat) else flat, inward=False)


def _survey_of_one_kind(tensors: list[Tensor], to_write: bool) -> host.Survey | None:
    found = survey(tensors, to_write)
    if found is not None and found.uniform:
        return found
    check_tensors("tensors", tensors)
    for index, tensor in enumerate(tensors):
        _check_kind(f"tensors[{index}]", tensor, tensors[0])
    return None


def _check_kind(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.dtype != first.dtype or tensor.device != first.device:
        raise ValueError(
            f"{name} is {tensor.dtype} on {tensor.device}, but tensors[0] is {first.dtype} on {first.device}: "
            "a buffer has one dtype and one device"
        )


def _check_length(name: str, flat: Tensor, elements: int) -> None:
    if flat.shape != (elements,):
        raise ValueError(f"{name} has shape {tuple(flat.shape)}, but the tensors need shape ({elements},)")


def _check_buffer(name: str, flat: Tensor, tensors: list[Tensor], found: host.Survey | None) -> None:
    check_tensor(name, flat)
    _check_length(name, flat, sum(tensor.numel() for tensor in tensors) if found is None else found.elements)
    if tensors:
        _check_kind(name, flat, tensors[0])


def _recorded(tensors: list[Tensor], found: host.Survey | None) -> bool:
    return gate.wants_grad(*tensors) if found is None else found.needs_grad and torch.is_grad_enabled()


def _is_buffer(flat: Tensor) -> bool:
    return views.plain_device(flat) is not None and flat.is_contiguous()


def _would_race(found: host.Survey, flat: Tensor) -> bool:
    """Whether `_copy` might write to overlapping tensors out of order."""
    on_host = gate.is_open(flat.get_device()) and gate.backend_of(flat).on_host
    return bool(found.threaded or found.strided or not on_host) and found.overlap()


def _concatenated(tensors: list[Tensor]) -> Tensor:
    check_size(sum(tensor.numel() for tensor in tensors), tensors[0])
    return torch.cat([(each if each.layout == torch.strided else each.to_dense()).reshape(-1) for each in tensors])


def _split(flat: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """Its backward is one concatenation, where that of separate slices would fill a whole buffer for each."""
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes]) if shapes else ()
    shaped = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    return [piece if piece.numel() else piece.clone() for piece in shaped]  # resized, a view would cover its neighbours


def _packed(tensors: list[Tensor], found: host.Survey) -> Tensor:
    flat = tensors[0].new_empty(found.elements)
    if found.elements:
        _copy(tensors, found, views.prefer_huge_pages(flat), inward=True)
    return flat


def _copy(tensors: list[Tensor], found: host.Survey, flat: Tensor, inward: bool) -> None:
    backend = gate.backend_of(flat) if gate.serves_any_dtype(flat) else None
    if backend is None or backend.is_capturing():
        pairs = list(zip(tensors, host.carve(flat, tensors, separate=False), strict=True))
    else:
        pairs = [(tensors[at], flat[start : start + tensors[at].numel()]) for at, start in found.strided]
        if backend.on_host:
            found.copy(flat, inward)
        else:
            unit = min(flat.element_size(), 4)
            table, chunks = found.table(flat, inward, unit, CHUNK)
            copies.copy(unit, cuda_lanes=16 // unit)(chunks, CHUNK, backend.upload(table), len(table))
    for tensor, piece in pairs:
        if inward:
            piece.view(tensor.shape).copy_(tensor)
        else:
            tensor.copy_(piece.view(tensor.shape))


class _Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: host.Survey, *tensors: Tensor) -> Tensor:
        ctx.shapes = [tensor.shape for tensor in tensors]
        return _packed(list(tensors), found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_split(grad, ctx.shapes)
