"""Where in a model a call was made, and which place holds the most memory."""

import collections
import sys
import weakref
from typing import NamedTuple

from torch.nn import Module

from .. import _torch


class Place(NamedTuple):
    op: str
    module: "weakref.ref[Module] | None"  # the innermost one that was running
    model: "weakref.ref[Module] | None"  # the outermost

    def describe(self) -> str:
        op = "a compiled graph" if self.is_compiled() else self.op.strip("_")
        module, model = (None if each is None else each() for each in (self.module, self.model))
        if module is None or model is None:
            return f"{op}, outside any module"
        name = next((name for name, each in Module.named_modules(model) if each is module), None)
        return f"{op}, in {type(module).__name__}" + (f" {name!r}" if name else "")

    def is_compiled(self) -> bool:
        return self.op == _torch.COMPILED_FUNCTION


def place_of(op: str) -> Place:
    """Of the call that is being made."""
    modules = _torch.modules_running_in(sys._getframe(1))
    return Place(op, weakref.ref(modules[0]), weakref.ref(modules[-1])) if modules else Place(op, None, None)


def heaviest(places: list[Place], nbytes: list[int]) -> Place:
    """The op whose calls have the most bytes together, at the one of them that has the most."""
    calls = list(zip(places, nbytes, strict=False))
    by_op: collections.Counter[str] = collections.Counter()
    for place, count in calls:
        by_op[place.op] += count
    ((op, _),) = by_op.most_common(1)
    return max((call for call in calls if call[0].op == op), key=lambda call: call[1])[0]
