"""Declaring a kernel, and the spec of one compiled variant of it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._host.launch import Launcher

# Columns in one item. Long enough to hide the item's set-up, short enough to fill a GPU with a million elements.
SPAN = 1024
WARP, BLOCK = 32, 256  # threads on CUDA
PER_SCALE = 32  # columns in a block that shares a scale: one vector on the CPU, and a few threads on CUDA


@dataclass(frozen=True)
class Kernel:
    body: Callable[..., None]  # body(team, *statics, *arguments)
    statics: tuple[Any, ...]  # compile-time parameters: numbers, strings, dtypes, functions and tuples of them
    cooperative: bool = True  # its lanes exchange bits or sums, so on CUDA several threads share an item
    cuda_team: int = WARP  # those threads: a warp, or for sums alone a block
    whole_rows: bool = False  # an item is a row, however long
    one_row: bool = False  # the grid has one row, which saves a division
    grain: int = 32768  # the smallest grid that is worth waking threads for; torch's figure
    # From this grid on, threads take work as they fall idle. Not for fresh outputs: it slowed a 32M ReLU by a tenth.
    on_demand_from: int = 2**63 - 1
    cpu_lanes: int = 32  # one word of a mask
    cuda_lanes: int | None = None  # by default, as many as fill 16 bytes
    dtype: torch.dtype | None = None  # that of the data, if the arguments do not show it


@dataclass(frozen=True)
class KernelSpec:
    kernel: Kernel
    types: tuple[object, ...]  # of the arguments: a tensor's dtype, int, float or NoneType
    single: bool  # computes in float32
    lanes: int  # elements that one thread has in flight
    threads: int  # threads in a team
    span: int  # columns in an item; 0 for whole rows

    @classmethod
    def of(cls, kernel: Kernel, arguments: Sequence[object], cuda: bool) -> "KernelSpec":
        types = tuple(arg.dtype if isinstance(arg, torch.Tensor) else type(arg) for arg in arguments)
        reals = [kind for kind in (*types, kernel.dtype) if isinstance(kind, torch.dtype) and kind.is_floating_point]
        lanes, threads, span = kernel.cpu_lanes, 1, SPAN
        if cuda:
            lanes = kernel.cuda_lanes or 16 // min((kind.itemsize for kind in reals), default=1)
            threads, span = (kernel.cuda_team, SPAN) if kernel.cooperative else (1, lanes)
        return cls(kernel, types, torch.float64 not in reals, lanes, threads, 0 if kernel.whole_rows else span)

    @property
    def slot_count(self) -> int:
        return 3 + len(self.types)  # items, pieces of a row and columns come first


def kernel(**traits: Any) -> Callable[[Callable[..., None]], Callable[..., Launcher]]:
    """Turns a body into `body(*statics)(rows, columns, *arguments)`. Nothing compiles before that second call.

    Statics may be given by name, and left out where the body has a default. Other keywords replace `traits`.
    """

    def declare(body: Callable[..., None]) -> Callable[..., Launcher]:
        _, *parameters = inspect.signature(body).parameters.values()

        @functools.wraps(body)
        @functools.cache
        def specialise(*given: object, **named: Any) -> Launcher:
            statics = list(given)
            for parameter in parameters[len(given) :]:
                if (value := named.pop(parameter.name, parameter.default)) is parameter.empty:
                    break
                statics.append(value)
            return _launcher(Kernel(body, tuple(statics), **traits | named))

        return specialise

    return declare


_launcher = functools.cache(Launcher)  # so that all spellings of a kernel share its compiled variants
