"""Interleaved timing."""

import itertools
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

Run = Callable[[], object]
T = TypeVar("T")


def seconds(run: Run, repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def orders(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Every order in turn. Of many names, random orders: the first few permutations would move only the last names."""
    if len(names) <= 4:
        return itertools.cycle(itertools.permutations(names))
    chance = random.Random(0)
    return (chance.sample(names, len(names)) for _ in itertools.count())


def interleaved(runs: Mapping[str, Run], rounds: int, warm_ups: int = 2) -> dict[str, list[float]]:
    """The seconds of each run in each round. They take turns, in changing order."""
    for run in [*runs.values()] * warm_ups:
        run()
    repeats = max(1, int(2e-3 / seconds(next(iter(runs.values())))))
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for order in itertools.islice(orders(names), rounds):
        for name in order:
            times[name].append(seconds(runs[name], repeats))
    return times


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def each_in_turn(measure: Callable[[T], None], rows: Iterable[T]) -> bool:
    """One row's failure does not cost the others. Returns whether there was none."""
    succeeded = True
    for row in rows:
        try:
            measure(row)
        except Exception:
            traceback.print_exc()
            succeeded = False
    return succeeded
