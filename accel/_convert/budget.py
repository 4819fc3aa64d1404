"""When a budget plans, for which limits, and what it carries from one step to the next.

A pass is written down as a trace: each tensor's bytes and users, and each call's cost, which is its FLOPs plus ten for
each byte that it moves. From a trace and a price of memory, `_core/solver.pyx` makes a plan, and `search` finds the
lowest price that fits. `misses`, `places` and `compiled` give the warnings. `plans` remembers the last 16 paths, and up
to 16 plans for each. So a step is of one of three kinds:

- On a known path with the same sizes, it follows a plan that was made with the whole step in view.
- On a known path with other sizes, the first sizes foretell the rest. The path's numbers are rescaled, its plans are
  checked against them, and a search runs only if none suits. That happens again if a later size is a surprise.
- On a new path, from where it leaves the known ones, nothing tells how long the pass will be. `room` then keeps forward
  within the limit, and the rest is planned when forward ends.

A share is of a total that is known only at the end. On a new path, the limit is that share of torch's bytes so far. On
a known one, the same holds up to the last size that could not be foretold, such as a decoder's length.

A forecast leaves room for the temporaries of torch's backward formulas, for a convolution's workspace, and for each
weight's gradient before it is added to `.grad`, up to half of the limit.

If small tensors turn out to hold 3% of the peak, later steps follow those from a sixteenth of the usual size on. At 6%
that begins in the middle of a step.

A share is not handed to torch's `activation_memory_budget`. That setting is global, is read when a graph compiles, and
limits what each graph saves rather than the peak.
"""

import math

from .._core.accounts import Accounts
from .._core.following import FollowPlan
from .._core.ledger import Ledger
from .._core.solver import Forecast, Solver
from .._core.trace import Trace
from .._runtime import heap
from .misses import Guess, Miss
from .places import Place, heaviest, place_of
from .plans import MOST_PATHS, Limits, Path
from .room import Room, carry_out
from .search import NEAR_ENOUGH, Search

_MOST_SMALL = 0.03  # of the peak: if small tensors may hold more, later steps follow them too
_MOST_ERROR = 0.02  # of the peak: by which sizes may be off before a plan is checked again, and a step be over its plan
_WORTH_RESTORES = 0.1  # of the peak, where the limit is out of reach anyway: they run some layers a third time
_MOST_FOR_WEIGHTS = 0.5  # of the limit: their gradients do not count, but a plan leaves room to make each one
_LATE = 0.15  # of torch's bytes: what a plan has kept before so many is too little to matter
_FREE_CHECKS = 8  # of the plan in one step: each further one waits for twice the error, so that they are few


