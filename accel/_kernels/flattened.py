"""`strided` for a GPU, where a thread has one tile and so would spend most of its time on finding it.

It walks all rows as one, so that tiles stay full and aligned where rows are short or odd, as 7x7 planes are. Indices
have 32 bits, and a division is a multiplication. A tile that its operands cannot serve whole goes element by element.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile
from .._lanes.values import I32, I64, Lanes, Number, Rule, constant, where
from .elementwise import WORDS, element_at, results_of

LIMIT = 2**31  # of an index, and of an offset in a tensor


class Divisor(NamedTuple):
    """Ints on the host, and their values in a kernel. The factor is too large by too little to show below LIMIT."""

    size: Number
    factor: Number
    shift: Number

    @classmethod
    def of(cls, size: int) -> "Divisor":
        shift = 31 + (size - 1).bit_length()
        return cls(size, 2**shift // size + 1, shift)

    def divide(self, index: Lanes) -> tuple[Lanes, Lanes]:
        quotient = (index.to(I64) * self.factor.to(I64) >> self.shift).to(I32)
        return quotient, index - quotient * self.size


class _Element(NamedTuple):
    number: Lanes
    coordinates: list[Lanes]  # outermost first

    @classmethod
    def at(cls, index: Lanes, divisors: Sequence[Divisor]) -> "_Element":
        rest, coordinates = index, []
        for divisor in reversed(divisors):
            rest, coordinate = divisor.divide(rest)
            coordinates.append(coordinate)
        return cls(index, [rest, *reversed(coordinates)])


class _StridedTensor(NamedTuple):
    pointer: Pointer
    step: int | None
    strides: list[Number]

    def offset_of(self, element: _Element) -> Lanes:
        if self.step is None:
            return element.number.to(I64)
        terms = [coordinate * stride for coordinate, stride in zip(element.coordinates, self.strides, strict=True)]
        return sum(terms[1:], terms[0]).to(I64)

    def read(self, element: _Element) -> Lanes:
        return element_at(self.pointer, self.offset_of(element))

    def along_a_row(self, first: _Element) -> tuple[Tile, Pointer, Number]:
        """The arguments with which a tile reaches its elements from `first` on."""
        team = self.pointer.team
        stride = 1 if self.step in (None, 1) else self.strides[-1].to(I64)
        return Tile(team, team.integer(0), None), self.pointer + self.offset_of(first), stride

    def load(self, first: _Element) -> Lanes:
        team = self.pointer.team
        if self.step == 0:
            return self.read(first)
        if self.pointer.dtype != WORDS:
            tile, row, stride = self.along_a_row(first)
            return tile.load(row, stride)
        if self.step == -1:
            raise ValueError("packed bits must run along the innermost dim, or not vary along it")
        if self.step is None:
            return Tile(team, team.first, None).load_bits(self.pointer)
        return Tile(team, team.integer(0), None).load_bits(self.pointer, self.offset_of(first))


@kernel(cooperative=False, one_row=True)
def flattened(team: Team, rule: Rule, outputs: int, dims: int, steps: tuple[int | None, ...], *args: Number) -> None:
    """`steps` is as in `strided`, but None for a tensor that lies in the order of the walk, without gaps.

    After the outputs and inputs come a Divisor for each dim but the outermost, and the `dims + 1` strides of each
    tensor that has a step.
    """
    count = len(args) - dims * len(Divisor._fields) - sum(step is not None for step in steps) * (dims + 1)
    numbers, known_steps = (number.to(I32) for number in args[count:]), iter(steps)
    divisors = [Divisor(*(next(numbers) for _ in Divisor._fields)) for _ in range(dims)]

    def described(pointer: Pointer) -> _StridedTensor:
        if (step := next(known_steps)) is None:
            return _StridedTensor(pointer, step, [])
        *outer, inner = (next(numbers) for _ in range(dims + 1))
        return _StridedTensor(pointer, step, [*outer, inner if step < 0 else step])

    operands = [described(each) if isinstance(each, Pointer) else each for each in args[:count]]
    targets, inputs = operands[:outputs], operands[outputs:]
    first = _Element.at(team.first.to(I32), divisors)
    # Where all else is one value for each row, a tile may run on into the next.
    spans_rows = dims > 0 and set(steps) <= {None, 0}
    left_in_row = divisors[-1].size - first.coordinates[-1] if dims else team.columns - team.first
    is_whole = left_in_row >= team.width
    if spans_rows:
        is_whole = (divisors[-1].size >= team.width) & (team.first + team.width <= team.columns)

    def load(tensor: _StridedTensor) -> Lanes:
        if not (spans_rows and tensor.step == 0):
            return tensor.load(first)
        last = _Element.at(first.number + (team.width - 1), divisors)
        in_first_row = constant(team.builder, I32, range(team.width)) < left_in_row
        return where(in_first_row, tensor.read(first), tensor.read(last))

    with team.when(is_whole):
        values = [load(each) if isinstance(each, _StridedTensor) else each for each in inputs]
        for target, result in zip(targets, results_of(rule, values), strict=True):
            if target is not None:
                tile, row, stride = target.along_a_row(first)
                tile.store(row, result, stride)
    with team.when(~is_whole):
        for index in team.range(team.first, team.end):
            element = _Element.at(index.to(I32), divisors)
            values = [each.read(element) if isinstance(each, _StridedTensor) else each for each in inputs]
            for target, result in zip(targets, results_of(rule, values), strict=True):
                if target is not None:
                    target.pointer[target.offset_of(element)] = result
