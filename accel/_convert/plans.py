"""The plans that a budget keeps: a few for each of the last paths through the model, each for a range of sizes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.scaling import link_alike
from .._core.solver import Forecast, Solver
from .._core.trace import Trace
from .places import Place

MOST_PATHS = MOST_PLANS = 16
ROOM = 1.01  # over a limit, for a plan that was made for other sizes
_LEAST_FILL = 0.9  # of what a plan filled at first: below that, a search would spare replays
_FAR = 1.25  # over a limit: no other plan would meet it


class Limits(NamedTuple):
    """Of one step, in bytes."""

    held: float
    peak: float
    torch_held: float
    torch_peak: float

    def fill(self, forecast: Forecast) -> float:
        """Above 1, the forecast is over a limit."""
        return max(forecast.held / max(1, self.held), forecast.peak / max(1, self.peak))

    def share(self, forecast: Forecast) -> float:
        return forecast.peak / max(1, self.torch_peak)


class Plan(NamedTuple):
    marks: bytes
    fill: float  # of the limits that it was made for
    share: float  # of torch's peak then
    doubted_at: int  # see `Trace`
    most_guessed: float  # as a share of that peak too

    def suits(self, forecast: Forecast, limits: Limits) -> bool:
        """Whether a search would find little better, where it gives this forecast."""
        fill = limits.fill(forecast)
        if fill <= ROOM:
            return not forecast.is_heavy or fill >= _LEAST_FILL * min(1, self.fill)
        # It is the plan at the floor. That is still out of reach, and the tensors are in the same proportions.
        is_alike = abs(limits.share(forecast) - self.share) <= (0.05 if fill > _FAR else 0.01) * self.share
        return self.fill > ROOM and ROOM * fill >= min(self.fill, _FAR) and is_alike


@dataclass(eq=False)
class Path:
    """A sequence of calls. Its trace has the sizes of the last step that took it."""

    trace: Trace
    places: list[Place]  # of its calls
    plans: list[Plan] = field(default_factory=list)  # the one that was used last comes first
    is_ready: bool = False  # the trace is marked with the plan for those sizes
    # The last call whose size the earlier ones did not foretell, as a decoder's first. None until sizes have changed.
    unsure_until: int | None = None

    def __post_init__(self) -> None:
        link_alike(self.trace)

    def note_new_sizes(self, last_surprise: int) -> None:
        self.is_ready, self.unsure_until = False, max(last_surprise, self.unsure_until or 0)
        if last_surprise:  # calls that had the same sizes may have had them by chance
            link_alike(self.trace)

    def reuse_plan(self, limits: Limits) -> Forecast | None:
        """Marks the trace with one that suits these limits, if there is any."""
        solver = Solver(self.trace)
        for place, plan in enumerate(self.plans):
            self.trace.doubted_at = plan.doubted_at
            self.trace.most_guessed = plan.most_guessed * max(1, limits.torch_peak)
            if plan.suits(forecast := solver.follow(plan.marks), limits):
                self.plans.insert(0, self.plans.pop(place))
                return forecast
        return None

    def add_plan(self, forecast: Forecast, limits: Limits) -> None:
        """The one that is marked in the trace."""
        most_guessed = self.trace.most_guessed / max(1, limits.torch_peak)
        fill, share = limits.fill(forecast), limits.share(forecast)
        plan = Plan(self.trace.marks(), fill, share, self.trace.doubted_at, most_guessed)
        self.plans = [plan, *self.plans[: MOST_PLANS - 1]]
