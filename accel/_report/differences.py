"""How far a converted model's results are from the plain one's, and how far rounding alone moves those."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .objective import flat, is_loss
from .rounding import OtherRounding
from .step import isolated_step, uncompiled
from .workload import RunConfig, Workload

# A pair of steps for each, until all differences are explained. Long sums round by far more than one unit.
_ULPS = 2, 8, 32, 32
_MARGIN = 2  # times what rounding has done
_FLOOR = 2  # times the dtype's epsilon, which any tensor may be off by

Outcome = dict[str, Tensor]  # on the CPU: each gradient by its name, and the loss or the outputs by a name in brackets


class Difference(NamedTuple):
    """Norms, as shares of that of torch's own tensor."""

    name: str
    error: float
    rounding: float
    drift: float  # from one plain step to another
    floor: float

    @property
    def excess(self) -> float:
        return self.error / (_MARGIN * max(self.rounding, self.drift) + self.floor)


def outcome_of(workload: Workload, config: RunConfig, mode: Any = None) -> Outcome:
    found: Outcome = {}

    def add(name: str, tensor: Tensor) -> None:
        """Reentrant checkpointing sends a shared weight's gradient in parts."""
        tensor = tensor.detach()
        tensor = flat(tensor) if tensor.is_nested else tensor
        tensor = getattr(tensor, "to_local", lambda: tensor)().to_dense().clone().cpu()
        found[name] = found[name] + tensor if name in found else tensor

    def add_results(results: list[Tensor]) -> None:
        for index, result in enumerate(results):
            add("(the loss)" if is_loss(results) else f"(output {index})", result)

    with isolated_step(workload, config) as step, mode or contextlib.nullcontext():
        step.on_gradient, step.on_results = add, add_results
        step.forward()
        step.backward()
    return found


def _norm(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return torch.linalg.vector_norm(tensor, dtype=wide).item()


def _distance(one: Tensor | None, other: Tensor | None) -> float:
    """Where both have the same infinity, as masked logits do, they agree."""
    if one is None or other is None or one.shape != other.shape:
        return math.inf
    distance = _norm((one - other).masked_fill_(one == other, 0))
    return math.inf if math.isnan(distance) else distance


def _rounding(workload: Workload, ulps: int, seed: int) -> dict[str, float]:
    with uncompiled():
        up, down = (outcome_of(workload, RunConfig(is_plain=True), OtherRounding(ulps, seed, sign)) for sign in (1, -1))
    distances = {name: _distance(tensor, down.get(name)) / 2 for name, tensor in up.items()}
    return {name: distance for name, distance in distances.items() if math.isfinite(distance)}


def errors_of(workload: Workload, config: RunConfig, expected: Outcome, steps: int) -> dict[str, float]:
    """For each tensor, its greatest distance from the expected one."""
    errors: dict[str, float] = {}
    for _ in range(steps):
        found = outcome_of(workload, config)
        for name in dict.fromkeys([*expected, *found]):
            errors[name] = max(errors.get(name, 0.0), _distance(found.get(name), expected.get(name)))
        del found
    return errors


def differences(workload: Workload, expected: Outcome, errors: dict[str, float]) -> list[Difference]:
    drifts = errors_of(workload, RunConfig(is_plain=True), expected, steps=1)
    sizes = {name: _norm(tensor.nan_to_num(0, 0, 0)) for name, tensor in expected.items()}
    rounding = dict.fromkeys(errors, 0.0)

    def difference(name: str) -> Difference:
        size = sizes.get(name) or rounding[name] or 1.0
        epsilon = torch.finfo(expected[name].dtype if name in expected else torch.float64).eps
        drift = drifts[name] if math.isfinite(drifts.get(name, math.inf)) else 0.0
        return Difference(name, errors[name] / size, rounding[name] / size, drift / size, _FLOOR * epsilon)

    for seed, ulps in enumerate(_ULPS):
        moved = _rounding(workload, ulps, seed)
        rounding = {name: max(before, moved.get(name, 0.0)) for name, before in rounding.items()}
        if all(difference(name).excess <= 1 for name in errors):
            break
    return [difference(name) for name in errors]
