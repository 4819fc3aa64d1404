"""Asks torch's allocator what a step takes. Unlike `profile_ops`, it sees inside ops and compiled code."""

import gc
import itertools
from typing import NamedTuple

import torch

from .. import _torch
from .step import isolated_step
from .workload import RunConfig, Workload

_TURN = "accel: between forward and backward"
_COMPILED = "Torch-Compiled Region"


class AllocatorReading(NamedTuple):
    """On the GPUs if the step uses any, else on the CPU. Each weight's gradient is freed as soon as it is complete."""

    held: int
    peak: int
    is_compiled: bool


def can_read_allocator(devices: set[torch.device]) -> bool:
    return all(device.type in ("cpu", "cuda") for device in devices) and not _torch.is_profiling()


def read_allocator(workload: Workload, config: RunConfig) -> AllocatorReading:
    with isolated_step(workload, config) as step:
        if gc.isenabled():  # older garbage that was freed meanwhile would be taken off the step's bytes
            step.rollback.callback(gc.enable)
            gc.disable()
        with _torch.allocator_events() as events:
            step.forward()
            with torch.profiler.record_function(_TURN):
                step.backward()
    on_gpu = any(event.cuda_bytes for event in events)
    levels = list(itertools.accumulate(event.cuda_bytes if on_gpu else event.cpu_bytes for event in events))
    names = [event.name for event in events]
    return AllocatorReading(levels[names.index(_TURN)], max(levels), any(name.startswith(_COMPILED) for name in names))
