"""Takes as many steps with one `RunConfig` as its figures need."""

from typing import NamedTuple

from .allocator import AllocatorReading, can_read_allocator, read_allocator
from .op_profile import OpProfile, profile_ops
from .step import BackwardError
from .totals import bytes_of
from .workload import OWN_BUDGET, RunConfig, Workload


class Measurement(NamedTuple):
    """Of a step that repeats the one before, as in training."""

    profile: OpProfile
    held: int
    peak: int | None
    first_peak: int | None  # of a model's first step
    is_compiled: bool
    is_estimate: bool  # the peaks are the op profile's

    @property
    def extra_flops(self) -> float:
        return self.profile.replayed_flops / max(1, self.profile.flops - self.profile.replayed_flops)


def _readings(workload: Workload, config: RunConfig) -> list[AllocatorReading]:
    first = read_allocator(workload, config)
    if first.is_compiled:  # the compiler allocates too
        config.histories.clear()
        first = read_allocator(workload, config)
    return [first, read_allocator(workload, config)] if config.learns else [first]


def measure(workload: Workload, *, is_plain: bool = False, budget: object = OWN_BUDGET) -> Measurement:
    was_explored, config = workload.is_explored, RunConfig(is_plain, budget)
    profile = profile_ops(workload, config)
    if not (was_explored or is_plain):
        profile = profile_ops(workload, config := RunConfig(is_plain, budget))
    peaks = [profile.peak]
    if config.learns:
        profile = profile_ops(workload, config)
        peaks.append(profile.peak)
    readings = []
    if profile.failure is None and can_read_allocator(profile.devices):
        try:
            readings = _readings(workload, RunConfig(is_plain, budget))
        except BackwardError as error:
            profile.failure = str(error)
    is_compiled = bool(readings) and readings[-1].is_compiled
    held = readings[-1].held if is_compiled else bytes_of(profile.held)
    if profile.failure is not None or not profile.needs_gradient:
        return Measurement(profile, held, None, None, is_compiled, is_estimate=False)
    peaks = [reading.peak for reading in readings] or peaks
    return Measurement(profile, held, peaks[-1], peaks[0], is_compiled, is_estimate=not readings)
