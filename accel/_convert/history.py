"""What is remembered of each outermost model, or converted function, from one step to the next."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from .. import _torch
from .._core.fusion import Fuser
from .._core.ledger import Ledger
from .._core.policy import DropCheap, Policy, Schedule
from .._core.replay import Replayer
from . import defaults, misses, options
from .budget import Budget
from .logits.heads import Heads, KnownHeads
from .logits.notices import Notice
from .sizes import readable

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]  # of each of torch's calls that is replayed


def new_replayer(free_backwards: int = 1, wrap: Wrapper = lambda replay: replay) -> Replayer:
    return Replayer(Fuser(free_backwards), wrap)


class History:
    def __init__(self, model: object, wrap: Wrapper = lambda replay: replay) -> None:
        self.options, limit = options.of(model), options.limit_of(model)
        self.replayer = new_replayer(1 if limit is None else 2, wrap)
        self.budget = None if limit is None else Budget(limit.share, limit.size)
        self.schedule: Schedule | None = Schedule()  # without one, every pass is recorded in full
        self.heads = KnownHeads() if options.defers_logits(model) else None
        self.warned: set[str] = set()  # shared with the parts of the model
        self.is_silent = False
        self.has_trained = False

    def policy_for(self, ledger: Ledger) -> Policy:
        if self.budget is None:
            return DropCheap(ledger, self.schedule)
        if _torch.current_backward() < 0:
            return self.budget.policy_for(ledger)
        self.budget.overruled = True  # checkpointing runs a part again, whose backward follows at once
        return DropCheap(ledger)

    def warn_of_defaults(self, model: object, args: object, heads: Heads | None) -> None:
        """Call after the first forward pass that has gradients."""
        self.has_trained = True
        if heads is not None:
            for message in defaults.about_the_head(defaults.modules_of(model, args), heads):
                self._warn_once("no head", message)
        elif self.budget is None:
            for message in defaults.about_checkpointing(defaults.modules_of(model, args)):
                self._warn_once("checkpointing", message)

    def warn(self) -> None:
        if (budget := self.budget) is None:
            return
        if "floor" not in self.warned:
            self._warn_of_a_miss(budget)
        if budget.overruled:
            self._warn_once("checkpointing", misses.OVERRULED)

    def _warn_of_a_miss(self, budget: Budget) -> None:
        if self.replayer.has_met_a_graph and budget.share != 0:
            budget.note_a_graph()
        if (miss := budget.miss) is None:
            return
        if budget.share != 0:
            limit = readable(budget.size or 0) if budget.share is None else f"{budget.share:g}"
            self._warn_once("floor", miss.message(limit))
        elif miss.is_compiled_whole():
            self._warn_once("floor", misses.COMPILED_WHOLE)

    def warn_of_whole_logits(self, notice: Notice) -> None:
        if self._is_news("whole logits"):
            warnings.warn_explicit(notice.message, UserWarning, notice.file, notice.line)

    def _warn_once(self, topic: str, message: str) -> None:
        if self._is_news(topic):
            warnings.warn(message, stacklevel=2)

    def _is_news(self, topic: str) -> bool:
        """True only the first time that it is asked of a topic, and never while silent."""
        if topic in self.warned or self.is_silent:
            return False
        self.warned.add(topic)
        return True


_histories: dict[int, History] = {}  # by the id of a model, which need not be hashable


def history_of(model: object) -> History:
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
