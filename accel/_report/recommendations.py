"""The end of the report: the trials, what sets the floor, and the lines of code to use."""

import collections
import operator
from collections.abc import Iterator
from typing import NamedTuple

from .._convert.sizes import readable
from .advice import op_of, plainer
from .measurement import OVERSHOOT
from .op_profile import Moment, OpProfile, profile_ops
from .tables import Code, DisplayTable, Part
from .trials import Trial, Trials, written
from .whole_step import Savings, WholeStep
from .workload import Workload

_SAME_PEAK, _SAME_TIME = 1.02, 1.03
_NOTABLE = 0.1  # of the whole step


class Recommendation(NamedTuple):
    """A line of code, and what was measured with it."""

    code: str
    peak: int  # of forward and backward
    first_peak: int  # the same in the first steps, while a budget is being planned
    whole_step: int  # with weights, gradients, optimizer state and inputs
    seconds: float  # of forward and backward
    needs: tuple[str, ...]  # the optimizer's options with which the whole step is counted


def _simplicity(trial: Trial) -> tuple[int, float]:
    return -1 if trial.arguments is None else len(trial.arguments), trial.seconds


def _lowest_of(trials: list[Trial]) -> Trial:
    """A run needs the memory of its largest step, which may be its first."""
    for peak_of in (operator.attrgetter("first_peak"), operator.attrgetter("peak")):
        least = min(map(peak_of, trials))
        trials = [each for each in trials if peak_of(each) <= _SAME_PEAK * least]
    return min(trials, key=_simplicity)


def _needs(savings: Savings) -> tuple[str, ...]:
    return ("step_in_backward",) * savings.step_in_backward + ("state_bits=8",) * savings.state_bits


def _floor_of(profile: OpProfile) -> str:
    moment = profile.peak_moment or Moment("", "")
    op = plainer(moment.op) or "a custom op"
    text = f"The floor is set by {'the backward of ' * moment.is_in_backward}{op}, in {moment.module or '(model)'}."
    by_op: collections.Counter[str] = collections.Counter()
    for tensor in profile.held:
        by_op[op_of(tensor)] += tensor.nbytes
    for held, nbytes in by_op.most_common(1):
        largest = max((each for each in profile.held if op_of(each) == held), key=lambda each: each.nbytes)
        text += (
            f" Of the {readable(by_op.total())} that are then held after forward, {readable(nbytes)} come from {held}, "
            f"as in {largest.module or '(model)'}."
        )
    return text


class Recommendations:
    """It keeps nothing of the model."""

    def __init__(self, workload: Workload, trials: Trials, whole: WholeStep, limit: int | None) -> None:
        self._name = workload.variable
        self._torchs_seconds = None if trials.torch is None else trials.torch.seconds
        floor = _lowest_of(trials.advisable())
        self.lowest = self._recommend(floor, whole, Savings())
        self.fastest: Recommendation | None = None
        self.parts: list[Part] = [*self._table(trials, whole), _floor_of(profile_ops(workload, floor.config))]
        self.parts += _about_the_optimizer(floor, whole)
        self.parts += self._told("For the lowest peak", self.lowest, floor, whole)
        if limit is None:
            return
        if trials.savings is None:
            least = min(trials.whole_step(each, Savings(True, True)) for each in trials.advisable())
            self.parts.append(
                f"Nothing fits in {readable(limit)}. Even with step_in_backward and state_bits=8, the whole step takes "
                f"{readable(least)}, of which {readable(whole.fixed(Savings(True, True)))} are no activations."
            )
            return
        fitting = trials.fitting(limit, trials.savings)
        quickest = min(each.seconds for each in fitting)
        chosen = min((each for each in fitting if each.seconds <= _SAME_TIME * quickest), key=lambda each: each.peak)
        self.fastest = self._recommend(chosen, whole, trials.savings)
        self.parts += self._told(f"For the fastest step within {readable(limit)}", self.fastest, chosen, whole)

    def _recommend(self, trial: Trial, whole: WholeStep, savings: Savings) -> Recommendation:
        given = ", ".join([self._name, *written(trial.arguments or {})])
        code = f"{self._name} = accel.{'revert' if trial.arguments is None else 'convert'}({given})"
        return Recommendation(
            code,
            trial.peak,
            trial.first_peak,
            whole.peak_of(trial.readings[-1], savings),
            trial.seconds,
            _needs(savings),
        )

    def _time_of(self, trial: Trial) -> str:
        if self._torchs_seconds is None:
            return f"{1e3 * trial.seconds:.0f} ms"
        return f"{trial.seconds / self._torchs_seconds:.2f}x"

    def _table(self, trials: Trials, whole: WholeStep) -> Iterator[Part]:
        rows = [
            [
                each.label, readable(each.peak), readable(each.first_peak),
                readable(whole.peak_of(each.readings[-1], Savings())), self._time_of(each),
            ]
            for each in sorted(trials.that_ran(), key=lambda each: -each.peak)
        ]  # fmt: skip
        yield DisplayTable(("tried", "peak", "at first", "whole step", "time"), rows, "<>>>>")
        yield from (f"With {each.label}, the step failed: {each.failure}" for each in trials.all if each.failure)

    def _told(self, purpose: str, advised: Recommendation, trial: Trial, whole: WholeStep) -> Iterator[Part]:
        yield (
            f"{purpose}: a peak of {readable(advised.peak)}, {readable(advised.whole_step)} for the whole step, and "
            f"{self._time_of(trial)}{'' if self._torchs_seconds is None else ' the time of plain torch'}."
        )
        if advised.first_peak > OVERSHOOT * advised.peak:
            yield f"The first steps peak at {readable(advised.first_peak)}, while accel gets to know the model."
        lines = []
        if advised.needs:
            kind = "SGD" if "SGD" in (whole.optimizer or "") else "AdamW"
            packed = ", state_bits=8" * ("state_bits=8" in advised.needs)
            lines.append(f"optimizer = accel.optim.Fused{kind}(...{packed})")
        if "step_in_backward" in advised.needs:
            lines.append("with optimizer.step_in_backward(): loss.backward()  # in each step")
        yield Code([advised.code, *lines])


def _about_the_optimizer(floor: Trial, whole: WholeStep) -> Iterator[str]:
    ordinary, stepping = (whole.peak_of(floor.readings[-1], Savings(each)) for each in (False, True))
    if ordinary - stepping >= _NOTABLE * ordinary:
        yield (
            f"At the floor, the gradients weigh: step_in_backward would take {readable(ordinary - stepping)} off the "
            f"whole step's {readable(ordinary)}."
        )
    if (saved := whole.state - whole.packed_state) >= _NOTABLE * ordinary:
        yield (
            f"The optimizer's state is {whole.state / ordinary:.0%} of the whole step at the floor, and no budget "
            f"lowers it. state_bits=8, which gives up precision, would take {readable(saved)} off."
        )
