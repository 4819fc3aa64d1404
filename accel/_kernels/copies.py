"""Copies between many tensors and one buffer, bit for bit."""

import torch

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team
from .._lanes.values import Lanes
from .chunks import CHUNK, chunk_of

# What moves at a time where 16 bytes are not aligned. Only the sizes of these types matter.
UNITS = {1: torch.uint8, 2: torch.bfloat16, 4: torch.int32}


@kernel(cooperative=True, whole_rows=True)
def copy(team: Team, unit: int, table: Pointer, rows: Lanes) -> None:
    """The columns of the chunk table are targets and sources."""
    (target, source), first, end = chunk_of(team, table, rows, (UNITS[unit], UNITS[unit]), CHUNK)
    for tile in team.tiles(first, end):
        inside = tile.inside()
        team.store(target + tile.start, 1, inside, team.load(source + tile.start, 1, inside))
