"""The walk over a chunk table, which describes any number of tensors. Its rows are laid out in `_host/tables.pyx`."""

import torch

from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import Lanes, smaller, where

# Elements in a chunk: enough to hide the bisection, and few enough that ResNet-50's weights fill a large GPU.
CHUNK = 2048
HEADER = 2  # words in a row before its addresses


def chunk_of(
    team: Team, table: Pointer, rows: Lanes, dtypes: tuple[torch.dtype, ...], size: int
) -> tuple[list[Pointer], Lanes, Lanes]:
    """The tensors that this team's chunk belongs to, its first element in them, and its end."""
    width = HEADER + len(dtypes)
    low, count = Variable(team.integer(0)), Variable(rows)
    for _ in team.repeat(lambda: count.value > 1):
        half = count.value >> 1
        low.value = where(table[(low.value + half) * width] <= team.row, low.value + half, low.value)
        count.value -= half
    row = table + low.value * width
    first = (team.row - row[0]) * size
    tensors = [Pointer(team, row[HEADER + column], dtype) for column, dtype in enumerate(dtypes)]
    return tensors, first, smaller(first + size, row[1])
