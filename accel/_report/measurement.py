"""Takes as many steps with one `RunConfig` as its figures need."""

from typing import NamedTuple

import torch

from .allocator import AllocatorReading, Span, can_read_allocator, read_allocator
from .op_profile import OpProfile, profile_ops
from .step import BackwardError
from .totals import bytes_of
from .workload import OWN_BUDGET, RunConfig, Workload

OVERSHOOT = 1.05  # of a repeated step, from which on the peak of a first one is worth a word


def highest_peak(readings: list[AllocatorReading]) -> int:
    """Of a model's first steps. It may be the second, which has a plan that is not yet final."""
    return max(reading.peak for reading in readings)


class Measurement(NamedTuple):
    """Of a step that repeats the one before, as in training."""

    profile: OpProfile
    config: RunConfig  # it has taken its first steps
    readings: list[AllocatorReading]  # of a model's first steps, up to a repeated one; none without a backward
    held: int
    is_compiled: bool
    is_estimate: bool  # the peaks are the op profile's

    @property
    def peak(self) -> int | None:
        return self.readings[-1].peak if self.readings else None

    @property
    def first_peak(self) -> int | None:
        return highest_peak(self.readings) if self.readings else None

    @property
    def extra_flops(self) -> float:
        return self.profile.replayed_flops / max(1, self.profile.flops - self.profile.replayed_flops)


def _estimate_from(profile: OpProfile, workload: Workload) -> AllocatorReading:
    """As if the peak came after all the gradients."""
    if profile.failure is not None:
        raise BackwardError(profile.failure)
    gradients = sum(each.numel() * each.itemsize for each in workload.parameters.values() if each.requires_grad)
    return AllocatorReading(bytes_of(profile.held), [Span(0, gradients), Span(profile.peak, 0)], is_compiled=False)


def readings_of(workload: Workload, config: RunConfig, devices: set[torch.device]) -> list[AllocatorReading]:
    """For a config that has taken no step yet."""

    def read() -> AllocatorReading:
        if can_read_allocator(devices):
            return read_allocator(workload, config, devices)
        return _estimate_from(profile_ops(workload, config), workload)

    first = read()
    if first.is_compiled:  # the compiler allocates too
        config.histories.clear()
        first = read()
    return [first, *(read() for _ in range(config.steps_to_settle))]


def measure(workload: Workload, *, is_plain: bool = False, budget: object = OWN_BUDGET) -> Measurement:
    was_explored, config = workload.is_explored, RunConfig(is_plain, budget)
    profile = profile_ops(workload, config)
    if not (was_explored or is_plain):
        profile = profile_ops(workload, config := RunConfig(is_plain, budget))
    for _ in range(config.steps_to_settle):
        profile = profile_ops(workload, config)
    readings, config = [], RunConfig(is_plain, budget)
    if profile.failure is None:
        try:
            readings = readings_of(workload, config, profile.devices)
        except BackwardError as error:
            profile.failure = str(error)
    is_compiled = bool(readings) and readings[-1].is_compiled
    held = readings[-1].held if is_compiled else bytes_of(profile.held)
    readings = readings if profile.needs_gradient else []
    is_estimate = bool(readings) and not can_read_allocator(profile.devices)
    return Measurement(profile, config, readings, held, is_compiled, is_estimate)
