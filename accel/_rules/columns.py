"""From the tensors that a parameter has in a step to the numbers that a rule takes, and back.

State is packed if it is stored as codes and scales. `squares` names the state that is a mean of squared gradients. All
other state is packed as a ratio to the root of the first of those, or small gradients would drown beside large ones.
"""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from .._lanes.values import Number, bits_of, single, where
from . import codes
from .hashing import mixed
from .optimizers import CODES, CORRECTION, GRAD, MASTER, PARAM, SCALES, precise

Columns = dict[str, Number]  # by name

_STRIDE = 0x2C1B3C6D  # between the noise of neighbours


class Blocks(NamedTuple):
    """What packing needs of the elements at hand."""

    largest: codes.Largest
    noise: Callable[[int, Number], Number]  # `codes.Noise`, for the column with this number


def noise_at(step: Number, first: Number, offsets: Number) -> Callable[[int, Number], Number]:
    """For the elements `first + offsets`. It depends on nothing else, so replicas and resumed runs agree."""
    return lambda column, mask: (mixed(mixed(bits_of(step)) + column) + first * _STRIDE + offsets * _STRIDE) & mask


def no_noise(column: int, mask: Number) -> Number:
    """Rounds to the nearest."""
    return mask >> 1


def read_param(columns: Columns, dtype: torch.dtype) -> Number:
    """As precise as it is known."""
    if CORRECTION in columns:
        return codes.corrected(columns[PARAM], columns[CORRECTION], dtype)
    return precise(columns[PARAM], columns[MASTER], dtype) if MASTER in columns else columns[PARAM]


def write_param(param: Number, names: Collection[str], dtype: torch.dtype, blocks: Blocks) -> Columns:
    if CORRECTION in names:
        weight, correction = codes.split_master(param, dtype, functools.partial(blocks.noise, 0))
        return {PARAM: weight, CORRECTION: correction}
    return {name: param for name in (PARAM, MASTER) if name in names}


def read_state(columns: Columns, squares: tuple[str, ...]) -> Columns:
    names = [name.removesuffix(CODES) for name in columns if name.endswith(CODES)]
    if not names:
        return {name: each for name, each in columns.items() if name not in (PARAM, GRAD, MASTER, CORRECTION)}
    state = {name: codes.decode_squares(columns[name + CODES], columns[name + SCALES]) for name in squares}
    for name in names:
        if name not in squares:
            value = codes.decode_signed(columns[name + CODES], columns[name + SCALES])
            state[name] = value * codes.rough_root(state[squares[0]]) if squares else value
    return state


def write_state(state: Columns, names: Collection[str], squares: tuple[str, ...], blocks: Blocks) -> Columns:
    columns = {}
    for number, (name, value) in enumerate(state.items(), start=1):
        if name + CODES not in names:
            columns[name] = value
            continue
        if squares and name not in squares:
            unit = state[squares[0]]
            value = where(codes.fits_as_square(unit), single(value) / codes.rough_root(unit), 0)
        encode = codes.encode_squares if name in squares else codes.encode_signed
        noise = functools.partial(blocks.noise, number)
        columns[name + CODES], columns[name + SCALES] = encode(value, blocks.largest, noise)
    return columns
