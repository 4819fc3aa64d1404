"""The torch function mode that shows each call to the recorder."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._core.graph import Value
from .._core.record import Recorder
from .._core.replay import Replayer
from .._host import shortcuts
from .._host.frames import ThreadState
from . import ops
from .logits.heads import WATCHED, Heads, deferred_linear


def _is_watched(func: object) -> bool:
    return type(func).__hash__ is not None and func in WATCHED


def _traced(func: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """Dynamo takes `x.unflatten(...)` as one op, but would trace the Python of `Tensor.unflatten(x, ...)`, and fail."""
    if func is Tensor.unflatten:
        return args[0].unflatten(*args[1:], **kwargs)
    if func is Tensor.dim_order:
        return args[0].dim_order(*args[1:], **kwargs)
    return func(*args, **kwargs)


class Recording(shortcuts.ModeWithShortcut, TorchFunctionMode):
    """It stays Python because Dynamo traces it, where a converted model has a compiled part."""

    def __init__(self, thread: ThreadState, orphans: list[weakref.ref[Value]], replayer: Replayer) -> None:
        super().__init__()
        self.recorder = Recorder(thread, orphans, replayer, ops.declaration_of)
        self.thread = thread
        self.look_for(None)

    def look_for(self, heads: Heads | None) -> None:
        """There are heads during a forward pass with `defer_logits`."""
        self.heads, self.shortcut = heads, self.recorder.dispatch if heads is None else None

    @_torch.never_compile_alone
    def __torch_function__(
        self, func: Callable[..., object], types: tuple[type, ...], args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:  # fmt: skip
        if is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        if self.heads is not None and _is_watched(func) and self.thread.is_wanted():
            heads = self.heads
            if (arguments := heads.arguments_for(func, args, kwargs or {})) is not None:
                return self.recorder.dispatch(self, deferred_linear, (), arguments, None)
            result = self.recorder.dispatch(self, func, types, args, kwargs)
            heads.note_result(func, args, result)
            return result
        return self.recorder.dispatch(self, func, types, args, kwargs)


shortcuts.enable_for_mode(Recording)
