"""Applies a rule to every element. An int32 tensor stands for packed bits, lowest bit first."""

from collections.abc import Sequence

import torch

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile
from .._lanes.values import I16, I32, I64, Lanes, Rule, Value, constant
from .._rules.philox import philox

WORDS = torch.int32
Argument = Pointer | Lanes | None  # a tensor, a number or None, inside a kernel


def _apply(rule: Rule, values: Sequence[Value]) -> tuple[Value, ...]:
    results = rule(*values)
    return results if isinstance(results, tuple) else (results,)


def _uniform(tile: Tile, key: Lanes, stream: Lanes) -> Lanes:
    """A number in (0, 1) for each column, from 16 bits. It depends on the column alone, on any device."""
    team, counters = tile.team, tile.team.width // 8
    low, high = philox((tile.start >> 3) + constant(team.builder, I64, range(counters)), stream, key)
    paired = low.shuffle([half * counters + counter for counter in range(counters) for half in (0, 1)], high)
    draws = paired.bitcast(team.full(0, I16).llvm.type)
    return (draws.to(I32).to(team.real) + 0.5) * 2.0**-16


@kernel(one_row=True)
def flat(
    team: Team, rule: Rule, outputs: int = 1, random: bool = False, single: tuple[int, ...] = (), *args: Value
) -> None:
    """Over tensors of one dense layout. The arguments are the outputs, the inputs and, if `random`, a seed.

    An output may be None or an input. The inputs whose positions are in `single` have one element.
    """
    targets, inputs = args[:outputs], list(args[outputs : -2 if random else None])
    for position in single:
        inputs[position] = inputs[position][0]
    for tile in team.tiles():
        values = [_read(tile, source) for source in inputs] + ([_uniform(tile, *args[-2:])] if random else [])
        for target, result in zip(targets, _apply(rule, values), strict=True):
            if target is not None:
                (tile.store_bits if target.dtype == WORDS else tile.store)(target, result)


def _read(tile: Tile, source: Argument) -> Lanes | None:
    if not isinstance(source, Pointer):
        return source
    return tile.load_bits(source) if source.dtype == WORDS else tile.load(source)


@kernel(cooperative=False)
def strided(team: Team, rule: Rule, outputs: int, dims: int, steps: tuple[int, ...], *args: Value) -> None:
    """Over tensors of any strides, broadcast ones included. Outputs are not packed.

    The arguments are the outputs and inputs, the sizes of the `dims` outer dims, and each tensor's `dims + 1`
    strides. `steps` has each tensor's innermost stride if that is 0 or 1, and -1 otherwise.
    """
    count = len(args) - dims - len(steps) * (dims + 1)
    operands, sizes, strides = args[:count], args[count : count + dims], iter(args[count + dims :])
    indices = split_index(team.row, sizes)
    known_steps = iter(steps)
    places: list[Value] = []
    for operand in operands:
        if isinstance(operand, Pointer):
            offset = sum((index * next(strides) for index in indices), team.integer(0))
            step, inner_stride = next(known_steps), next(strides)
            places.append(_Row(operand, offset, inner_stride if step < 0 else step))
        else:
            places.append(operand)
    inputs = [place.constant_or_self() if isinstance(place, _Row) else place for place in places[outputs:]]
    for tile in team.tiles():
        values = [source.load(tile) if isinstance(source, _Row) else source for source in inputs]
        for target, result in zip(places[:outputs], _apply(rule, values), strict=True):
            if target is not None:
                tile.store(target.pointer + target.offset, result, target.step)


def split_index(index: Lanes, sizes: Sequence[Value]) -> list[Lanes]:
    """The coordinates of a flat index. The first size is not read."""
    coordinates = []
    for size in reversed(sizes[1:]):
        outer = index // size
        coordinates.append(index - outer * size)
        index = outer
    return [index, *reversed(coordinates)] if sizes else []


class _Row:
    def __init__(self, pointer: Pointer, offset: Lanes, step: Lanes | int) -> None:
        self.pointer, self.offset, self.step = pointer, offset, step

    def constant_or_self(self) -> "Lanes | _Row":
        if not isinstance(self.step, int) or self.step:
            return self
        if self.pointer.dtype == WORDS:
            return self.pointer[self.offset >> 5] >> (self.offset & 31) & 1 != 0
        return self.pointer[self.offset]

    def load(self, tile: Tile) -> Lanes:
        if self.pointer.dtype != WORDS:
            return tile.load(self.pointer + self.offset, self.step)
        if not isinstance(self.step, int):
            raise ValueError("packed bits must run along the innermost dim, or not vary along it")
        return tile.load_bits(self.pointer, self.offset)
