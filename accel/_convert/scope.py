"""When the mode is on: for one thread, during the outermost converted forward or while torch is replaced."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from .. import _torch
from .._core.graph import Value
from .._core.ledger import Ledger
from .._core.policy import DropCheap
from .._core.replay import Replayer
from .._host.frames import ActiveCall, ThreadState
from .._host.tensors import tensors_in
from .._runtime import devices, watch
from . import custom_functions
from .history import History, history_of, new_replayer
from .logits.heads import Heads
from .mode import Recording

_outside_models = new_replayer()


class StepObserver(Protocol):
    """Looks on while a model is measured."""

    def history_of(self, model: object) -> History:
        """In place of the model's own, which must not learn from this step."""

    def before_close(self, ledger: Ledger) -> None: ...


class Scope:
    def __init__(self) -> None:
        self.thread = ThreadState()
        self.mode: Recording | None = None
        self.observer: StepObserver | None = None
        self._history: History | None = None  # of the model whose policy the recorder has
        self._orphans: list[weakref.ref[Value]] = []
        self._unconverted: weakref.ref[ActiveCall] | None = None

    def enter_forward(self, model: object, args: object, frame: FrameType) -> None:
        """`frame` runs the hooks and the forward of the outermost model, for a caller that catches exceptions."""
        self.thread.forward = None
        self.update()  # ends what an interrupted forward has left
        # The frame owns the call: holding a frame here would keep its tensors alive. After Ctrl-C the mode is idle
        # at once, and leaves torch's stack when the traceback lets go of the frame.
        frame.f_locals["_accel_call"] = call = ActiveCall(frame.f_back or frame)
        self.thread.forward = weakref.ref(call, lambda _: self.update())
        history = self._history_of(model)
        self.update(history.replayer)
        if self.mode is None:
            return
        if history.heads is not None:
            self.mode.look_for(Heads(history.heads, history.warn_of_whole_logits, _call_of(model, args, frame)))
        if torch.is_grad_enabled():
            self._history, recorder = history, self.mode.recorder
            recorder.ledger.set_inputs(args if history.budget is None else (args, frame.f_locals.get("kwargs")))
            recorder.set_policy(history.policy_for(recorder.ledger))
            if history.budget is not None:
                custom_functions.watch_for(self)

    def enter_generation(self, model: object, args: object, frame: FrameType) -> bool:
        """Without gradients, call this first. It says whether the pass is too small to defer, and so left alone."""
        heads = self._history_of(model).heads
        if heads is None or not heads.small_calls.is_small(_call_of(model, args, frame)):
            return False
        frame.f_locals["_accel_call"] = call = ActiveCall(frame.f_back or frame)
        self.thread.generation = weakref.ref(call)
        return True

    def _history_of(self, model: object) -> History:
        return history_of(model) if self.observer is None else self.observer.history_of(model)

    def leave_forward(self, module: torch.nn.Module, frame: FrameType, output: object) -> None:
        """`frame` runs the hooks after the forward of some module."""
        call = None if self.thread.forward is None else self.thread.forward()
        if call is not None and (call.frame is frame.f_back or not self.thread.in_forward()):
            self._end_forward(module, (), output, torch.nn.Module.parameters(module))

    def call_converted(self, converted: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function as an outermost forward, with the options and the history of `converted`."""
        output = None
        try:
            self.enter_forward(converted, args, sys._getframe())
            output = function(*args, **kwargs)
            return output
        finally:
            self._end_forward(converted, args, output, iter(tensors_in((output, args, kwargs))))

    def _end_forward(self, model: object, args: object, output: object, tensors: Iterator[torch.Tensor]) -> None:
        """The first of the `tensors` tells the device."""
        self.thread.forward = None
        history, heads = self._history, None if self.mode is None else self.mode.heads
        has_budget = history is not None and history.budget is not None
        was_idle = self.mode is not None and self.mode.recorder.is_idle() and not has_budget
        self.update()
        if was_idle and (tensor := next(tensors, None)) is not None:
            devices.warn_once_if_foreign(tensor.device)
        if heads is not None:
            heads.learn(output)
        if history is not None:
            if not history.has_trained and output is not None and _torch.current_backward() < 0:
                history.warn_of_defaults(model, args, heads)
            history.warn()

    def call_unconverted(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """With the mode off torch's stack, and no module's hook starting it."""
        if self.is_unconverted():
            return function(*args, **kwargs)
        call = ActiveCall(sys._getframe(1))
        self._unconverted = weakref.ref(call)
        try:
            _put_on_the_stack(None)
            return function(*args, **kwargs)
        finally:
            _put_on_the_stack(self.mode)

    def is_unconverted(self) -> bool:
        call = None if self._unconverted is None else self._unconverted()
        return call is not None and call.is_running()

    def update(self, replayer: Replayer = _outside_models) -> None:
        """Makes torch's stack of modes match what is wanted."""
        if not self.thread.on_own_thread():
            return
        is_over = not self.thread.in_forward()
        if is_over and self.mode is not None:
            self.mode.look_for(None)
        try:
            if is_over and self._history is not None:
                self._end_policy()
        finally:  # the plan may rebuild a tensor, and so run out of memory
            self._set_mode(replayer)

    def _end_policy(self) -> None:
        self._history = None
        custom_functions.stop_watching_for(self)
        if self.mode is not None:
            self.mode.recorder.ledger.set_inputs(())
            self.mode.recorder.set_policy(DropCheap(self.mode.recorder.ledger))

    def _set_mode(self, replayer: Replayer) -> None:
        wanted = self.thread.is_wanted()
        if wanted and self.mode is not None:
            return
        if self.mode is not None:
            if self.observer is not None:
                self.observer.before_close(self.mode.recorder.ledger)
            self.mode.recorder.close()
        self.mode = Recording(self.thread, self._orphans, replayer) if wanted else None
        watch.current.watcher = None if self.mode is None else self.mode.recorder
        _put_on_the_stack(self.mode)


def _call_of(model: object, args: object, frame: FrameType) -> object:
    return getattr(model, "training", None), args, frame.f_locals.get("kwargs")


def _put_on_the_stack(own: Recording | None) -> None:
    modes = [mode for mode in _torch.function_modes() if not isinstance(mode, Recording)]
    if own is not None:
        # Below the others, so that leaving a `with` block that was entered earlier pops its own mode, not ours.
        modes.insert(bool(modes) and _torch.is_default_device_mode(modes[0]), own)
    _torch.set_function_modes(modes)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()


current = _PerThread()
