"""From the tensors that a parameter has in a step to the numbers that a rule takes, and back.

State is packed if it is stored as codes and scales. `squares` names the state that is a mean of squared gradients. All
other state is packed as a ratio to the root of the first of those, or small gradients would drown beside large ones.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._lanes.values import Number, bits_of, single, where
from . import codes
from .hashing import mixed
from .optimizers import CODES, CORRECTION, GRAD, MASTER, PARAM, SCALES, precise

Columns = dict[str, Number]  # by name
Noise = Callable[[int, Number], Number]  # `codes.Noise`, for the column with this number

_STRIDE = 0x2C1B3C6D  # between the noise of neighbouring blocks


def noise_at(step: Number, block: Number) -> Noise:
    """For the block with that number. It depends on nothing else, so replicas and resumed runs agree."""
    return lambda column, mask: (mixed(mixed(bits_of(step)) + column) + block * _STRIDE) & mask


def no_noise(column: int, mask: Number) -> Number:
    """Rounds to the nearest."""
    return mask >> 1


def read_param(columns: Columns, dtype: torch.dtype) -> Number:
    """As precise as it is known."""
    if CORRECTION in columns:
        return codes.corrected(columns[PARAM], columns[CORRECTION], dtype)
    return precise(columns[PARAM], columns[MASTER], dtype) if MASTER in columns else columns[PARAM]


def write_param(param: Number, names: Collection[str], dtype: torch.dtype, noise: Noise) -> Columns:
    if CORRECTION in names:
        weight, correction = codes.split_master(param, dtype, functools.partial(noise, 0))
        return {PARAM: weight, CORRECTION: correction}
    return {name: param for name in (PARAM, MASTER) if name in names}


def read_state(columns: Columns, squares: tuple[str, ...]) -> Columns:
    names = [name.removesuffix(CODES) for name in columns if name.endswith(CODES)]
    if not names:
        return {name: each for name, each in columns.items() if name not in (PARAM, GRAD, MASTER, CORRECTION)}
    state = {name: _code_of(name, squares).decode(columns[name + CODES], columns[name + SCALES]) for name in names}
    ratios = [name for name in names if squares and name not in squares]
    return state | {name: codes.times_root(state[name], state[squares[0]]) for name in ratios}


# Packing takes four calls, with the largest of each measure over each block taken between the second and the third.


def to_pack(state: Columns, squares: tuple[str, ...]) -> Columns:
    """The numbers that get codes. Those that are not finite become zero, or they would spoil their block's scale."""
    values = {name: single(value) for name, value in state.items()}
    if not squares:
        return {name: where(abs(value) < math.inf, value, 0) for name, value in values.items()}
    fits, unit = {name: values[name] < codes.Squares.LIMIT for name in squares}, squares[0]
    return {
        name: where(fits.get(name, fits[unit]), value if name in squares else codes.over_root(value, values[unit]), 0)
        for name, value in values.items()
    }


def measures_of(values: Columns, squares: tuple[str, ...]) -> dict[str, list[Number]]:
    return {name: _code_of(name, squares).measures(value) for name, value in values.items()}


def grids_of(largest: dict[str, list[Number]], squares: tuple[str, ...], noise: Noise) -> dict[str, codes.Grid]:
    return {
        name: _code_of(name, squares).grid(*measures, functools.partial(noise, number))
        for number, (name, measures) in enumerate(largest.items(), start=1)
    }


def packed(values: Columns, grids: dict[str, codes.Grid], squares: tuple[str, ...]) -> Columns:
    encoded = {name + CODES: _code_of(name, squares).encode(value, grids[name]) for name, value in values.items()}
    return encoded | {name + SCALES: grid.scale for name, grid in grids.items()}


def _code_of(name: str, squares: tuple[str, ...]) -> Any:
    return codes.Squares if name in squares else codes.Signed
