"""`Team.map_blocks` on the CPU: a loop for each stage, with the values in between on the stack.

So eight blocks are folded and summarised at once, with a lane for each. In one loop, AdamW takes a sixth longer.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from .._lanes.kernel import PER_SCALE
from .._lanes.team import BlockStages, Team, Tile
from .._lanes.values import I32, I64, Lanes, constant, larger
from .._torch import pytree

_SIDE = 8  # lanes in a register
_BYTES = 4  # in a lane


def map_in_stages(team: Team, first: Lanes, end: Lanes, most: int, stages: BlockStages) -> None:
    blocks = most // PER_SCALE
    values, measures, summaries = (_Arrays(team, size) for size in (most, blocks * _SIDE, blocks))

    def block_of(tile: Tile) -> Lanes:
        return (tile.start - first) // PER_SCALE

    for tile in team.tiles(first, end):
        values.write(tile.start - first, computed := stages.compute(tile))
        rows = pytree.tree_map(lambda integers: integers.fold_to(_SIDE, larger), stages.measure(computed))
        measures.write(block_of(tile) * _SIDE, rows)

    for square in team.range(0, (end - first + (PER_SCALE * _SIDE - 1)) // (PER_SCALE * _SIDE)):
        rows = measures.read(square * _SIDE**2, _SIDE**2)
        largest = pytree.tree_map(_largest_of_rows, rows)
        numbers = (first // PER_SCALE + square * _SIDE).to(I32) + constant(team.builder, I32, range(_SIDE))
        summaries.write(square * _SIDE, stages.summarise(numbers, largest))

    for tile in team.tiles(first, end):
        stages.finish(tile, values.read(tile.start - first, team.width), summaries.read(block_of(tile), None))


def _largest_of_rows(square: Lanes) -> Lanes:
    """Rows four apart share a register first. After that no lane has to cross to its other half, which is slow."""
    half = _SIDE // 2
    firsts = [(row + far) * _SIDE + lane for row in range(half) for far in (0, half) for lane in range(half)]
    lanes = larger(square.shuffle(firsts), square.shuffle([lane + half for lane in firsts]))
    for picks, apart in ((0, 1, 8, 9), 2), ((0, 2, 8, 10), 1):  # of the same half of two registers
        pairs = range(0, lanes.width or 0, 2 * _SIDE)
        firsts = [pair + far + pick for pair in pairs for far in (0, half) for pick in picks]
        lanes = larger(lanes.shuffle(firsts), lanes.shuffle([lane + apart for lane in firsts]))
    return lanes


class _Array(NamedTuple):
    address: Lanes
    kind: ir.Type


class _Arrays:
    """One on the stack for each value in a nest of dicts and tuples. The first write shows what those are."""

    def __init__(self, team: Team, size: int) -> None:
        self.team, self.size = team, size
        self.arrays: list[_Array] = []
        self.nesting: Any = None

    def write(self, index: Lanes, nest: Any) -> None:
        values, self.nesting = pytree.tree_flatten(nest)
        self.arrays = self.arrays or [self._allocate(value.type) for value in values]
        for array, value in zip(self.arrays, values, strict=True):
            self.team.write(array.address + index * _BYTES, value, align=_BYTES)

    def read(self, index: Lanes, width: int | None) -> Any:
        values = [
            self.team.read(address + index * _BYTES, ir.VectorType(kind, width) if width else kind, align=_BYTES)
            for address, kind in self.arrays
        ]
        return pytree.tree_unflatten(values, self.nesting)

    def _allocate(self, kind: ir.Type) -> _Array:
        builder = self.team.builder
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            memory = builder.alloca(ir.ArrayType(kind, self.size))
            memory.align = 64  # a line of the cache
            return _Array(Lanes(builder, builder.ptrtoint(memory, I64)), kind)
