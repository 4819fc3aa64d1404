"""Takes as many steps in one way as its figures need."""

from typing import NamedTuple

from .census import Census, take_census
from .meter import Reading, can_meter, meter
from .step import BackwardError
from .subject import OWN_BUDGET, Subject, Way
from .totals import bytes_of


class Survey(NamedTuple):
    """Of a step that repeats the one before, as in training."""

    census: Census
    held: int
    peak: int | None
    first_peak: int | None  # of a model's first step
    is_compiled: bool
    is_estimate: bool  # the peaks are the census's

    @property
    def extra_flops(self) -> float:
        return self.census.replayed_flops / max(1, self.census.flops - self.census.replayed_flops)


def _readings(subject: Subject, way: Way) -> list[Reading]:
    first = meter(subject, way)
    if first.is_compiled:  # the compiler allocates too
        way.histories.clear()
        first = meter(subject, way)
    return [first, meter(subject, way)] if way.learns else [first]


def survey(subject: Subject, *, is_plain: bool = False, budget: object = OWN_BUDGET) -> Survey:
    was_explored, way = subject.is_explored, Way(is_plain, budget)
    census = take_census(subject, way)
    if not (was_explored or is_plain):
        census = take_census(subject, way := Way(is_plain, budget))
    peaks = [census.peak]
    if way.learns:
        census = take_census(subject, way)
        peaks.append(census.peak)
    readings = []
    if census.failure is None and can_meter(census.devices):
        try:
            readings = _readings(subject, Way(is_plain, budget))
        except BackwardError as error:
            census.failure = str(error)
    is_compiled = bool(readings) and readings[-1].is_compiled
    held = readings[-1].held if is_compiled else bytes_of(census.held)
    if census.failure is not None or not census.needs_gradient:
        return Survey(census, held, None, None, is_compiled, is_estimate=False)
    peaks = [reading.peak for reading in readings] or peaks
    return Survey(census, held, peaks[-1], peaks[0], is_compiled, is_estimate=not readings)
