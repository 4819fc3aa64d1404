"""Runs a rule over operands of any strides."""

from collections.abc import Sequence

from torch import Tensor

from .._kernels.elementwise import strided
from .._lanes.values import Rule
from .bits import Bits
from .layout import Geometry, walk

Operand = Tensor | Bits | float | None


def run(rule: Rule, outputs: Sequence[Tensor | None], *inputs: Operand) -> None:
    """Writes `rule(*inputs)` to the outputs that are not None. They share a shape, which the inputs broadcast to."""
    args: list[Tensor | float | None] = []
    geometries: list[Geometry] = []
    for operand in (*outputs, *inputs):
        if isinstance(operand, Bits):
            geometries.append((operand.shape, operand.strides))
            operand = operand.words
        elif isinstance(operand, Tensor):
            geometries.append((operand.shape, operand.stride()))
        args.append(operand)
    way = walk(tuple(geometries))
    strided(rule, len(outputs), way.dims, way.steps)(way.rows, way.columns, *args, *way.numbers)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the type that a kernel would compute in, for running a rule with torch's ops."""
    return tensor.float() if tensor.dtype.itemsize == 2 else tensor
