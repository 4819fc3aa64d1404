"""When the mode is on: for one thread, during the outermost converted forward or while torch is replaced."""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

from .. import _torch
from .._host.conversion import Demand, Forward, Ledger, Replayer, Value
from .._runtime import devices, watch
from .history import History, history_of, new_replayer
from .logits.heads import Heads
from .mode import Recording

_outside_models = new_replayer()


class StepObserver(Protocol):
    """Looks on while a model is measured."""

    def history_of(self, model: torch.nn.Module) -> History:
        """In place of the model's own, which must not learn from this step."""

    def before_close(self, ledger: Ledger) -> None: ...


class Scope:
    def __init__(self) -> None:
        self.demand = Demand()
        self.mode: Recording | None = None
        self.observer: StepObserver | None = None
        self._budgeted: History | None = None  # the model whose forward runs under a budget
        self._orphans: list[weakref.ref[Value]] = []
        self._aside: weakref.ref[Forward] | None = None

    def enter_forward(self, model: torch.nn.Module, args: object, frame: FrameType) -> None:
        """`frame` runs the hooks and the forward of the outermost model, for a caller that catches exceptions."""
        self.demand.forward = None
        self.update()  # ends what an interrupted forward has left
        # The frame owns the Forward: holding a frame here would keep its tensors alive. After Ctrl-C the mode is idle
        # at once, and leaves torch's stack when the traceback lets go of the frame.
        frame.f_locals["_accel_call"] = call = Forward(frame.f_back or frame)
        self.demand.forward = weakref.ref(call, lambda _: self.update())
        self.demand.set_inputs(args)
        self._begin(history_of(model) if self.observer is None else self.observer.history_of(model))

    def _begin(self, history: History) -> None:
        self.update(history.replayer)
        if history.backoffs is not None and self.mode is not None:
            self.mode.heads = Heads(history.backoffs)
        if history.allowance is not None and self.mode is not None and torch.is_grad_enabled():
            self._budgeted = history
            if (allowance := history.allowance_for_a_forward()) is not None:
                self.mode.recorder.begin_budget(allowance)

    def leave_forward(self, module: torch.nn.Module, frame: FrameType, output: object) -> None:
        """`frame` runs the hooks after the forward of some module."""
        call = None if self.demand.forward is None else self.demand.forward()
        if call is not None and (call.frame is frame.f_back or not self.demand.in_forward()):
            self.demand.forward = None
            self.demand.set_inputs(())
            budgeted, heads = self._budgeted, None if self.mode is None else self.mode.heads
            was_idle = self.mode is not None and self.mode.recorder.is_idle()
            self.update()
            if was_idle and (weight := next(torch.nn.Module.parameters(module), None)) is not None:
                devices.warn_once_if_foreign(weight.device)
            if heads is not None:
                heads.learn(output)
            if budgeted is not None:
                budgeted.warn()

    def call_aside(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """With the mode off torch's stack, and no module's hook starting it."""
        if self.is_aside():
            return function(*args, **kwargs)
        call = Forward(sys._getframe(1))
        self._aside = weakref.ref(call)
        try:
            _put_on_the_stack(None)
            return function(*args, **kwargs)
        finally:
            _put_on_the_stack(self.mode)

    def is_aside(self) -> bool:
        call = None if self._aside is None else self._aside()
        return call is not None and call.is_running()

    def update(self, replayer: Replayer = _outside_models) -> None:
        """Makes torch's stack of modes match what is wanted."""
        if not self.demand.on_own_thread():
            return
        is_over = not self.demand.in_forward()
        if is_over and self.mode is not None:
            self.mode.heads = None
        try:
            if is_over and self._budgeted is not None:
                self._end_budget()
        finally:  # the plan may rebuild a tensor, and so run out of memory
            self._set_mode(replayer)

    def _end_budget(self) -> None:
        self._budgeted = None
        if self.mode is not None:
            self.mode.recorder.end_budget()

    def _set_mode(self, replayer: Replayer) -> None:
        wanted = self.demand.is_wanted()
        if wanted and self.mode is not None:
            return
        if self.mode is not None:
            if self.observer is not None:
                self.observer.before_close(self.mode.recorder.ledger)
            self.mode.recorder.close()
        self.mode = Recording(self.demand, self._orphans, replayer) if wanted else None
        watch.current.watcher = None if self.mode is None else self.mode.recorder
        _put_on_the_stack(self.mode)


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
