"""Interleaved timing."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Run = Callable[[], object]


def _seconds(run: Run, repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(runs: Mapping[str, Run], rounds: int) -> dict[str, list[float]]:
    """The seconds of each run in each round. They take turns, in every order."""
    for run in (*runs.values(), *runs.values()):
        run()
    repeats = max(1, int(2e-3 / _seconds(next(iter(runs.values())), 1)))
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _, order in zip(range(rounds), itertools.cycle(itertools.permutations(names))):
        for name in order:
            times[name].append(_seconds(runs[name], repeats))
    return times


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
