"""When the mode is on: for one thread, during the outermost converted forward or while torch is replaced."""

import threading
import weakref
from types import FrameType

from .. import _torch
from .._host import frames
from .._runtime import watch
from .mode import Slimming


class _Token:
    """Lives in the locals of a forward's frame."""


class Scope:
    def __init__(self) -> None:
        self.mode: Slimming | None = None
        self.replacing = False
        self.forced: bool | None = None  # the report turns the mode on and off, whatever the model's hooks say
        self._frame = 0  # the id of the outermost forward's frame; holding the frame would keep its tensors alive
        self._token: weakref.ref[_Token] | None = None
        self._thread = threading.get_ident()

    def in_forward(self) -> bool:
        """Ctrl-C skips the hooks after a forward, so this looks at the stack and trusts no flag."""
        if self._token is None or self._token() is None:
            return False
        return frames.is_running(self._frame)

    def is_wanted(self) -> bool:
        if threading.get_ident() != self._thread:  # autograd hands the stack of modes to its own threads
            return False
        return (self.replacing or self.in_forward()) if self.forced is None else self.forced

    def enter_forward(self, frame: FrameType) -> None:
        if not self.in_forward():
            self._token = None
            self.update()  # ends what an interrupted forward has left
            frame.f_locals["_accel_token"] = token = _Token()
            # After Ctrl-C the mode is idle at once, and leaves the stack when the traceback lets go of the frame.
            self._frame, self._token = id(frame), weakref.ref(token, lambda _: self.update())
            self.update()

    def leave_forward(self, frame: FrameType) -> None:
        if id(frame) == self._frame or not self.in_forward():
            self._token = None
            self.update()

    def update(self) -> None:
        """Makes torch's stack of modes match what is wanted."""
        if threading.get_ident() != self._thread:
            return
        wanted = self.is_wanted()
        if wanted and self.mode is not None:
            return
        if self.mode is not None:
            self.mode.ledger.entries.clear()
        modes = [mode for mode in _torch.function_modes() if not isinstance(mode, Slimming)]
        watch.current.watcher = self.mode = Slimming(self.is_wanted) if wanted else None
        if wanted:
            # Below the others, so that leaving a `with` block that was entered earlier pops its own mode, not ours.
            modes.insert(bool(modes) and _torch.is_default_device_mode(modes[0]), self.mode)
        _torch.set_function_modes(modes)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()


current = _PerThread()