class Budget:
    """Of one model. It has either a `share` of torch's memory or a `size` in bytes."""

    def __init__(self, share: float | None, size: int | None) -> None:
        self.share, self.size = share, size
        self.paths: list[Path] = []  # the one that was taken last comes first
        self.miss: Miss | None = None  # the first
        self.overruled = False  # someone else's saved-tensor hooks took some calls
        self.follows_small = False  # tensors too, which takes time
        self.searches = self.calls_planned = 0
        self._expansions: dict[int, float] = {}

    def policy_for(self, ledger: Ledger, carried: int = 0) -> FollowPlan:
        """`carried` bytes are held for an earlier pass of the same call."""
        path = self.paths[0] if self.paths else None
        planner = _PassPlanner(self, path, carried)
        policy = FollowPlan(ledger, planner, path.trace if path else None, self._expansions, self.follows_small)
        policy.tolerance = 0 if path is not None and path.is_ready else -1
        return policy

    def search(self, trace: Trace, held: float, peak: float, whole: bool = True) -> Search:
        self.searches, self.calls_planned = self.searches + 1, self.calls_planned + trace.call_count
        return Search(trace, held, peak, whole)

    def doubt(self, search: Search, trace: Trace, limits: Limits) -> Forecast:
        """Where only a guess puts the floor above the limit, that may yet be met. So the rest of the step keeps to it.

        The trace is then left with a lower `most_guessed`, which belongs to the plan.
        """
        if not search.floor or search.floor - search.floor_guess > limits.peak:
            return search.forecast
        aim = limits.peak / NEAR_ENOUGH  # some of the guess will be right
        trace.most_guessed = max(0, search.floor_guess - (search.floor - aim / (1 + _MOST_ERROR)))
        trace.doubted_at = search.floor_at
        if not (search := self.search(trace, limits.held, aim)).floor:
            return search.forecast
        trace.most_guessed = math.inf  # each layer has such a guess, and only holding the least will do
        return self.search(trace, 0, limits.peak).forecast

    def note_a_graph(self) -> None:
        """The last step's backward has built one, and so has kept all that torch does."""
        if not self.paths or (self.miss is not None and self.miss.builds_a_graph):
            return
        path = max(self.paths, key=lambda each: each.trace.torchs_bytes()[1])
        peak = path.trace.torchs_bytes()[1]
        if peak > (self.size or 0) if self.share is None else self.share < 1:
            path.trace.rewind()
            solver, path.is_ready = Solver(path.trace), False
            solver.keep_all()
            self.miss = Miss(True, int(peak), 1, heaviest(path.places, solver.bytes_by_call(None)), builds_a_graph=True)

    def remember(self, path: Path) -> None:
        if not self.paths or self.paths[0] is not path:
            self.paths = [path, *(each for each in self.paths if each is not path)][:MOST_PATHS]


