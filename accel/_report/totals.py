"""Adds up what is held, by module and by op."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from .advice import op_of
from .op_profile import Allocation

_MOST_MODULES = 40  # unless one row would then hide the layers
_LEAST_OP = 0.01  # of either total; smaller ones share a row
OTHER_OPS = "(others)"


class HeldTensors(NamedTuple):
    plain: list[Allocation]
    converted: list[Allocation]


def bytes_of(tensors: list[Allocation]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _grouped(everything: HeldTensors, key: Callable[[Allocation], str]) -> dict[str, HeldTensors]:
    rows: dict[str, HeldTensors] = collections.defaultdict(lambda: HeldTensors([], []))
    for column, tensors in enumerate(everything):
        for tensor in tensors:
            rows[key(tensor)][column].append(tensor)
    return dict(rows)


def _at_depth(everything: HeldTensors, depth: int) -> dict[str, HeldTensors]:
    def name_of(tensor: Allocation) -> str:
        return ".".join(tensor.module.split(".")[:depth]) or ("(loss)" if tensor.is_in_loss else "(model)")

    return _grouped(everything, name_of)


def by_module(everything: HeldTensors, depth: int | None) -> dict[str, HeldTensors]:
    """By default at the deepest level of the module tree that fits a screen, or that no longer has one huge row."""
    if depth is not None:
        return _at_depth(everything, depth)
    tensors = everything.plain + everything.converted
    deepest = 1 + max((each.module.count(".") for each in tensors), default=0)
    total, chosen = bytes_of(tensors), _at_depth(everything, 1)
    for level in range(2, deepest + 1):
        rows = _at_depth(everything, level)
        hidden = (bytes_of([*row.plain, *row.converted]) for name, row in chosen.items() if name not in rows)
        if len(rows) > _MOST_MODULES and max(hidden, default=0) <= total / 3:
            break
        chosen = rows
    return chosen


def by_op(everything: HeldTensors) -> dict[str, HeldTensors]:
    """First the one of which most is left."""
    rows, least = _grouped(everything, op_of), [max(1.0, _LEAST_OP * bytes_of(column)) for column in everything]
    large = {
        name for name, row in rows.items() if bytes_of(row.plain) >= least[0] or bytes_of(row.converted) >= least[1]
    }
    rows = _grouped(everything, lambda tensor: name if (name := op_of(tensor)) in large else OTHER_OPS)
    return dict(
        sorted(
            rows.items(),
            key=lambda item: (item[0] == OTHER_OPS, -bytes_of(item[1].converted), -bytes_of(item[1].plain)),
        )
    )
