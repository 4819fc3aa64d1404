"""Lets the conversion see accel's own ops, which write through raw pointers where torch shows it nothing."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .._lanes.values import Rule
from .._rules.masked import Masked
from .broadcast import Operand


class Private(NamedTuple):
    """An operand that nobody else can change, so that it need not be copied."""

    tensor: Tensor


class Formula(NamedTuple):
    """A result as `rule(*operands)`, element by element."""

    rule: Rule
    operands: Sequence[Operand | Private]
    exact: bool = False  # this very rule computed the result, so it gives the same bits again
    smooth: bool = True  # a rounding error in an operand stays one
    masked: Masked | None = None  # the masked op whose forward the rule is


Describe = Callable[[], Formula | None]


class Watcher(Protocol):
    def watch(
        self, run: Callable[[], Tensor], written: Tensor | None = None, formula: Describe | None = None
    ) -> Tensor:
        """Calls `run`, which overwrites `written`. Afterwards it may ask for the formula of the result."""


class _Current(threading.local):
    watcher: Watcher | None = None


current = _Current()


def overwrite(tensor: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """Calls `run`, a kernel that writes to `tensor`."""
    return run() if current.watcher is None else current.watcher.watch(run, tensor)


def described(run: Callable[[], Tensor], formula: Callable[[Tensor], Formula | None]) -> Tensor:
    """Calls `run`, whose result has this formula. It writes to nothing that the watcher does not know of."""
    result = run()
    if current.watcher is not None:
        current.watcher.watch(lambda: result, formula=lambda: formula(result))
    return result
