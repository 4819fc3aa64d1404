"""Packed state through torch's ops. It goes a slice at a time, so that none of it is ever whole in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._lanes.kernel import PER_SCALE
from .._rules import columns
from .._rules.optimizers import SCALES
from .._runtime.layout import order_of
from ._scales import blocks_in
from ._shards import ParamTensors

_ON_CPU, _ELSEWHERE = 1 << 16, 1 << 22  # elements in a slice: within the cache, or worth a launch


def dim_order(tensor: Tensor) -> list[int]:
    """Outermost first. Blocks follow the memory of the codes."""
    return order_of(tensor.stride())[::-1]


class Slice:
    """Some blocks of a parameter's tensors, as matrices with a row for each block."""

    def __init__(self, flat: ParamTensors, first: int, end: int, device: torch.device) -> None:
        self.device = device
        self.blocks = slice(first // PER_SCALE, blocks_in(end))
        self.parts = {
            name: each[self.blocks] if name.endswith(SCALES) else each[first:end] for name, each in flat.items()
        }
        self.parts |= {name: each.view(torch.int16) for name, each in self.parts.items() if name.endswith(SCALES)}

    def read(self, name: str) -> Tensor:
        part = self.parts[name].to(self.device)
        part = part.to(torch.promote_types(part.dtype, torch.float32)) if part.is_floating_point() else part.int()
        return part[:, None] if name.endswith(SCALES) else _in_rows(part)

    def write(self, values: columns.Columns, found_inf: Tensor | None = None) -> None:
        for name, value in values.items():
            part = self.parts[name]
            value = value.flatten()[: len(part)].to(part.dtype)
            part.copy_(value if found_inf is None else torch.where(found_inf != 0, part, value))

    def noise_at(self, step: Tensor) -> columns.Noise:
        blocks = torch.arange(self.blocks.start, self.blocks.stop, device=self.device)
        return columns.noise_at(step, blocks.int()[:, None])

    def packed(self, state: columns.Columns, squares: tuple[str, ...], noise: columns.Noise) -> columns.Columns:
        values = columns.to_pack(state, squares)
        measures = columns.measures_of(values, squares)
        largest = {name: [each.amax(1, keepdim=True) for each in some] for name, some in measures.items()}
        return columns.packed(values, columns.grids_of(largest, squares, noise), squares)


def _in_rows(flat: Tensor) -> Tensor:
    """The last is filled with zeros, as a kernel reads it."""
    missing = -len(flat) % PER_SCALE
    return (torch.nn.functional.pad(flat, (0, missing)) if missing else flat).view(-1, PER_SCALE)


def slices_of(tensors: ParamTensors, order: list[int], device: torch.device) -> Iterator[Slice]:
    """Of plain tensors. Those that get written must be dense, with their dims in this order."""
    flat = {name: (each if name.endswith(SCALES) else each.permute(order)).flatten() for name, each in tensors.items()}
    count, size = max(map(len, flat.values())), _ON_CPU if device.type == "cpu" else _ELSEWHERE
    for first in range(0, count, size):
        yield Slice(flat, first, min(first + size, count), device)
