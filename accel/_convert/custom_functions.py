"""Shows custom autograd Functions to the recorder, while a forward pass under a budget is open on any thread.

No mode sees `Function.apply`. But it ends in `super().apply`, which finds a method that is set on its base class,
even through an alias that was bound earlier. The calls of other threads pass through.

In torch 2.16 `Function.apply` is itself a method in C, and `_host/methods.pyx` diverts that.
"""

import contextlib
import functools
import threading
from typing import Any

from .. import _torch
from .._core import effects
from .._core.record import Recorder
from .._host import methods
from .._runtime import watch

# Those of modules' backward hooks and of FSDP2 only pass tensors through.
_PASSING = "BackwardHookFunction", "RegisterPostBackwardFunction"

_IS_IN_C = methods.can_divert(_torch.FUNCTION_APPLY)

_lock = threading.Lock()
_watchers: set[object] = set()
_undo = contextlib.ExitStack()


def watch_for(scope: object) -> None:
    with _lock:
        if not _watchers:
            replaced: list[tuple[type, str, object]] = [*effects.counted_messages()]
            if _IS_IN_C:
                _undo.callback(methods.restore)
                methods.divert(_torch.FUNCTION_APPLY, _apply)
            else:
                replaced.append((_torch.FunctionBase, "apply", classmethod(_apply)))
            for owner, name, method in replaced:
                before = vars(owner).get(name)
                _undo.callback(_put_back, owner, name, before)
                setattr(owner, name, method)
        _watchers.add(scope)


def stop_watching_for(scope: object) -> None:
    if scope in _watchers:
        with _lock:
            _watchers.discard(scope)
            if not _watchers:
                _undo.close()


def _put_back(owner: type, name: str, before: object) -> None:
    if before is not None:
        setattr(owner, name, before)
    elif name in vars(owner):
        delattr(owner, name)


@_torch.never_compile_alone
def _apply(function: Any, /, *args: object, **kwargs: object) -> object:
    apply = functools.partial(methods.call_original, function) if _IS_IN_C else _torch.direct_apply(function)
    recorder = watch.current.watcher
    if not isinstance(recorder, Recorder) or _is_known(function.__module__, function.__name__):
        return apply(*args, **kwargs)
    return recorder.apply(function, apply, args, kwargs)


@functools.lru_cache(maxsize=1024)
def _is_known(module: str, name: str) -> bool:
    return module.startswith("accel.") or (module.startswith("torch.") and name in _PASSING)
