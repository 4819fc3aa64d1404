"""Lets the conversion see accel's own ops, which write through raw pointers where torch shows it nothing."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor


class Watcher(Protocol):
    def watch(
        self, run: Callable[[], Tensor], written: Tensor | None, rule: Callable[..., Any] | None,
        operands: Callable[[], Sequence[Any]],
    ) -> Tensor:  # fmt: skip
        """Calls `run`, which overwrites `written`. If there is a `rule`, its result is `rule(*operands())`."""


class _Current(threading.local):
    watcher: Watcher | None = None
    hidden: tuple[weakref.ref[Tensor], weakref.ref[Any]] | None = None


current = _Current()


def note_hidden_node(view: Tensor, node: Any) -> None:
    """The node of an op that overwrites a view is wrapped in another, and cannot be reached through `grad_fn`."""
    current.hidden = weakref.ref(view), weakref.ref(node)


def take_hidden_node(result: object) -> Any:
    hidden, current.hidden = current.hidden, None
    return hidden[1]() if hidden and hidden[0]() is result else None


def overwrite(tensor: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """Calls `run`, a kernel that writes to `tensor`."""
    return run() if current.watcher is None else current.watcher.watch(run, tensor, None, tuple)
