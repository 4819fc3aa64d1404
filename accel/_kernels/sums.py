"""The sum of any number of tensors."""

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import Lanes


@kernel(one_row=True, grain=8192, cpu_lanes=64)
def add_n(team: Team, output: Pointer, addresses: Pointer, count: Lanes) -> None:
    """`addresses` lists the output, and then the `count` terms."""
    for tile in team.tiles():
        total = Variable(tile.load(Pointer(team, addresses[1], output.dtype)))
        for index in team.range(2, count + 1):
            total.value += tile.load(Pointer(team, addresses[index], output.dtype))
        tile.store(output, total.value)
