"""Max-pool that keeps each winner's place in its window, in a few bits, and not its input.

Kernels pool over the common windows. Over all others torch does, and only the packing of the places is ours.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._host.launch import Launcher
from ..._kernels import places as packing
from ..._kernels import pooling as kernels
from ..._kernels.elementwise import WORDS
from ..._kernels.places import PooledDim
from ..._kernels.pooling import Window
from ..._runtime import autocast, gate, links
from ..._runtime.layout import Dims, Layout, strides_in_order
from ..._runtime.scalars import plain

Sizes = int | Sequence[int]
Twin = Callable[..., Any]

# Each is compiled for itself, so they must be few. All dims of a call have the same one, or are not pooled at all.
# Beyond a stride of 2 the kernels lose to torch.
_COMMON = {Window(2, 2, 0), Window(3, 2, 0), Window(3, 2, 1), Window(3, 1, 1), Window(5, 1, 2)}
_NOT_POOLED = Window(1, 1, 0)
# With fewer outputs in a row, lanes idle: at one a row, the kernels take 4 to 15 times torch's time.
_FEWEST_COLUMNS = 6
# Channels that come last must fill whole vectors: with 24 the kernels take twice torch's time.
_CHANNEL_LANES = 16


class PoolingArguments(NamedTuple):
    """torch's arguments, in their order, with an entry for each pooled dim."""

    window: Dims
    stride: Dims
    padding: Dims
    dilation: Dims
    ceil_mode: bool


@dataclass(frozen=True)
class Pooling:
    """One call's geometry."""

    input: Layout
    output: Layout
    channels_last: bool
    settings: PoolingArguments
    axes: tuple[PooledDim, ...]

    @functools.cached_property
    def bits(self) -> int:
        return max(1, (math.prod(self.settings.window) - 1).bit_length())

    @functools.cached_property
    def windows(self) -> tuple[Window, ...] | None:
        """None where torch pools."""
        windows = tuple(Window(axis.window, axis.stride, axis.padding) for axis in self.axes)
        kinds = set(windows) - {_NOT_POOLED}
        common = len(kinds) == 1 and kinds <= _COMMON and max(self.settings.dilation) == 1
        shape = self.output.shape
        fills_lanes = shape[1] % _CHANNEL_LANES == 0 if self.channels_last else shape[-1] >= _FEWEST_COLUMNS
        return windows if common and fills_lanes else None

    def launch(self, kernel: Callable[..., Launcher], over: Layout, inputs_per_column: int, *tensors: Tensor) -> None:
        if self.channels_last:
            width = columns = over.shape[1]
        else:
            width, columns = over.shape[-1], -(-over.shape[-1] // inputs_per_column)
        # On CUDA, neighbouring threads then read neighbouring elements.
        launch = kernel(self.windows, self.channels_last, cuda_lanes=None if self.channels_last else 1)
        sizes = *(axis.size for axis in self.axes), *(axis.pooled for axis in self.axes)
        launch(math.prod(over.shape) // width, columns, *tensors, *sizes)

    def pack(self, winners: Tensor) -> Tensor:
        """From places, as uint8, or from torch's indices, as int64."""
        planes = torch.empty((self.bits, (winners.numel() + 31) >> 5), dtype=WORDS, device=winners.device)
        self._convert(packing.pack, winners, planes, winners)
        return planes

    def unpack(self, planes: Tensor, dtype: torch.dtype) -> Tensor:
        with _torch.outside_transforms():
            winners = self.output.empty(dtype)
            self._convert(packing.unpack, winners, winners, planes.contiguous())
        return winners

    def _convert(self, kernel: Callable[..., Launcher], winners: Tensor, target: Tensor, source: Tensor) -> None:
        if winners.dtype == torch.uint8:
            kernel(dims=0)(1, winners.numel(), target, source, self.bits)
            return
        inner = self.output.shape[1] if self.channels_last else 1
        numbers = (number for axis in self.axes for number in axis)
        kernel(dims=len(self.axes), cuda_lanes=2)(1, winners.numel(), target, source, self.bits, inner, *numbers)


class _Pooled(NamedTuple):
    """A finished forward. The indices are made outside the Function, so that its node has torch's one output."""

    output: Tensor
    planes: Tensor
    indices: Tensor | None


def _pool(twin: Twin, input: Tensor, pooling: Pooling, return_indices: bool) -> _Pooled:
    if pooling.windows is None:
        output, indices = twin(input, *pooling.settings[:-1], ceil_mode=pooling.settings.ceil_mode, return_indices=True)
        planes = pooling.pack(pooling.output._replace(dtype=torch.int64).holding(indices))
        # In one dim it is a view, which nobody could then write to.
        return _Pooled(output.detach(), planes, indices if return_indices else None)
    output, places = pooling.output.empty(), pooling.output.empty(torch.uint8)
    pooling.launch(kernels.max_pool, pooling.output, 1, output, places, pooling.input.holding(input))
    planes = pooling.pack(places)
    return _Pooled(output, planes, pooling.unpack(planes, torch.int64) if return_indices else None)


class _PoolingCall(NamedTuple):
    pooling: Pooling
    link: Tensor  # through which a double backward gives the input zeros


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, pooled: _Pooled, call: _PoolingCall) -> Tensor:
        ctx.save_for_backward(pooled.planes)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return pooled.output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        (planes,), (pooling, link) = ctx.saved_tensors, ctx.call
        if grad is None:
            return None, None, None
        if not gate.serves_backward(grad):
            return links.tied(_spread(pooling, grad, pooling.unpack(planes, torch.int64)), link), None, None
        result = pooling.input.empty()
        if pooling.windows is None:
            _scatter(pooling.settings, result, grad, pooling.unpack(planes, torch.int64))
        else:
            tensors = result, pooling.output.holding(grad), pooling.unpack(planes, torch.uint8)
            pooling.launch(kernels.max_pool_backward, pooling.input, pooling.settings.stride[-1], *tensors)
        return result, None, None


_record = _torch.direct_apply(MaxPool)


def _scatter(settings: PoolingArguments, result: Tensor, grad: Tensor, indices: Tensor) -> None:
    """torch's own backward. It reads only the layout of the input, so the result stands in for that."""
    if len(settings.window) == 1:
        flat = PoolingArguments(
            (1, *settings.window),
            (1, *settings.stride),
            (0, *settings.padding),
            (1, *settings.dilation),
            settings.ceil_mode,
        )
        return _scatter(flat, result.unsqueeze(-2), grad.unsqueeze(-2), indices.unsqueeze(-2))
    backward = getattr(torch.ops.aten, f"max_pool{len(settings.window)}d_with_indices_backward")
    backward.grad_input(grad, result, *settings, indices, grad_input=result)


def _spread(pooling: Pooling, grad: Tensor, indices: Tensor) -> Tensor:
    """The same for a gradient of any kind, and differentiable."""
    shape, dims = pooling.input.shape, len(pooling.axes)
    grad, indices = (each.reshape(*shape[:-dims], -1) for each in (grad, indices))
    zeros = grad.new_zeros((*shape[:-dims], math.prod(shape[-dims:])))
    return zeros.scatter_add(-1, indices.clamp_min(0), torch.where(indices < 0, 0, grad)).view(shape)


def _per_dim(sizes: object, dims: int) -> Dims | None:
    given = tuple(map(plain, sizes if isinstance(sizes, (tuple, list)) else (sizes,)))
    valid = len(given) in (1, dims) and all(isinstance(size, int) and not isinstance(size, bool) for size in given)
    return given * (dims // len(given)) if valid else None


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Dims, dtype: torch.dtype, device: torch.device, channels_last: bool, settings: PoolingArguments
) -> Pooling | None:
    """None for arguments that torch should judge, and for sizes that the kernels cannot count."""
    dims, axes = len(settings.window), []
    for size, width, step, pad, gap in zip(shape[-dims:], *settings[:-1], strict=True):
        if min(width, step, gap) < 1 or not 0 <= pad <= width // 2 or max(size + 2 * pad, step, gap) >= packing.LIMIT:
            return None
        count = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1 if settings.ceil_mode else 0)) // step + 1
        count -= settings.ceil_mode and (count - 1) * step >= size + pad
        axes.append(PooledDim(size, count, width, step, pad, gap))
    pooled = [axis.pooled for axis in axes]
    counts = (
        math.prod(settings.window),
        math.prod(shape[-dims:]),
        math.prod(pooled) * (shape[1] if channels_last else 1),
    )
    if min(pooled) < 1 or max(counts) >= packing.LIMIT:
        return None
    order = (1, *range(len(shape) - 1, 1, -1), 0) if channels_last else range(len(shape))[::-1]
    before, after = (
        Layout(each, strides_in_order(each, order), dtype, device) for each in (shape, (*shape[:-dims], *pooled))
    )
    return Pooling(before, after, channels_last, settings, tuple(axes))


