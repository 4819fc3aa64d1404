"""The end of the report: the trials, what sets the floor, and the lines of code to use."""

import collections
import operator
from collections.abc import Iterator
from typing import NamedTuple

from .._convert import options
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
_NEEDS = _NO_CHECKPOINTING, _FUSED, _IN_BACKWARD, _PACKED = (
    "no checkpointing", "fused optimizer", "step_in_backward", "state_bits=8",
)  # fmt: skip


class Recommendation(NamedTuple):
    """A line of code, and what was measured with it."""

    code: str
    peak: int  # of forward and backward
    first_peak: int  # the same in the first steps, while a budget is being planned
    whole_step: int  # the largest, with weights, gradients, the optimizer and inputs
    seconds: float  # of forward and backward
    needs: tuple[str, ...]  # what else must change for these figures


def _simplicity(trial: Trial) -> tuple[int, float]:
    return -1 if trial.arguments is None else len(trial.arguments), trial.seconds


def _lowest_of(trials: list[Trial]) -> Trial:
    """A run needs the memory of its largest step, which may be its first."""
    for peak_of in (operator.attrgetter("first_peak"), operator.attrgetter("peak")):
        least = min(map(peak_of, trials))
        trials = [each for each in trials if peak_of(each) <= _SAME_PEAK * least]
    return min(trials, key=_simplicity)


def _fastest_of(trials: list[Trial]) -> Trial:
    quickest = min(each.seconds for each in trials)
    return min((each for each in trials if each.seconds <= _SAME_TIME * quickest), key=lambda each: each.peak)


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

    def __init__(self, workload: Workload, trials: Trials, whole: WholeStep, limit: str | None) -> None:
        self._name, self._whole = workload.variable, whole
        self._torchs_seconds = None if trials.torch is None else trials.torch.seconds
        floor = _lowest_of(trials.advisable())
        self.lowest = self._recommend(trials, floor, Savings())
        self.fastest: Recommendation | None = None
        self.parts: list[Part] = [*self._table(trials), _floor_of(profile_ops(workload, floor.config))]
        if any(each.is_overruled() and not each.config.switched_off for each in trials.all if each is not trials.own):
            self.parts.append("The model's own checkpointing keeps a budget out. Turn it off, and ask again.")
        self.parts += _about_the_optimizer(trials, floor, whole)
        self.parts += self._told("For the lowest peak", self.lowest, floor)
        if limit is not None and trials.savings is None:
            self.parts.append(_why_nothing_fits(trials, whole, limit))
        elif limit is not None and trials.savings is not None:
            chosen = _fastest_of(trials.fitting(options.bytes_in(limit), trials.savings))
            self.fastest = self._recommend(trials, chosen, trials.savings)
            self.parts += self._told(f"For the fastest step within {limit}", self.fastest, chosen)

    def _recommend(self, trials: Trials, trial: Trial, savings: Savings) -> Recommendation:
        given = ", ".join([self._name, *written(trial.arguments or {})])
        code = f"{self._name} = accel.{'revert' if trial.config.is_plain else 'convert'}({given})"
        wanted = bool(trial.config.switched_off), *savings
        needs = tuple(need for need, is_wanted in zip(_NEEDS, wanted, strict=True) if is_wanted)
        return Recommendation(
            code, trial.peak, trial.first_peak, trials.whole_step(trial, savings), trial.seconds, needs
        )

    def _time_of(self, trial: Trial) -> str:
        if self._torchs_seconds is None:
            return f"{1e3 * trial.seconds:.0f} ms"
        return f"{trial.seconds / self._torchs_seconds:.2f}x"

    def _table(self, trials: Trials) -> Iterator[Part]:
        rows = []
        for trial in sorted(trials.that_ran(), key=lambda each: -each.peak):
            sizes = trial.peak, trial.first_peak, trials.whole_step(trial, Savings())
            rows.append([trial.label, *map(readable, sizes), self._time_of(trial)])
        yield DisplayTable(("tried", "peak", "at first", "largest whole step", "time"), rows, "<>>>>")
        yield from (f"With {each.label}, the step failed: {each.failure}" for each in trials.all if each.failure)

    def _told(self, purpose: str, advised: Recommendation, trial: Trial) -> Iterator[Part]:
        text = (
            f"{purpose}: a peak of {readable(advised.peak)}, {readable(advised.whole_step)} for the whole step, and "
            f"{self._time_of(trial)}{'' if self._torchs_seconds is None else ' the time of plain torch'}."
        )
        if advised.first_peak > OVERSHOOT * advised.peak:
            text += f" The first steps peak at {readable(advised.first_peak)}, while accel gets to know the model."
        if (output := trial.readings[-1].output) > (OVERSHOOT - 1) * advised.peak:
            text += f" Keep only the loss for backward: holding on to the output adds up to {readable(output)}."
        yield text
        lines = [advised.code]
        if _NO_CHECKPOINTING in advised.needs:
            lines.insert(0, "# Turn the model's own checkpointing off, and then:")
        if _FUSED in advised.needs:
            packed = f", {_PACKED}" * (_PACKED in advised.needs)
            lines.append(f"optimizer = accel.optim.{self._whole.optimizer.fused}(...{packed})  # with your arguments")
        if _IN_BACKWARD in advised.needs:
            lines.append("with optimizer.step_in_backward(): loss.backward()  # in each step")
        yield Code(lines)


def _why_nothing_fits(trials: Trials, whole: WholeStep, limit: str) -> str:
    best = whole.offers()[-1]
    least = min(trials.whole_step(each, best) for each in trials.advisable())
    text = (
        f"No line fits in {limit}. The largest whole step takes {readable(least)} at least"
        f"{', even with step_in_backward and state_bits=8' * best.fused}, and {readable(whole.fixed(best))} of "
        "that are weights, state and inputs."
    )
    peers = (each for each in trials.that_ran() if each.config.checkpointed)
    fits = any(trials.whole_step(each, Savings()) <= options.bytes_in(limit) for each in peers)
    return text + " Checkpointing each block does fit." * fits


def _about_the_optimizer(trials: Trials, floor: Trial, whole: WholeStep) -> Iterator[str]:
    if whole.optimizer.fused is None:
        return
    ordinary, stepping = (trials.whole_step(floor, Savings(each, each)) for each in (False, True))
    if ordinary - stepping >= _NOTABLE * ordinary:
        yield (
            f"At the floor, {whole.optimizer.fused} with step_in_backward would take {readable(ordinary - stepping)} "
            f"off the whole step's {readable(ordinary)}."
        )
    if (saved := whole.optimizer.state - whole.optimizer.packed_state) >= _NOTABLE * ordinary:
        yield (
            f"The optimizer's state is {whole.optimizer.state / ordinary:.0%} of the whole step at the floor, and no "
            f"budget lowers it. state_bits=8, which gives up precision, would take {readable(saved)} off."
        )
