"""Lets the conversion see accel's own ops, which write through raw pointers where torch shows it nothing."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from .. import _torch
from .._host import tripwires
from .._host.formulas import Formula as Formula

Describe = Formula | Callable[[], Formula]  # a function where the operands exist only after the call
Remake = Callable[..., Sequence[Tensor]]  # reads a mask's planes off its sources


class Watcher(Protocol):
    def watch(
        self, run: Callable[[], Tensor], written: Tensor | None = None, formula: Describe | None = None
    ) -> Tensor:
        """Calls `run`, which overwrites `written`. Afterwards it may ask for the formula of the result."""

    def announce(self, result: Tensor, formula: Formula | None) -> None:
        """Gives the formula of the result of torch's call that is being served."""

    def note_mask(self, sources: Sequence[Tensor | None], remake: Remake) -> None:
        """Says that the call that is being served saves a mask, where torch's saves the sources."""

    def narrowed(self, tensor: Tensor) -> Tensor | None:
        """A detached half-type tensor with the same values, if it saw them cast from one."""

    def note_loss(self, logits: int) -> None:
        """Tells a budget of a loss that torch would compute from so many bytes of logits."""

    def note_copy(self, nbytes: int) -> None:
        """Tells a budget that the call that is being served holds a private copy."""


class _Current(threading.local):
    watcher: Watcher | None = None


current = _Current()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    before = current.watcher
    try:
        current.watcher = None
        yield
    finally:
        current.watcher = before


def overwrite(tensor: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """Calls `run`, a kernel that writes to `tensor`."""
    if current.watcher is not None:
        return current.watcher.watch(run, tensor)
    tripwires.trip_at(_torch.storage_address(tensor))
    return run()


def note_mask(sources: Sequence[Tensor | None], remake: Remake) -> None:
    if current.watcher is not None:
        current.watcher.note_mask(sources, remake)


def announce(result: Tensor, formula: Formula | None) -> Tensor:
    if current.watcher is not None:
        current.watcher.announce(result, formula)
    return result


def narrowed(tensor: Tensor) -> Tensor | None:
    return None if current.watcher is None else current.watcher.narrowed(tensor)


def note_loss(logits: int) -> None:
    if current.watcher is not None:
        current.watcher.note_loss(logits)


def note_copy(nbytes: int) -> None:
    if current.watcher is not None:
        current.watcher.note_copy(nbytes)