def _pooling_of(input: Tensor, dims: int, ceil_mode: object, *arguments: object) -> Pooling | None:
    window, stride, padding, dilation = (_per_dim(argument, dims) for argument in arguments)
    if not (window and stride and padding and dilation and isinstance(ceil_mode, bool)) or input.dim() - dims not in (
        1,
        2,
    ):
        return None
    as_image = input.unsqueeze(2) if dims == 1 else input
    channels_last = input.dim() == dims + 2 and _torch.memory_format_of(as_image) != torch.contiguous_format
    settings = PoolingArguments(window, stride, padding, dilation, ceil_mode)
    return _plan(tuple(input.shape), input.dtype, input.device, channels_last, settings)


def _pool_in_three_dims(sample: Tensor) -> Tensor:
    return TF.max_pool3d(sample, 2)


def _max_pool(
    twin: Twin, dims: int, input: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes,
    ceil_mode: bool, return_indices: bool,
) -> Any:  # fmt: skip
    if gate.saves(input):
        steps = kernel_size if stride is None or (isinstance(stride, (tuple, list)) and not stride) else stride
        values = input.detach()
        pooling = _pooling_of(values, dims, ceil_mode, kernel_size, steps, padding, dilation)
        if pooling is not None:
            if dims == 3 and autocast.widens(_pool_in_three_dims, input):
                return _max_pool(
                    twin, dims, input.float(), kernel_size, stride, padding, dilation, ceil_mode, return_indices
                )
            pooled = _pool(twin, values, pooling, return_indices)
            output = _record(input, pooled, _PoolingCall(pooling, links.empty(input)))
            return (output, pooled.indices) if return_indices else output
    return twin(input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)


def max_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over one dim. Keeps ceil(log2(window)) bits per output. See `max_pool2d`."""
    return _max_pool(TF.max_pool1d, 1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over two dims. Keeps 2 bits per output for a 2x2 window, and 4 for 3x3.

    It takes the first of a tie, in every layout, and the last NaN.

    The kernels serve an undilated (window, stride, padding) of (2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1) or (5, 1, 2),
    with 6 or more outputs in a row or, with channels last, a multiple of 16 channels. torch computes the others, and
    accel still keeps only the bits. From 2^30 elements in one image, the call is torch's.
    """
    return _max_pool(TF.max_pool2d, 2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over three dims. Keeps ceil(log2(elements in the window)) bits per output. See `max_pool2d`."""
    return _max_pool(TF.max_pool3d, 3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
