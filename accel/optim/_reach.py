"""The tensors that some code may read, such as the function that a checkpoint runs again in backward.

It follows modules, containers, closures, methods and partials, and the globals that the user's own code names. Any
other object is opened only where code holds it directly: further on, everything leads to the whole model.
"""

import functools
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from .. import _torch
from .._host.conversion import Slot

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CLOSED = "accel.", "torch.distributed."  # their bookkeeping knows the model, and computes nothing from it unseen
_PLAIN = frozenset({type(None), bool, int, float, str})


def reach_of(root: object) -> Iterator[Tensor | Slot]:
    seen: dict[int, object] = {}
    waiting: list[tuple[Iterable[object], bool]] = [((root,), True)]  # and whether code holds them directly
    while waiting:
        things, is_direct = waiting.pop()
        for thing in things:
            if type(thing) in _PLAIN or id(thing) in seen:
                continue
            if isinstance(thing, Tensor | Slot):
                yield thing
            elif isinstance(thing, dict | list | tuple | set):
                if not thing:
                    continue
                waiting.append((list(thing.values() if isinstance(thing, dict) else thing), is_direct))
            elif isinstance(thing, torch.nn.Module):
                waiting.append(([*vars(thing).values(), type(thing).forward], False))
            elif (held := _held_by_code(thing)) is not None:
                waiting.append((held, True))
            elif (is_direct or callable(thing)) and _can_open(thing):
                waiting.append((list(vars(thing).values()), False))
            else:
                continue
            seen[id(thing)] = thing


def _can_open(thing: object) -> bool:
    is_instance = hasattr(thing, "__dict__") and not isinstance(thing, type | types.ModuleType)
    return is_instance and not type(thing).__module__.startswith(_CLOSED)


def _held_by_code(thing: object) -> Iterable[object] | None:
    """None if it is no code."""
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, _torch.SavedTensor):
        return _torch.packed_and_hook(thing)
    if not isinstance(thing, types.FunctionType):
        return None
    if (segment := _torch.segment_run_by(thing)) is not None:
        return segment
    held: list[object] = [thing.__defaults__, thing.__kwdefaults__]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    if not (thing.__code__.co_filename.startswith(_LIBRARIES) or str(thing.__module__).startswith(_CLOSED)):
        held += map(thing.__globals__.get, _names_in(thing.__code__))
    return held


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
