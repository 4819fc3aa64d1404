"""What makes a call of unknown code unfit to run twice, apart from its writes: modules, and other ranks.

To find modules, it sets torch's global hooks for modules and buffers during the call, and looks for a module's method
on the stack at each call to torch inside it. To find other ranks, it compares each process group's count of
collectives, and counts the messages to one rank itself.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .. import _torch

_TO_ONE_RANK = "send", "recv", "recv_anysource"
_messages = 0  # so far


class ModuleWatch:
    """Between `start` and `stop`, notes whether this thread calls a module, or assigns to one of its buffers."""

    def __init__(self) -> None:
        self.has_seen_one, self._thread = False, threading.get_ident()

    def start(self) -> None:
        for hooks in _torch.GLOBAL_MODULE_HOOKS:
            hooks[id(self)] = self._note

    def stop(self) -> None:
        for hooks in _torch.GLOBAL_MODULE_HOOKS:
            hooks.pop(id(self), None)

    def _note(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.has_seen_one |= threading.get_ident() == self._thread


def is_in_a_module(outside: FrameType) -> bool:
    """Whether that frame has called a method of a module, which is running. No hook sees `module.forward(x)`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outside:
        code = frame.f_code
        if (
            code.co_argcount
            and code.co_varnames[0] == "self"
            and isinstance(frame.f_locals.get("self"), torch.nn.Module)
        ):
            return True
        frame = frame.f_back
    return False


def traffic() -> object:
    """It differs before and after a call that talks to other ranks. The groups' own methods pass no mode."""
    counts = [_torch.collectives_of(group) for group in _torch.process_groups()]
    return object() if None in counts else (_messages, counts)


def counted_messages() -> Iterator[tuple[type, str, Callable[..., object]]]:
    """Methods for process groups, which do not count what they send to one rank, or get from it."""
    if _torch.process_groups():
        group = torch.distributed.ProcessGroup
        yield from ((group, name, _counting(getattr(group, name))) for name in _TO_ONE_RANK)


def _counting(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def counting(*args: Any, **kwargs: Any) -> object:
        global _messages
        _messages += 1
        return method(*args, **kwargs)

    return counting
