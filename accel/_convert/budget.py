"""When a budget plans, for which limits, and what it carries from one step to the next."""

from dataclasses import dataclass

from .._core.accounts import Accounts
from .._core.ledger import Ledger
from .._core.policy import FollowPlan
from .._core.solver import Solver, Trace
from .._runtime import heap
from .search import NEAR_ENOUGH, Search

_REFILL = 0.85  # of the limit: a plan made during forward leaves room, so that plans are few
_LEAST_REFILL = 0.5  # however large the temporaries are just then: a drop cannot be undone
_LEAST_GROWTH = 1 / 32  # of torch's bytes between two plans: all of them together cost linear time
# Of the largest tensor: a step needs as much whatever is dropped, so a share of the first few layers is not enforced.
_LEAST_PEAK = 5
# The same, times the share: the looser that is, the likelier that later layers meet it with no heavy replay.
_BENEFIT_OF_DOUBT = 5
_MOST_SMALL = 0.03  # of the peak: if small tensors may hold more, later steps follow them too
_FIRST_LAYERS = 6  # of the largest tensor: once torch would hold more, that benefit fades


@dataclass
class PastStep:
    trace: Trace
    held: float  # its limits
    peak: float
    needs_plan: bool  # dropping what is cheap did not meet them
    is_planned: bool = False  # the trace has the plan for a step like it
    is_out_of_reach: bool = False  # even for that


class Budget:
    """Of one model. It has either a `share` of torch's memory or a `size` in bytes."""

    def __init__(self, share: float | None, size: int | None) -> None:
        self.share, self.size = share, size
        self.last: PastStep | None = None
        self.floor = 0  # if a size cannot be met, the least that can
        self.overruled = False  # someone else's saved-tensor hooks took some calls
        self.follows_small = False  # tensors too, which takes time
        self.searches = self.calls_planned = 0

    def policy_for(self, ledger: Ledger) -> FollowPlan:
        last = None if self.last is None else self.last.trace
        return FollowPlan(ledger, _ForwardPlanner(self), last, self.size is not None, self.follows_small)

    def search(self, trace: Trace, held: float, peak: float, whole: bool = True) -> Search:
        self.searches, self.calls_planned = self.searches + 1, self.calls_planned + trace.call_count
        return Search(trace, held, peak, whole)

    def plan_again(self, step: PastStep) -> None:
        """With the whole of the step in view, and free of what was done during it."""
        step.trace.rewind()
        floor, step.is_planned = self.search(step.trace, step.held, step.peak).floor, True
        step.is_out_of_reach = floor > NEAR_ENOUGH * step.peak
        if self.size is not None and floor:
            self.floor = int(NEAR_ENOUGH * floor)


class _ForwardPlanner:
    """The `Planner` of one forward pass."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._last = budget, budget.last
        self._floor = 0.0  # the least peak that backward will have, as far as is known
        self._next_plan = 0.0  # torch's bytes before which there is no other

    def note_other_hooks(self) -> None:
        self._budget.overruled = True

    def plan_repeat(self) -> bool:
        assert self._last is not None
        if self._last.needs_plan and not self._last.is_planned:
            self._budget.plan_again(self._last)
        return self._last.needs_plan

    def make_room(self, policy: FollowPlan, used: float, headroom: float) -> float:
        accounts, share = policy.accounts, self._budget.share
        limit = held_limit = float(self._budget.size or 0)
        if share is not None:
            limit, held_limit = share * accounts.torch_peak, share * accounts.torch_held
            headroom *= 1 - share  # the next result raises the limit too
        limit = max(limit, self._floor)
        alarm = limit if share is None else max(limit, _LEAST_PEAK * accounts.largest)
        if used + headroom <= alarm or accounts.torch_held + headroom <= self._next_plan:
            return alarm
        has_planned = self._plan_so_far(policy, limit, held_limit, used, headroom)
        self._next_plan = (1 + _LEAST_GROWTH / (1 if has_planned else 4)) * (accounts.torch_held + headroom)
        policy.release_unread()
        return 0

    def _plan_so_far(self, policy: FollowPlan, limit: float, held_limit: float, used: float, headroom: float) -> bool:
        """Returns whether a plan was needed."""
        accounts, share = policy.accounts, self._budget.share
        held = Solver(trace := policy.updated_trace()).as_it_stands().held
        # The first layers are over any share, by their temporaries and by the tensor that they work on.
        if share is not None and not policy.has_acted:
            doubt = min(1, _FIRST_LAYERS * accounts.largest / max(1, accounts.torch_held))
            if held <= held_limit + doubt * _BENEFIT_OF_DOUBT * share * accounts.largest:
                return False
        target = max(_REFILL * (limit - headroom) - (used - held), _LEAST_REFILL * held_limit + policy.mark_in_use())
        if held <= target:
            return False
        self._floor = max(self._floor, self._budget.search(trace, target, limit, whole=False).floor)
        policy.carry_out()
        return True

    def plan_backward(self, policy: FollowPlan) -> None:
        budget, accounts = self._budget, policy.accounts
        forecast = Solver(trace := policy.updated_trace()).as_it_stands()
        held = peak = float(budget.size or 0)
        if budget.share is not None:
            held, peak = budget.share * accounts.torch_held, budget.share * accounts.torch_peak
        if is_over := forecast.held > held or forecast.peak > peak:
            forecast = budget.search(trace, held, peak).forecast
            policy.carry_out()
        trace.counts_forward = True
        needs_plan = is_over or policy.has_acted or Solver(trace).as_it_stands().peak > peak
        budget.last = PastStep(trace, held, peak, needs_plan)
        heap.expect_reuse_of(forecast.peak)
        if needs_plan and not budget.follows_small and self._should_follow_small(accounts, forecast.peak):
            budget.follows_small, budget.last, budget.floor = True, None, 0
        elif budget.size is not None and forecast.peak > peak and not budget.floor:
            budget.plan_again(budget.last)

    def _should_follow_small(self, accounts: Accounts, peak: float) -> bool:
        if accounts.small > _MOST_SMALL * peak:
            return True
        if accounts.small + accounts.joined <= _MOST_SMALL * peak or (step := self._budget.last) is None:
            return False
        self._budget.plan_again(step)
        return step.is_out_of_reach
