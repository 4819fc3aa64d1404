"""What is remembered of each outermost model from one step to the next."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._host.conversion import Allowance, Replayer
from .._runtime import fingerprints
from . import options
from .fusion import Fuser
from .logits.heads import Backoffs
from .repeat import call_again, call_with_autograd
from .sizes import readable

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]  # of each of torch's calls that is replayed


def new_replayer(free_backwards: int = 1, wrap: Wrapper = lambda replay: replay) -> Replayer:
    return Replayer(Fuser(free_backwards), wrap(call_again), wrap(call_with_autograd), fingerprints)


class History:
    def __init__(self, model: torch.nn.Module, wrap: Wrapper = lambda replay: replay) -> None:
        self.options, limit = options.of(model), options.limit_of(model)
        self.replayer = new_replayer(1 if limit is None else 2, wrap)
        self.allowance = None if limit is None else Allowance(limit.share, limit.size)
        self.backoffs: Backoffs | None = {} if options.defers_logits(model) else None
        self.warned: set[str] = set()  # shared with the parts of the model
        self.is_silent = False

    def allowance_for_a_forward(self) -> Allowance | None:
        """None where checkpointing runs a part again, whose backward follows at once."""
        if self.allowance is not None and _torch.current_backward() >= 0:
            self.allowance.overruled = True
            return None
        return self.allowance

    def warn(self) -> None:
        if self.allowance is None:
            return
        if self.allowance.floor:
            self._warn_once(
                "floor",
                f"accel cannot meet a budget of {readable(self.allowance.size or 0)}: the floor for this model and "
                f"batch is about {readable(self.allowance.floor)}, and accel gets as close to it as it can",
            )
        if self.allowance.overruled:
            self._warn_once(
                "checkpointing",
                "accel's budget does not reach inside checkpointing or other saved-tensor hooks. The budget replaces "
                "checkpointing: turn that off",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned and not self.is_silent:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=2)


_histories: dict[int, History] = {}  # by the id of a model, which need not be hashable


def history_of(model: torch.nn.Module) -> History:
    chosen, known = options.of(model), _histories.get(id(model))
    if known is not None and known.options is chosen:
        return known
    if known is None:
        weakref.finalize(model, _histories.pop, id(model), None)
    history = History(model)
    if chosen is not None:
        relatives = (each for each in list(_histories.values()) if each.options is chosen)
        history.warned = next(relatives, history).warned
    _histories[id(model)] = history
    return history
