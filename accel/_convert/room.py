"""Keeps a forward pass within its budget while no past step tells what will come.

What is cheap is dropped at once, and the calls so far are planned whenever the next one might pass the limit. If
forward has no room for checkpoints, they are dropped too. Backward makes them again in one sweep when it first needs
one, by when it has freed the later layers.

What the next call will allocate follows from its arguments' shapes for products, convolutions, attention and
broadcasts, and from a run on meta tensors for ops such as `interpolate`. Any other goes by the last call of its kind.
"""

import math
from typing import Protocol

from .._core.following import FollowPlan
from .._core.solver import Solver
from .._core.trace import Trace
from .._runtime import watch
from .search import Search

_REFILL = 0.85  # of the limit: a plan leaves room, so that plans are few
# Of torch's bytes between two plans, so that all of them together cost linear time.
_LEAST_GROWTH, _MOST_GROWTH = 1 / 128, 1 / 32
_UNPLANNED, _UNPLANNED_AT_ZERO = 0.03, 0.1  # of the limit: within those bounds, what may be added between two plans
_LEAP = 0.15  # of the limit: a call that takes more does not wait for that
_LEAST_PEAK = 3  # of the largest tensor: a step needs as much whatever is dropped, so a share of less is not enforced


class Searcher(Protocol):
    def __call__(self, trace: Trace, held: float, peak: float, whole: bool = True) -> Search: ...


def carry_out(policy: FollowPlan, trace: Trace) -> None:
    with watch.unwatched():  # a call that is replayed now is not one of the model's
        policy.carry_out(trace)


class Room:
    """Of one pass. It has a `share` of what torch would need so far, or else a `size`."""

    def __init__(self, share: float | None, size: float, search: Searcher) -> None:
        self._share, self._size, self._search = share, size, search
        self._floor = 0.0  # the least peak that backward will have, as far as is known
        self._next_plan = 0.0  # torch's bytes before which there is no other
        self._limit = 0.0  # on the peak, as of the last call

    def make(self, policy: FollowPlan, used: float, headroom: float) -> float:
        """For a call that may take `headroom`. Returns the bytes up to which it need not be asked again."""
        accounts, share = policy.accounts, self._share
        torchs = accounts.torch_held + headroom
        self._limit = max(self._floor, self._size if share is None else share * max(accounts.torch_peak, torchs))
        alarm = self._limit if share is None else max(self._limit, _LEAST_PEAK * accounts.largest)
        if used > accounts.torch_peak:  # however loose the limit is
            policy.release_unread()
        is_leap = headroom > _LEAP * alarm and used + headroom > (1 + _UNPLANNED) * alarm
        if used + headroom <= alarm or (accounts.torch_held < self._next_plan and not is_leap):
            return min(alarm, accounts.torch_peak + headroom)
        growth = _LEAST_GROWTH
        if self._plan(policy, used, headroom):
            unplanned = (_UNPLANNED_AT_ZERO if share == 0 else _UNPLANNED) * alarm
            growth = min(_MOST_GROWTH, max(growth, unplanned / max(1, torchs)))
        self._next_plan = (1 + growth) * accounts.torch_held
        policy.release_unread()
        return 0

    def _plan(self, policy: FollowPlan, used: float, headroom: float) -> bool:
        """Returns whether a plan was needed."""
        held = Solver(trace := policy.updated_trace()).as_it_stands().held
        if self._share is not None:  # torch's forward would have the same temporaries
            torchs = policy.accounts.torch_held + policy.accounts.unsaved + headroom
            self._limit = max(self._limit, self._share * torchs)
            if used + headroom <= (1 if policy.has_acted else 1 + _UNPLANNED) * self._limit:
                return False  # with some slack while the step may yet need no heavy replay
        in_use, temporaries = policy.mark_in_use(), used - held

        def target() -> float:
            return max(in_use, _REFILL * (max(self._limit, self._floor) - headroom) - temporaries)

        if held <= target():
            return False
        search = self._search(trace, target(), self._limit, whole=False)
        may_restore = self._share != 0 and policy.can_restore()  # only a limit is worth a third run of some layers
        if search.floor:
            self._floor = max(self._floor, self._floor_with_restores(policy) if may_restore else search.floor)
        if may_restore and temporaries + search.forecast.held + 1.5 * headroom > max(self._limit, self._floor):
            self._search(trace, target(), math.inf, whole=False)  # checkpoints go too: backward can make them again
        carry_out(policy, trace)
        return True

    def _floor_with_restores(self, policy: FollowPlan) -> float:
        """Unlike the floor as things stand, it does not rise by what earlier plans have dropped."""
        trace = policy.accounts.trace
        marks = trace.marks()
        trace.allow_restores()
        floor = self._search(trace, math.inf, self._limit, whole=False).floor
        Solver(policy.updated_trace()).follow(marks)
        return floor
