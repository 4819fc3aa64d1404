"""Tells the user which op made large logits whole, and in which line."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ... import _torch
from ..sizes import readable

_LIBRARIES = Path(__file__).parents[2], Path(torch.__file__).parent
# Less is not worth a word: a million logits, or a part such as the last position's.
_FEWEST_LOGITS, _SMALLEST_PART = 1 << 20, 0.2


class Notice(NamedTuple):
    message: str
    file: str
    line: int


class _Running(threading.local):
    function: object = None  # of torch's, which was called with deferred logits


_running = _Running()


@contextlib.contextmanager
def calling(function: object) -> Iterator[None]:
    outer = _running.function
    try:
        _running.function = outer or function
        yield
    finally:
        _running.function = outer


class ProductUsage:
    """What became of one deferred product. It outlives the product, and holds no tensor."""

    def __init__(self, logits: int) -> None:
        self.was_materialized = False
        self._logits = logits
        self._notice: Notice | None = None
        self._tell: Callable[[Notice], None] | None = None

    def note_whole(self, elements: int, dtype: torch.dtype) -> None:
        self.was_materialized = True
        if self._notice is None and elements >= max(_FEWEST_LOGITS, _SMALLEST_PART * self._logits):
            self._notice = _notice_of(elements * dtype.itemsize)
            if self._tell is not None:
                self._tell(self._notice)

    def confirm(self, tell: Callable[[Notice], None]) -> None:
        """Call once the product is known to be a head's. A wide inner layer's result is meant to be used whole."""
        self._tell = tell
        if self._notice is not None:
            tell(self._notice)


def _notice_of(nbytes: int) -> Notice:
    name = getattr(_running.function, "__name__", "an op").strip("_").partition(".")[0]
    cause = f"`{name}`" if (node := _torch.running_node()) is None else f"`{name}`, in {node.name()},"
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES)):
        frame = frame.f_back
    file, line = ("<backward>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
    message = (
        f"defer_logits: {cause} at {file}:{line} needs the logits whole, so accel computed all {readable(nbytes)} of "
        "them. They stay in tiles through elementwise ops, and through sum, mean, logsumexp, softmax, log_softmax, "
        "max, min, topk and gather over the classes. Write it with those, or give it fewer rows"
    )
    return Notice(message, file, line)
