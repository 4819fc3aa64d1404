"""Arguments as a budget has to take them: by keyword, of a subclass of Tensor, or sparse."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import _torch
from .._host.tensors import tensors_in

_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc

_CODE = type, types.FunctionType, types.ModuleType

Keywords = dict[str, Any]
Attributes = tuple[dict[str, Any], dict[str, Any]]  # an object's own dict, and a copy of it


def by_position(func: Callable[..., object], kwargs: Keywords) -> tuple[tuple[object, ...], Keywords]:
    """For a call of one of torch's ops with keywords alone: its first argument and the tensors after it come first."""
    names = _positional_names(getattr(func, "__name__", ""), frozenset(kwargs))
    args: list[object] = []
    kwargs = dict(kwargs)
    for name in names:
        if name not in kwargs or (args and not isinstance(kwargs[name], Tensor)):
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs


@functools.lru_cache(maxsize=1024)
def _positional_names(op: str, keywords: frozenset[str]) -> list[str]:
    for positional, names in _torch.signatures_of(op):
        if positional and positional[0] in keywords and keywords - {"requires_grad"} <= names:
            return positional
    return []


def snapshot(argument: Any) -> Any:
    """A copy of the nested lists and dicts, which unknown code may change."""
    if type(argument) in (tuple, list):
        return type(argument)(map(snapshot, argument))
    return {name: snapshot(each) for name, each in argument.items()} if type(argument) is dict else argument


def attributes_of(arguments: Iterable[object]) -> list[Attributes]:
    """Of the objects that unknown code is given, such as a quantiser's state, which may have others by backward."""
    objects = [each.__self__ if isinstance(each, types.MethodType) else each for each in arguments]
    kept = [each for each in objects if hasattr(each, "__dict__") and not isinstance(each, (Tensor, *_CODE))]
    return [(vars(each), dict(vars(each))) for each in kept]


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its storage has its values, so that a subclass adds nothing but Python."""
    return _torch.has_storage(tensor) and not _torch.handles_ops(tensor) and not tensor.is_nested


def without_subclasses(argument: Any, originals: dict[int, Tensor]) -> Any:
    """Views take the place of tensors that `has_own_memory`. `originals` gets each one, by the id of its view."""
    if type(argument) in (tuple, list):
        return type(argument)(without_subclasses(each, originals) for each in argument)
    if type(argument) is dict:
        return {name: without_subclasses(each, originals) for name, each in argument.items()}
    if not isinstance(argument, Tensor) or type(argument) in (Tensor, Parameter):
        return argument
    view = argument.as_subclass(Tensor)
    originals[id(view)] = argument
    return view


def is_lasting(tensor: Tensor) -> bool:
    """For one that is not ordinary: whether it is no activation, so that a replay may just be given it again."""
    if tensor.layout in _SPARSE and not tensor.requires_grad:
        return True
    return isinstance(_torch.base_of(tensor), Parameter)


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that have its values, as far as it shows them."""
    if has_own_memory(tensor):
        return [tensor if type(tensor) in (Tensor, Parameter) else tensor.as_subclass(Tensor)]
    if not is_lasting(tensor):  # a collective may still be filling it
        return []
    if not _torch.handles_ops(tensor):
        return _torch.sparse_parts_of(tensor.detach()) if tensor.layout in _SPARSE else []
    names = _torch.inner_tensors_of(tensor)
    inner = tensors_in(vars(tensor)) if names is None else [getattr(tensor, name) for name in names]
    return [part for each in inner for part in parts_of(each)]


def devices_of(args: tuple[object, ...], kwargs: Keywords) -> set[torch.device]:
    """Where one of torch's calls may draw random numbers."""
    if (device := kwargs.get("device")) is not None:
        return {torch.empty(0, device=device).device}  # with its index
    return {tensor.device for tensor in tensors_in((args, kwargs))} or {torch.get_default_device()}
