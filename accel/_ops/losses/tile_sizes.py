"""How large tiles are."""

from typing import NamedTuple

import torch

from ..._host.launch import backends


class _TileLimits(NamedTuple):
    elements: int  # in a tile
    lowest_block: int  # in rows
    highest_block: int


# On two cores, tiles four times as large gain under 5%. Blocks of 256, 128 and 64 rows slow the product by 1.1, 1.25
# and 1.5 times. The figures for a GPU are a guess, large enough to hide the launches.
_ON_HOST, _ON_GPU = _TileLimits(1 << 19, 32, 256), _TileLimits(1 << 26, 128, 2048)
_FEWEST_COLUMNS = 256
_ALIGNMENT = 32  # of a tile's first column, for vector loads and tensor cores

# So that what is alive at once is a small part of a small matrix too. A long expression has more tiles alive.
_BLOCKS, FEW_TILES, MANY_TILES = 8, 16, 64


def _limits(device: torch.device) -> _TileLimits:
    return _ON_HOST if backends[-1 if device.type == "cpu" else device.index].on_host else _ON_GPU


def columns_in_a_tile(height: int, width: int, fewest_tiles: int, device: torch.device) -> int:
    """For tiles of this height, which are cut from so many columns."""
    fitting = max(_limits(device).elements // height, _FEWEST_COLUMNS)
    return max(min(fitting, width // fewest_tiles) // _ALIGNMENT, 1) * _ALIGNMENT


def grid(count: int, width: int, device: torch.device) -> tuple[int, int]:
    """For a matrix of this size: the height of its blocks, and the width of their tiles."""
    limits = _limits(device)
    height = min(max(-(-count // _BLOCKS), limits.lowest_block), limits.highest_block, max(count, 1))
    return height, columns_in_a_tile(height, count * width // height, MANY_TILES, device)


def has_high_blocks(count: int, device: torch.device) -> bool:
    """Whether three products by blocks of rows take less time than four of all rows at once."""
    return count // _BLOCKS >= 4 * _limits(device).lowest_block


def ranges(width: int, step: int, window: int) -> list[slice]:
    """Each `step` wide at most, and within one window."""
    windows = [(start, min(start + window, width)) for start in range(0, width, window)]
    return [slice(start, min(start + step, end)) for first, end in windows for start in range(first, end, step)]
