"""An optimizer's kernels, over a chunk table with named columns: a map, a reduction, and the count of steps."""

import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._lanes.kernel import kernel
from .._lanes.team import BlockStages, Pointer, Team, Tile, Variable
from .._lanes.values import I32, Lanes, Number, fma
from .._rules import columns
from .._rules.optimizers import COUNTER, GRAD, OVERFLOW_GUARDS, PARAM, SCALES, StepRule
from .chunks import CHUNK, chunk_of

Dtypes = tuple[tuple[str, torch.dtype], ...]  # the name and the dtype of each column
Setting = Lanes | Pointer  # a number, which may live on the device

# The pool may have gone to sleep while the table was built. At 256,000 elements, waking it gains a tenth of the step.
# Beyond the caches no thread has a share of its own to find there, and work on demand gains 2% on ResNet-50.
_over_chunks = kernel(whole_rows=True, grain=1 << 17, on_demand_from=1 << 22)


def cuda_lanes(dtypes: Dtypes) -> int | None:
    """Packed state takes more registers. A thread has one word of each tensor's codes, or half, to stay within 128."""
    sizes = [dtype.itemsize for _, dtype in dtypes]
    if min(sizes) > 1:
        return None
    return 4 if len(sizes) <= 8 and max(sizes) <= 4 else 2


def _read(setting: Setting | None) -> Any:
    return setting[0] if isinstance(setting, Pointer) else setting


def _unless(team: Team, found_inf: Pointer | None) -> AbstractContextManager[None]:
    return nullcontext() if found_inf is None else team.when(found_inf[0] == 0)


def _named_chunk(team: Team, table: Pointer, rows: Lanes, dtypes: Dtypes) -> tuple[dict[str, Pointer], Lanes, Lanes]:
    kinds = {name: torch.int16 if name.endswith(SCALES) else dtype for name, dtype in dtypes}  # a scale is read as bits
    tensors, first, end = chunk_of(team, table, rows, tuple(kinds.values()), CHUNK)
    return dict(zip(kinds, tensors, strict=True)), first, end


def _load(tile: Tile, name: str, tensor: Pointer) -> Lanes:
    value = tile.load_scale(tensor) if name.endswith(SCALES) else tile.load(tensor)
    return value if value.is_float else value.to(I32)


@_over_chunks
def update(
    team: Team, rule: StepRule, options: object, settings_type: type, squares: tuple[str, ...], dtypes: Dtypes,
    table: Pointer, rows: Lanes, step: Lanes, factor: Setting, grad_scale: Setting | None, found_inf: Pointer | None,
    *numbers: Setting,
) -> None:  # fmt: skip
    """Applies `rule` to gradients that are unscaled, in place, and then multiplied by `factor`.

    `step` serves where the table has no counters. `squares` is explained in `_rules/columns.py`.
    """
    with _unless(team, found_inf):
        tensors, first, end = _named_chunk(team, table, rows, dtypes)
        if COUNTER in tensors:
            step = tensors.pop(COUNTER)[0].to(team.real) + 1
        factor, scale, settings = _read(factor), _read(grad_scale), settings_type(*map(_read, numbers))
        dtype = tensors[PARAM].dtype

        def store(tile: Tile, values: columns.Columns) -> None:
            for name, value in values.items():
                (tile.store_scale if name.endswith(SCALES) else tile.store)(tensors[name], value)

        def step_weights(tile: Tile) -> columns.Columns:
            """Returns the new state."""
            loaded = {name: _load(tile, name, tensor) for name, tensor in tensors.items()}
            param, grad, state = columns.read_param(loaded, dtype), loaded[GRAD], columns.read_state(loaded, squares)
            if scale is not None:
                grad = grad / scale
                tile.store(tensors[GRAD], grad)
            result = rule(options, settings, step, param, grad * factor, **state)
            param = fma(result.direction, -result.rate, result.start)
            store(tile, columns.write_param(param, tensors, dtype, columns.noise_at(step, tile.block())))
            return result.state

        if any(name.endswith(SCALES) for name in tensors):
            stages = BlockStages(
                compute=lambda tile: columns.to_pack(step_weights(tile), squares),
                measure=lambda values: columns.measures_of(values, squares),
                summarise=lambda block, largest: columns.grids_of(largest, squares, columns.noise_at(step, block)),
                finish=lambda tile, values, grids: store(tile, columns.packed(values, grids, squares)),
            )
            team.map_blocks(first, end, CHUNK, stages)
        else:
            for tile in team.tiles(first, end):
                store(tile, step_weights(tile))


@kernel(cooperative=False, whole_rows=True)
def count(team: Team, table: Pointer, found_inf: Pointer | None) -> None:
    """Adds 1 to the counter at the end of each row. It is not part of `update`, whose teams all read the counter."""
    with _unless(team, found_inf):
        counter = Pointer(team, table[(team.row + 1) * team.columns - 1], torch.float32)
        counter[0] += 1


@_over_chunks
def squares(team: Team, dtypes: Dtypes, sums: Pointer, table: Pointer, rows: Lanes, grad_scale: Setting | None) -> None:
    """For each chunk, two sums of the squares of its unscaled gradients, of which one is 0: see `OverflowGuard`."""
    scale, guard = _read(grad_scale), OVERFLOW_GUARDS[sums.dtype]

    def sum_of_squares(shrink: float | None) -> Lanes:
        tensors, first, end = _named_chunk(team, table, rows, dtypes)
        total = Variable(team.full(0))
        for tile in team.tiles(first, end):
            grad = tile.load(tensors[GRAD])
            grad = grad if scale is None else grad / scale
            grad = grad if shrink is None else grad * shrink
            total.value = fma(grad, grad, total.value)
        return team.reduce(total.value, operator.add)

    def store(plain: Number, shrunk: Number) -> None:
        with team.when(team.member() == 0):
            sums[2 * team.row], sums[2 * team.row + 1] = plain, shrunk

    store(plain := sum_of_squares(None), 0.0)
    with team.when(plain > guard.largest):
        store(0.0, sum_of_squares(guard.shrink))