class _PassPlanner:
    """The `Planner` of one forward pass."""

    def __init__(self, budget: Budget, path: Path | None, carried: int) -> None:
        self._budget, self._path, self._carried = budget, path, carried
        self._size = max(0, (budget.size or 0) - carried)
        # While the calls are those of a path.
        self._promised: Forecast | None = None  # by the plan, if it was checked in this pass
        self._checks = 0
        self._last_surprise = 0  # the position of the last size that was foretold far wrongly, and late
        # Once they are not.
        self._places: list[Place] = []
        self._is_mixed = False  # small tensors are followed, but not from the start
        self._room = self._new_room()

    def _new_room(self) -> Room:
        return Room(self._budget.share, self._size, self._budget.search)

    def note_other_hooks(self) -> None:
        self._budget.overruled = True

    def next_pass(self, ledger: Ledger) -> FollowPlan:
        return self._budget.policy_for(ledger, ledger.ours)

    def _limits_of(self, trace: Trace) -> Limits:
        (held, peak), share = trace.torchs_bytes(), self._budget.share
        if share is None:
            limits = Limits(self._size, self._size, held, peak)
        else:
            limits = Limits(share * held, share * peak, held, peak)
        trace.weight_room = _MOST_FOR_WEIGHTS * limits.peak
        return limits

    # A pass whose calls have been seen.

    def other_path(self, position: int, signature: int) -> Trace | None:
        assert self._path is not None
        self._places, self._promised = self._path.places[:position], None
        self._room = self._new_room()
        self._path = next((each for each in self._budget.paths if each.trace.has_signature(position, signature)), None)
        return self._path.trace if self._path else None

    def plan_ahead(self, policy: FollowPlan) -> None:
        assert self._path is not None
        trace, is_under_way = self._path.trace, policy.accounts.trace.call_count > 1
        self._promised = promised = self._plan_whole(self._path)
        self._checks += 1
        policy.tolerance = _MOST_ERROR * promised.peak * 2 ** min(30, max(0, self._checks - _FREE_CHECKS))
        if is_under_way:
            marks = trace.marks()
            policy.bind_plan()
            Solver(trace).follow(marks)  # if what is gone by now spoils the plan, the end of forward sees to that
            carry_out(policy, trace)
        self._path.is_ready = not is_under_way
        if self._budget.share and policy.is_surprised:
            self._guard_share(policy, self._path, self._budget.share)

    def _guard_share(self, policy: FollowPlan, path: Path, share: float) -> None:
        """A share is of all that torch would need. While that may yet turn out far less, only the sure part counts."""
        position, accounts = policy.accounts.trace.call_count, policy.accounts
        if accounts.torch_held > _LATE * path.trace.torchs_bytes()[0] and policy.error > _LATE * accounts.torch_held:
            self._last_surprise = position
        if path.unsure_until is None:
            policy.guard_until(path.trace.call_count)
        elif position < path.unsure_until:
            self._room = Room(None, share * path.trace.torchs_bytes(path.unsure_until)[1], self._budget.search)
            policy.guard_until(path.unsure_until)

    def _plan_whole(self, path: Path) -> Forecast:
        """With the whole of the step in view, and free of what was done during it."""
        path.trace.rewind()
        limits = self._limits_of(path.trace)
        if (forecast := path.reuse_plan(limits)) is None:
            path.trace.most_guessed = math.inf
            forecast = self._budget.doubt(self._budget.search(path.trace, limits.held, limits.peak), path.trace, limits)
            path.add_plan(forecast, limits)
        return forecast

    def _allowance(self, limits: Limits) -> Limits:
        """What a step may take that has a plan. Below the floor, that is what the plan has promised."""
        assert self._promised is not None
        held, peak = max(limits.held, self._promised.held), max(limits.peak, self._promised.peak)
        return limits._replace(held=(1 + _MOST_ERROR) * held, peak=(1 + _MOST_ERROR) * peak)

    # Any other pass.

    def note_call(self, name: str) -> None:
        self._places.append(place_of(name) if self._budget.miss is None else Place(name, None, None))

    def make_room(self, policy: FollowPlan, used: float, headroom: float) -> float:
        alarm = self._room.make(policy, used, headroom)
        if policy.has_acted:
            self.weigh_small(policy, used)
        return alarm

    def weigh_small(self, policy: FollowPlan, used: float) -> None:
        budget, accounts = self._budget, policy.accounts
        limit = self._size if budget.share is None else budget.share * accounts.torch_peak
        is_pressed = budget.share is None or policy.has_acted or used > limit
        if is_pressed and not budget.follows_small and accounts.small > 2 * _MOST_SMALL * max(limit, used):
            budget.follows_small, budget.paths, self._is_mixed = True, [], True
            policy.follow_small()

    # The end of forward.

    def plan_backward(self, policy: FollowPlan) -> None:
        path, calls = self._path, policy.accounts.trace.call_count
        if self._is_mixed:
            limits = self._limits_of(policy.updated_trace())
            self._meet(policy, limits, limits)
        elif path is not None and path.trace.call_count != calls:  # it has stopped early
            self._places, signature = path.places[:calls], policy.accounts.signature
            shorter = (each for each in self._budget.paths if each.trace.call_count == calls)
            known = next((each for each in shorter if each.trace.has_signature(calls - 1, signature)), None)
            self._end_new_path(policy, known)
        elif path is None:
            self._end_new_path(policy, None)
        else:
            self._end_known_path(policy, path)

    def _end_known_path(self, policy: FollowPlan, path: Path) -> None:
        self._budget.remember(path)
        if self._promised is None:
            return
        limits = self._limits_of(path.trace)
        if policy.is_surprised:
            path.note_new_sizes(self._last_surprise)
            live = policy.accounts.trace
            live.doubted_at, live.most_guessed = path.trace.doubted_at, path.trace.most_guessed
            self._meet(policy, self._limits_of(live), self._allowance(limits))
        if self._may_miss(self._promised, limits, path.trace):
            self._check_floor(path)

    def _end_new_path(self, policy: FollowPlan, replaced: Path | None) -> None:
        budget, trace = self._budget, policy.updated_trace()
        limits, trace.most_guessed = self._limits_of(trace), math.inf
        self._meet(policy, limits, limits)
        trace.counts_forward = True
        reached = Solver(trace).as_it_stands()
        heap.expect_reuse_of(reached.peak)
        path = Path(trace, self._places, replaced.plans if replaced else [])
        budget.paths = [each for each in budget.paths if each is not replaced]
        budget.remember(path)
        if not policy.has_acted and limits.fill(reached) <= 1:
            if not path.plans:
                path.add_plan(reached, limits)
        elif not budget.follows_small and self._should_follow_small(policy.accounts, path, reached):
            budget.follows_small, budget.paths = True, []
        elif self._may_miss(reached, limits, trace):
            self._check_floor(path)

    def _meet(self, policy: FollowPlan, limits: Limits, allowed: Limits) -> None:
        """If backward would take more than is `allowed`, plans it anew for the `limits`."""
        trace = policy.updated_trace()
        if allowed.fill(Solver(trace).as_it_stands()) <= 1:
            return
        budget, trace.most_guessed, with_restores = self._budget, math.inf, False
        search = budget.search(trace, limits.held, limits.peak)
        peak, marks = search.forecast.peak, trace.marks()
        if peak > (1 + _MOST_ERROR) * limits.peak and policy.can_restore():
            # Forward has dropped tensors that the plan would rather keep, to cut a long replay in two.
            trace.allow_restores()
            lower = budget.search(trace, limits.held, limits.peak)
            is_out_of_reach = lower.floor - lower.floor_guess > NEAR_ENOUGH * limits.peak
            with_restores = not is_out_of_reach or peak > (1 + _WORTH_RESTORES) * lower.forecast.peak
            if with_restores:
                search = lower
            else:
                Solver(policy.updated_trace()).follow(marks)
        budget.doubt(search, trace, limits)
        if with_restores:
            policy.put_off_restores()
        carry_out(policy, trace)

    def _may_miss(self, forecast: Forecast, limits: Limits, trace: Trace) -> bool:
        return self._budget.miss is None and (limits.fill(forecast) > NEAR_ENOUGH or trace.most_guessed < math.inf)

    def _check_floor(self, path: Path) -> None:
        self._plan_whole(path)
        solver, limits, marks = Solver(path.trace), self._limits_of(path.trace), path.trace.marks()
        path.trace.most_guessed, path.is_ready = math.inf, True
        # For a plan, what is counted for torch errs on the low side and a workspace on the high one. Not for a warning.
        kept = solver.keep_all()
        torch_peak = max(limits.torch_peak, kept.peak)
        if self._budget.share is not None:
            limits = limits._replace(peak=self._budget.share * (torch_peak - kept.guessed / 2))
        forecast = solver.follow(marks)
        limits = limits._replace(peak=limits.peak + forecast.guessed / 2 + forecast.of_weights)
        if limits.fill(forecast) <= NEAR_ENOUGH:
            return
        is_peak, guess = forecast.peak > NEAR_ENOUGH * limits.peak, None
        if limits._replace(peak=limits.peak + forecast.guessed / 2).fill(forecast) <= NEAR_ENOUGH:
            guess = Guess(int(forecast.guessed), path.places[forecast.top])
        share = forecast.peak / max(1, torch_peak) if is_peak else forecast.held / max(1, limits.torch_held)
        place = heaviest(path.places, solver.bytes_by_call(forecast if is_peak else None))
        reached = int(forecast.peak if is_peak else forecast.held) + self._carried
        self._budget.miss = Miss(is_peak, reached, share, place, guess=guess)

    def _should_follow_small(self, accounts: Accounts, path: Path, reached: Forecast) -> bool:
        if accounts.small > _MOST_SMALL * reached.peak:
            return True
        if accounts.small + accounts.joined <= _MOST_SMALL * reached.peak:
            return False
        return self._plan_whole(path).peak > NEAR_ENOUGH * self._limits_of(path.trace).peak
