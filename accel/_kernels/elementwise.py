"""Applies a rule to every element. An int32 tensor stands for packed bits, lowest bit first."""

from collections.abc import Iterator, Sequence

import torch

from .._lanes.kernel import kernel
from .._lanes.team import STORED_AS, Pointer, Team, Tile, Variable
from .._lanes.values import I16, I32, I64, Lanes, Number, Rule, constant, smaller, where
from .._rules.philox import philox

WORDS = torch.int32
Argument = Pointer | Lanes | None  # a tensor, a number or None, inside a kernel


def results_of(rule: Rule, values: Sequence[Number]) -> tuple[Number, ...]:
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
    team: Team, rule: Rule, outputs: int = 1, random: bool = False, single: tuple[int, ...] = (), *args: Number
) -> None:
    """Over tensors of one dense layout. The arguments are the outputs, the inputs and, if `random`, a seed.

    An output may be None or an input. The inputs whose positions are in `single` have one element.
    """
    targets, inputs = args[:outputs], list(args[outputs : -2 if random else None])
    for position in single:
        inputs[position] = inputs[position][0]
    for tile in team.tiles():
        values = [_read(tile, source) for source in inputs] + ([_uniform(tile, *args[-2:])] if random else [])
        for target, result in zip(targets, results_of(rule, values), strict=True):
            _write(tile, target, result)


def _write(tile: Tile, target: Pointer | None, result: Number) -> None:
    if target is not None:
        (tile.store_bits if target.dtype == WORDS else tile.store)(target, result)


def _read(tile: Tile, source: Argument) -> Lanes | None:
    if not isinstance(source, Pointer):
        return source
    return tile.load_bits(source) if source.dtype == WORDS else tile.load(source)


@kernel(cooperative=False)
def strided(team: Team, rule: Rule, outputs: int, dims: int, steps: tuple[int, ...], *args: Number) -> None:
    """Over tensors of any strides, broadcast ones included. Outputs are not packed.

    The arguments are the outputs and inputs, the sizes of the `dims` outer dims, and each tensor's `dims + 1`
    strides. `steps` has each tensor's innermost stride if that is 0 or 1, and -1 otherwise.
    """
    count = len(args) - dims - len(steps) * (dims + 1)
    operands, sizes, strides = args[:count], args[count : count + dims], iter(args[count + dims :])
    indices = split_index(team.row, sizes)
    known_steps = iter(steps)
    places: list[Number] = []
    for operand in operands:
        if isinstance(operand, Pointer):
            offset = sum((index * next(strides) for index in indices), team.integer(0))
            step, inner_stride = next(known_steps), next(strides)
            places.append(_StridedRow(operand, offset, inner_stride if step < 0 else step))
        else:
            places.append(operand)
    inputs = [place.constant_or_self() if isinstance(place, _StridedRow) else place for place in places[outputs:]]
    for tile in team.tiles():
        values = [source.load(tile) if isinstance(source, _StridedRow) else source for source in inputs]
        for target, result in zip(places[:outputs], results_of(rule, values), strict=True):
            if target is not None:
                tile.store(target.pointer + target.offset, result, target.step)


@kernel(one_row=True)
def ordered(
    team: Team, rule: Rule, outputs: int, random: bool, dims: int, steps: tuple[int | None, ...], *args: Number
) -> None:
    """`flat`, where some tensors have other strides than the order of the walk. So it can write packed bits too.

    `steps` has an entry for each of `flat`'s arguments: None, or else as in `strided`. After those arguments come the
    length of a row, the sizes of the `dims` outer dims, and the `dims + 1` strides of each tensor that has a step.
    """
    operands, (length, *numbers) = args[: len(steps)], args[len(steps) :]
    sizes, strides = numbers[:dims], iter(numbers[dims:])
    loose = {at: [next(strides) for _ in range(dims + 1)] for at, step in enumerate(steps) if step is not None}

    def pieces(tile: Tile, positions: list[int]) -> Iterator[tuple[int, Pointer, Number, Lanes]]:
        """For each row that the tile meets, and each of these tensors: where lane 0 would lie, its step, the lanes."""
        end = smaller(tile.start + team.width, team.columns)
        row = Variable(tile.start // length)
        for _ in team.repeat(lambda: row.value * length < end):
            part, indices = Tile(team, tile.start - row.value * length, None), split_index(row.value, sizes)
            for at in positions:
                *outer, inner = loose[at]
                step = inner if steps[at] == -1 else steps[at]
                offset = sum((index * stride for index, stride in zip(indices, outer, strict=True)), part.start * step)
                yield at, operands[at] + offset, step, part.between(0, length)
            row.value += 1

    inputs = range(outputs, len(operands) - 2 * random)
    for tile in team.tiles():
        read = {at: Variable(team.full(0, STORED_AS[operands[at].dtype])) for at in inputs if at in loose}
        for at, first, step, lanes in pieces(tile, list(read)):
            raw = team.read(first.address, STORED_AS[first.dtype]) if steps[at] == 0 else team.load(first, step, lanes)
            read[at].value = where(lanes, raw, read[at].value)
        values = [
            team.decode(read[at].value, operands[at].dtype) if at in read else _read(tile, operands[at])
            for at in inputs
        ]
        results = results_of(rule, values + ([_uniform(tile, *operands[-2:])] if random else []))
        for at, result in enumerate(results):
            if at not in loose:
                _write(tile, operands[at], result)
        if written := [at for at in loose if at < outputs]:
            for at, first, step, lanes in pieces(tile, written):
                team.store(first, step, lanes, team.encode(results[at], first.dtype).spread(team.width))


def element_at(pointer: Pointer, offset: Lanes) -> Lanes:
    """In packed bits, the offset counts bits."""
    if pointer.dtype == WORDS:
        return pointer[offset >> 5] >> (offset & 31).to(I32) & 1 != 0
    return pointer[offset]


def split_index(index: Lanes, sizes: Sequence[Number]) -> list[Lanes]:
    """The coordinates of a flat index. The first size is not read."""
    coordinates = []
    for size in reversed(sizes[1:]):
        outer = index // size
        coordinates.append(index - outer * size)
        index = outer
    return [index, *reversed(coordinates)] if sizes else []


class _StridedRow:
    def __init__(self, pointer: Pointer, offset: Lanes, step: Lanes | int) -> None:
        self.pointer, self.offset, self.step = pointer, offset, step

    def constant_or_self(self) -> "Lanes | _StridedRow":
        if not isinstance(self.step, int) or self.step:
            return self
        return element_at(self.pointer, self.offset)

    def load(self, tile: Tile) -> Lanes:
        if self.pointer.dtype != WORDS:
            return tile.load(self.pointer + self.offset, self.step)
        if not isinstance(self.step, int):
            raise ValueError("packed bits must run along the innermost dim, or not vary along it")
        return tile.load_bits(self.pointer, self.offset)
