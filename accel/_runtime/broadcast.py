"""Runs a rule over operands of any strides."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._host.launch import Launcher
from .._kernels import flattened
from .._kernels.elementwise import WORDS, flat, ordered, strided
from .._lanes.values import Rule
from . import gate
from .bits import Bits
from .layout import Dims, Geometry, Layout, Walk, expanded_strides, strides_in_order, walk

Input = Tensor | Bits | float | None
_RANDOM_LANES = 8  # the elements that one Philox call serves


class Launch(NamedTuple):
    """`launcher(rows, columns, *outputs, *inputs, *numbers)`, where packed bits stand as their words."""

    launcher: Launcher
    rows: int
    columns: int
    numbers: Dims


def run(rule: Rule, outputs: Sequence[Tensor | None], *inputs: Input) -> None:
    """Writes `rule(*inputs)` to the outputs that are not None. They share a shape, which the inputs broadcast to."""
    launch = launch_for(rule, outputs, inputs)
    args = [each.words if isinstance(each, Bits) else each for each in inputs]
    launch.launcher(launch.rows, launch.columns, *outputs, *args, *launch.numbers)


def launch_for(rule: Rule, outputs: Sequence[Tensor | None], inputs: Sequence[Input]) -> Launch:
    """It serves any operands of these shapes and strides."""
    geometries: list[Geometry] = []
    for operand in (*outputs, *inputs):
        if isinstance(operand, Bits):
            geometries.append((operand.shape, operand.strides))
        elif isinstance(operand, Tensor):
            geometries.append((operand.shape, operand.stride()))
    way = walk(tuple(geometries))
    backend = gate.backend_of(next(each for each in outputs if each is not None))
    if not backend.on_host and (launch := _flattened(rule, len(outputs), way)) is not None:
        return launch
    return Launch(strided(rule, len(outputs), way.dims, way.steps), way.rows, way.columns, way.numbers)


@functools.lru_cache(maxsize=1024)
def _flattened(rule: Rule, outputs: int, way: Walk) -> Launch | None:
    """None where an index would not fit its 32 bits."""
    sizes, count = (*way.numbers[: way.dims], way.columns), way.rows * way.columns
    each_strides = [way.numbers[at : at + len(sizes)] for at in range(way.dims, len(way.numbers), len(sizes))]
    offsets = (sum((size - 1) * stride for size, stride in zip(sizes, each, strict=True)) for each in each_strides)
    if not count or max(count, *offsets) >= flattened.LIMIT:
        return None
    in_order = strides_in_order(sizes, range(len(sizes))[::-1])
    steps = tuple(None if strides == in_order else step for strides, step in zip(each_strides, way.steps, strict=True))
    divisors = (number for size in sizes[1:] for number in flattened.Divisor.of(size))
    strides = (stride for each in each_strides if each != in_order for stride in each)
    return Launch(flattened.flattened(rule, outputs, way.dims, steps), 1, count, (*divisors, *strides))


def run_in_order(
    rule: Rule, layout: Layout, outputs: Sequence[Tensor | None], *inputs: Tensor | float, random: bool = False
) -> None:
    """The same without a copy of anything, where int32 tensors are packed bits in the order of `layout`.

    If the rule is `random`, its numbers follow that order too, and the last two inputs are the seed.
    """
    args = *outputs, *inputs
    geometries = tuple(
        (arg.shape, arg.stride()) if isinstance(arg, Tensor) and arg.dtype != WORDS else None for arg in args
    )
    launch, numbers = _in_order(rule, len(outputs), random, (layout.shape, layout.strides), geometries)
    launch(1, math.prod(layout.shape), *args, *numbers)


@functools.cache
def flat_launcher(rule: Rule, outputs: int, random: bool, single: Dims = ()) -> Launcher:
    return flat(rule, outputs, random, single, cuda_lanes=_RANDOM_LANES if random else None)


@functools.lru_cache(maxsize=1024)
def _in_order(
    rule: Rule, outputs: int, random: bool, order: Geometry, geometries: tuple[Geometry | None, ...]
) -> tuple[Launcher, Dims]:
    """The kernel, and the numbers that follow its operands."""
    shape = order[0]
    loose = {
        at: geometry
        for at, geometry in enumerate(geometries)
        if geometry is not None and expanded_strides(geometry, shape) != expanded_strides(order, shape)
    }
    if not any(any(expanded_strides(geometry, shape)) for geometry in loose.values()):
        return flat_launcher(rule, outputs, random, single=tuple(at - outputs for at in loose)), ()
    way = walk((order, *loose.values()))
    steps = dict(zip(loose, way.steps[1:], strict=True))
    sizes, strides = way.numbers[: way.dims], way.numbers[2 * way.dims + 1 :]  # without those of the order itself
    each_step = tuple(map(steps.get, range(len(geometries))))
    launch = ordered(rule, outputs, random, way.dims, each_step, cuda_lanes=_RANDOM_LANES if random else 4)
    return launch, (way.columns, *sizes, *strides)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the type that a kernel would compute in, for running a rule with torch's ops."""
    return tensor.float() if tensor.dtype.itemsize == 2 else tensor
