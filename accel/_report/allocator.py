"""Asks torch's allocator what a step takes. Unlike `profile_ops`, it sees inside ops and compiled code.

A GPU's allocator keeps its own peak, under `cudaMallocAsync` too. The CPU's keeps none, so there a profiler follows it.
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .step import isolated_step
from .workload import RunConfig, Workload

_MARK = "accel: the end of a span"
_COMPILED = "Torch-Compiled Region"
_LOG_LEVEL, _NO_LOGS = "KINETO_LOG_LEVEL", "6"


class Span(NamedTuple):
    """A part of a step that ends where a gradient is complete. The gradient is then freed."""

    peak: int
    gradient: int


class AllocatorReading(NamedTuple):
    """On the GPUs together if the step uses any, else on the CPU."""

    held: int
    spans: list[Span]
    is_compiled: bool
    output: int = 0  # the bytes of the model's, which the step does not keep

    @property
    def peak(self) -> int:
        return max(span.peak for span in self.spans)


class _Level(NamedTuple):
    """At a mark, and at most since the one before. The gradient that was complete at that one no longer counts."""

    now: int
    peak: int


class _GpuMeter:
    def __init__(self, gpus: list[torch.device]) -> None:
        self._gpus = gpus
        self._before = self._last = self._read().now
        self._levels: list[_Level] = []

    def _read(self) -> _Level:
        now = sum(map(torch.cuda.memory_allocated, self._gpus))
        peak = sum(map(torch.cuda.max_memory_allocated, self._gpus))
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        return _Level(now, max(now, peak))

    def mark(self) -> None:
        now, peak = self._read()
        peak, self._last = now if peak == self._last else peak, now  # a reset leaves the peak at the level of the time
        self._levels.append(_Level(now - self._before, peak - self._before))

    def levels(self, events: list[Any]) -> list[_Level]:
        return self._levels


class _CpuMeter:
    def mark(self) -> None:
        with torch.profiler.record_function(_MARK):
            pass

    def levels(self, events: list[Any]) -> list[_Level]:
        found, now, peak = [], 0, 0
        for event in events:
            if (name := event.name()) == "[memory]":
                now += event.nbytes()
                peak = max(peak, now)
            elif name == _MARK:
                found.append(_Level(now, max(now, peak)))
                peak = 0
        return found


@contextlib.contextmanager
def _profiler_events(with_memory: bool) -> Iterator[list[Any]]:
    """Fills the list when the block ends, in the order of time."""
    events: list[Any] = []
    with contextlib.ExitStack() as stack:
        if _LOG_LEVEL not in os.environ:  # or the profiler announces each start and stop on the terminal
            stack.callback(os.environ.pop, _LOG_LEVEL, None)
            os.environ[_LOG_LEVEL] = _NO_LOGS
        with torch.autograd.profiler.profile(use_kineto=True, profile_memory=with_memory) as profile:
            yield events
    events += sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())


def gpus_among(devices: set[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type == "cuda"]


def can_read_allocator(devices: set[torch.device]) -> bool:
    return all(device.type in ("cpu", "cuda") for device in devices) and not _torch.is_profiling()


def read_allocator(workload: Workload, config: RunConfig, devices: set[torch.device]) -> AllocatorReading:
    gpus, gradients = gpus_among(devices), [0]
    seen: set[str] = set()

    def end_span(name: str, grad: Tensor) -> None:
        meter.mark()
        # Under reentrant checkpointing a weight may get a second gradient, which is added to its first.
        gradients.append(0 if name in seen and name in workload.names.values() else grad.numel() * grad.itemsize)
        seen.add(name)

    with isolated_step(workload, config) as step:
        if gc.isenabled():  # older garbage that was freed meanwhile would be taken off the step's bytes
            step.rollback.callback(gc.enable)
            gc.disable()
        meter, step.on_gradient = _GpuMeter(gpus) if gpus else _CpuMeter(), end_span
        with _profiler_events(with_memory=not gpus) as events:
            step.forward()
            meter.mark()
            step.backward()
            meter.mark()
        output = step.output_bytes
    levels = meter.levels(events)
    spans = [Span(level.peak, gradient) for level, gradient in zip(levels, [*gradients, 0], strict=True)]
    is_compiled = any(event.name().startswith(_COMPILED) for event in events)
    return AllocatorReading(levels[0].now, spans, is_compiled, output)
