"""Kernels over a chunk table, which describes any number of tensors. Its rows are laid out in `pyx/tables.pyx`."""

from collections.abc import Iterator
from typing import Any

import torch

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile, Variable
from .._lanes.values import Lanes, fma, smaller, where
from .._rules import sgd as rules

# Elements in a chunk: enough to hide the bisection, and few enough that ResNet-50's weights fill a large GPU.
CHUNK = 2048


def chunk_of(
    team: Team, table: Pointer, rows: Lanes, dtypes: tuple[torch.dtype, ...], size: int
) -> tuple[list[Pointer], Iterator[Tile]]:
    """The tensors that this team's chunk belongs to, and its tiles."""
    width = 2 + len(dtypes)
    low, count = Variable(team.integer(0)), Variable(rows)
    for _ in team.repeat(lambda: count.value > 1):
        half = count.value >> 1
        low.value = where(table[(low.value + half) * width] <= team.row, low.value + half, low.value)
        count.value -= half
    row = table + low.value * width
    first = (team.row - row[0]) * size
    tensors = [Pointer(team, row[2 + column], dtype) for column, dtype in enumerate(dtypes)]
    return tensors, team.tiles(first, smaller(first + size, row[1]))


def _number(source: Any) -> Any:
    """A setting that may live on the device."""
    return source[0] if isinstance(source, Pointer) else source


# The pool may have gone to sleep while the table was built. At 256,000 elements, waking it gains a tenth of the step.
# Beyond the caches no thread has a share of its own to find there, and work on demand gains 2% on ResNet-50.
@kernel(whole_rows=True, grain=1 << 17, on_demand_from=1 << 22)
def sgd(
    team: Team, options: rules.Options, dtypes: tuple[torch.dtype, ...], has_buffer: bool, has_master: bool,
    table: Pointer, rows: Lanes, first: Any, grad_scale: Any, found_inf: Any, *settings: Any,
) -> None:  # fmt: skip
    """The columns are parameters, gradients, momentum buffers if any, and master weights if any."""
    with team.when(team.integer(0) == 0 if found_inf is None else found_inf[0] == 0):
        (params, grads, *state), tiles = chunk_of(team, table, rows, dtypes, CHUNK)
        is_first, scale, (lr, *numbers) = _number(first) != 0, _number(grad_scale), map(_number, settings)
        for tile in tiles:
            param, grad = tile.load(params), tile.load(grads)
            buffer = tile.load(state[0]) if has_buffer else None
            if has_master:
                param = rules.precise(param, tile.load(state[-1]), params.dtype)
            if scale is not None:
                grad = grad / scale
                tile.store(grads, grad)
            direction, buffer = rules.direction(options, param, grad, buffer, is_first, *numbers)
            param = fma(direction, -lr, param)
            tile.store(params, param)
            if has_buffer:
                tile.store(state[0], buffer)
            if has_master:
                tile.store(state[-1], param)
