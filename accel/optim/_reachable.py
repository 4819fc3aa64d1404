"""The tensors that some code may read, such as the function that a checkpoint runs again in backward.

It follows modules, containers, closures, methods and partials, and the globals that the user's own code names. Any
other object is opened only where code holds it directly: further on, everything leads to the whole model.
"""

import dis
import functools
import sysconfig
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core.graph import Slot

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CLOSED = "accel.", "torch.distributed."  # their bookkeeping knows the model, and computes nothing from it unseen
_SKIPPED = frozenset({type(None), bool, int, float, str, *weakref.ProxyTypes})  # a dead proxy raises at any look
_CONTAINERS = dict, list, tuple, set
_CODE = types.FunctionType, types.MethodType, functools.partial, _torch.SavedTensor
_ENDS = Tensor, Slot


def reachable_tensors(root: object) -> Iterator[Tensor | Slot]:
    seen: dict[int, object] = {}
    waiting: list[tuple[Iterable[Any], bool]] = [((root,), True)]  # and whether code holds them directly
    while waiting:
        things, is_direct = waiting.pop()
        for thing in things:
            if type(thing) in _SKIPPED or id(thing) in seen:
                continue
            if isinstance(thing, _CONTAINERS):
                if not thing:  # as a module's many dicts of hooks are
                    continue
                waiting.append((list(thing.values() if isinstance(thing, dict) else thing), is_direct))
            elif isinstance(thing, torch.jit.ScriptModule):
                yield from thing.parameters()
            elif isinstance(thing, torch.nn.Module):
                waiting.append(([*vars(thing).values(), type(thing).forward], False))
            elif isinstance(thing, _ENDS):
                waiting.append((_torch.checkpoint_arguments_in(thing), False))
                yield thing
            elif isinstance(thing, _CODE):
                waiting.append((_held_by(thing), True))
            elif (is_direct or callable(thing)) and _can_open(thing):
                waiting.append((list(vars(thing).values()), False))
            else:
                continue
            seen[id(thing)] = thing


def _can_open(thing: object) -> bool:
    is_instance = hasattr(thing, "__dict__") and not isinstance(thing, (type, types.ModuleType))
    return is_instance and not type(thing).__module__.startswith(_CLOSED)


def _held_by(thing: Any) -> Iterable[object]:
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if not isinstance(thing, types.FunctionType):
        return _torch.packed_and_hook(thing)
    if (segment := _torch.segment_run_by(thing)) is not None:
        return segment
    held: list[object] = [thing.__defaults__, thing.__kwdefaults__]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    if not (thing.__code__.co_filename.startswith(_LIBRARIES) or str(thing.__module__).startswith(_CLOSED)):
        held += map(thing.__globals__.get, _globals_named_in(thing.__code__))
    return held


@functools.lru_cache(maxsize=1024)
def _globals_named_in(code: types.CodeType) -> set[str]:
    """Not all of `co_names`, which has attributes too: `self.model` does not lead to a script's `model`."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_named_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))
