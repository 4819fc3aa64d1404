"""Max-pool that keeps each winner's place in its window, in a few bits, and not its input."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._kernels import pooling as kernels
from ..._kernels.elementwise import flat
from ..._lanes.team import STORED_AS
from ..._lanes.values import Value
from ..._runtime import gate
from ..._runtime.bits import empty_words
from ..._runtime.layout import Dims, Layout, strides_in_order

Sizes = int | Sequence[int]


class Pooling(NamedTuple):
    """One call's geometry. The last four have an entry for each pooled dim."""

    input: Layout
    output: Layout
    channels_last: bool
    window: Dims
    stride: Dims
    padding: Dims
    dilation: Dims

    @property
    def bits(self) -> int:
        return max(1, (math.prod(self.window) - 1).bit_length())

    def empty_places(self) -> Tensor:
        return self.output.empty(torch.uint8 if self.bits <= 8 else torch.int64)

    def launch(self, kernel: Any, over: Layout, inputs_per_column: int, *tensors: Tensor) -> None:
        dims = len(self.window)
        axes = zip(
            self.input.shape[-dims:], self.output.shape[-dims:], self.window, self.padding, self.dilation, strict=True
        )
        numbers = [number for axis in axes for number in axis]
        if self.channels_last:
            width = columns = over.shape[1]
        else:
            width, columns = over.shape[-1], -(-over.shape[-1] // inputs_per_column)
        # The usual small windows get kernels of their own, whose loops unroll; all others share one for each stride.
        usual = max(self.window) <= 3 and max(self.dilation) == 1
        settings = zip(self.stride, self.window, self.padding, self.dilation, strict=True)
        known = tuple(each if usual else each[:1] for each in settings)
        # On CUDA, neighbouring threads then read neighbouring elements.
        launch = kernel(known, self.channels_last, cuda_lanes=None if self.channels_last else 1)
        launch(math.prod(over.shape) // width, columns, *tensors, *numbers)

    def indices(self, places: Tensor) -> Tensor:
        """torch's indices: each winner's position in its flattened plane."""
        places, indices, step = places.long(), torch.zeros_like(places, dtype=torch.int64), 1
        for dim in range(-1, -len(self.window) - 1, -1):
            starts = torch.arange(places.shape[dim], device=places.device) * self.stride[dim] - self.padding[dim]
            position = starts.view(-1, *[1] * (-dim - 1)) + places % self.window[dim] * self.dilation[dim]
            indices += position.clamp(0, self.input.shape[dim] - 1) * step
            places, step = places // self.window[dim], step * self.input.shape[dim]
        return indices


@functools.cache
def _splitter(bits: int) -> Callable[..., Any]:
    return lambda place: tuple(place >> bit & 1 != 0 for bit in range(bits))


def _join(*bits: Value) -> Value:
    kind = STORED_AS[torch.uint8 if len(bits) <= 8 else torch.int32]
    return sum(bit.to(kind) << position for position, bit in enumerate(bits))


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
        output, places = pooling.output.empty(), pooling.empty_places()
        pooling.launch(kernels.max_pool, pooling.output, 1, output, places, pooling.input.holding(input))
        planes = [empty_words(places.numel(), places.device) for _ in range(pooling.bits)]
        flat(_splitter(pooling.bits), pooling.bits, False, ())(1, places.numel(), *planes, places)
        ctx.save_for_backward(*planes)
        ctx.mark_non_differentiable(places)
        ctx.set_materialize_grads(False)
        ctx.pooling = pooling
        return output, places

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        pooling, planes = ctx.pooling, ctx.saved_tensors
        if grad is None:
            return None, None
        with _torch.outside_transforms():
            places = pooling.empty_places()
            flat(_join, 1, False, ())(1, places.numel(), places, *planes)
        if gate.serves_backward(grad):
            result = pooling.input.empty()
            tensors = result, pooling.output.holding(grad), places
            pooling.launch(kernels.max_pool_backward, pooling.input, pooling.stride[-1], *tensors)
            return result, None
        dims = len(pooling.window)
        leading, plane = pooling.input.shape[:-dims], math.prod(pooling.input.shape[-dims:])
        indices = pooling.indices(places).reshape(*leading, -1)
        spread = grad.new_zeros((*leading, plane)).scatter_add(-1, indices, grad.reshape(*leading, -1))
        return spread.view(pooling.input.shape), None


def _per_dim(sizes: Any, dims: int) -> Dims | None:
    sizes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    valid = len(sizes) in (1, dims) and all(isinstance(size, int) and not isinstance(size, bool) for size in sizes)
    return sizes * (dims // len(sizes)) if valid else None


def _plan(input: Tensor, dims: int, ceil_mode: bool, *arguments: Any) -> Pooling | None:
    """None for arguments that torch should judge."""
    window, stride, padding, dilation = (_per_dim(argument, dims) for argument in arguments)
    if not (window and stride and padding and dilation) or input.dim() - dims not in (1, 2):
        return None
    pooled = []
    for size, width, step, pad, gap in zip(input.shape[-dims:], window, stride, padding, dilation, strict=True):
        if min(width, step, gap) < 1 or not 0 <= pad <= width // 2:
            return None
        count = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1 if ceil_mode else 0)) // step + 1
        pooled.append(count - 1 if ceil_mode and (count - 1) * step >= size + pad else count)
    if min(pooled) < 1:
        return None
    as_image = input.unsqueeze(2) if dims == 1 else input
    channels_last = input.dim() == dims + 2 and _torch.memory_format_of(as_image) != torch.contiguous_format
    order = (1, *range(input.dim() - 1, 1, -1), 0) if channels_last else range(input.dim())[::-1]
    before, after = (
        Layout(shape, strides_in_order(shape, order), input.dtype, input.device)
        for shape in (tuple(input.shape), (*input.shape[:-dims], *pooled))
    )
    return Pooling(before, after, channels_last, window, stride, padding, dilation)


def _max_pool(
    twin: Any, dims: int, input: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes,
    ceil_mode: bool, return_indices: bool,
) -> Any:  # fmt: skip
    if gate.saves(input) or (return_indices and gate.serves(input)):
        steps = kernel_size if stride is None or stride in ((), []) else stride
        pooling = _plan(input, dims, ceil_mode, kernel_size, steps, padding, dilation)
        if pooling is not None:
            if dims == 3 and input.is_cpu and gate.is_autocasting(input):  # which torch pools in float32
                return _max_pool(
                    twin, dims, input.float(), kernel_size, stride, padding, dilation, ceil_mode, return_indices
                )
            output, places = MaxPool.apply(input, pooling)
            return (output, pooling.indices(places)) if return_indices else output
    return twin(input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)


def max_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over one dim. Keeps ceil(log2(window)) bits per output."""
    return _max_pool(TF.max_pool1d, 1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over two dims. Keeps 2 bits per output for a 2x2 window, and 4 for 3x3."""
    return _max_pool(TF.max_pool2d, 2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Max-pool over three dims. Keeps ceil(log2(elements in the window)) bits per output."""
    return _max_pool(TF.max_pool3d, 3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
