"""How long the steps of a few configs take, in rounds in which they take turns."""

import statistics
import time
from collections.abc import Sequence

import torch

from .step import isolated_step
from .workload import RunConfig, Workload

_MOST_ROUNDS, _SECONDS = 5, 1.0


def _seconds(workload: Workload, config: RunConfig) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    with isolated_step(workload, config) as step:
        wait()
        start = time.perf_counter()
        step.forward()
        step.backward()
        wait()
        return time.perf_counter() - start


def step_times(workload: Workload, configs: Sequence[RunConfig], fewest_rounds: int = 1) -> list[float]:
    """The configs have taken their first steps. Ranks that share the weights must all take as many more."""
    times: list[list[float]] = [[] for _ in configs]
    for count in range(fewest_rounds if workload.is_sharded else _MOST_ROUNDS):
        if count >= fewest_rounds and sum(map(sum, times)) > _SECONDS:
            break
        for place in range(len(configs))[:: 1 if count % 2 else -1]:
            times[place].append(_seconds(workload, configs[place]))
    return [statistics.median(each) for each in times]
