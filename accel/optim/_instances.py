"""Finds the objects of a class that leave no mark on a parameter or a graph, such as DDP and GradScaler."""

import gc
import sys
import weakref
from typing import Generic, TypeVar

Kind = TypeVar("Kind")


class Instances(Generic[Kind]):
    """It searches the heap, but only when an instance may have been made."""

    def __init__(self, kind: type[Kind]) -> None:
        self.is_complete = False  # `gc.freeze` hides whatever existed then
        self._kind = kind
        self._found: weakref.WeakSet[Kind] = weakref.WeakSet()
        self._last_counts: object = None

    def find(self) -> list[Kind]:
        if self._counts() != self._last_counts:
            self._found |= weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), self._kind))
            self.is_complete = any(each is self._kind for each in gc.get_objects())
            self._last_counts = self._counts()
        return list(self._found)

    def _counts(self) -> tuple[int, ...]:
        """Each instance holds a reference to its class."""
        classes: list[type] = [self._kind]
        for kind in classes:
            classes += kind.__subclasses__()
        return len(self._found), *map(sys.getrefcount, classes)
