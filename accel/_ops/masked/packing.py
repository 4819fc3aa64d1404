"""Packed masks, for users."""

import math
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..._runtime import gate
from ..._runtime.bits import Bits, empty_words, pack


def pack_bits(mask: Tensor) -> Tensor:
    """Packs a mask, in its logical order, into a 1-d uint8 tensor: eight elements to a byte, lowest bit first.

    The bytes are those of `numpy.packbits(mask, bitorder="little")`. Any element that is not zero counts as set.

    >>> accel.pack_bits(torch.tensor([True, False, True]))
    tensor([5], dtype=torch.uint8)
    """
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {mask!r}")
    mask = (mask if mask.layout == torch.strided else mask.to_dense()).bool().contiguous()
    if gate.serves_any_dtype(mask):
        return pack(mask).words.view(torch.uint8).resize_((mask.numel() + 7) // 8)
    padded = torch.nn.functional.pad(mask.flatten().to(torch.uint8), (0, -mask.numel() % 8))
    return (padded.view(-1, 8) << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(1, dtype=torch.uint8)


def _sizes(shape: Sequence[int] | int) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an int or a sequence of ints, not {shape!r}") from None


def unpack_bits(packed: Tensor, shape: Sequence[int] | int) -> Tensor:
    """The bool tensor of `shape` that `pack_bits` packed.

    >>> accel.unpack_bits(torch.tensor([5], dtype=torch.uint8), (3,))
    tensor([ True, False,  True])
    """
    if not isinstance(packed, Tensor) or packed.dtype != torch.uint8:
        raise TypeError(f"packed must be a uint8 tensor, not {getattr(packed, 'dtype', packed)!r}")
    shape = _sizes(shape)
    count = math.prod(shape)
    if any(size < 0 for size in shape) or packed.numel() != (count + 7) // 8:
        raise ValueError(f"shape {shape} does not fit the {packed.numel()} bytes of packed")
    if not gate.serves_any_dtype(packed):
        shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
        return (packed.reshape(-1, 1) >> shifts & 1).flatten()[:count].bool().view(shape)
    words = empty_words(count, packed.device)  # kernels read whole, aligned words
    words.view(torch.uint8)[: packed.numel()] = packed.flatten()
    return Bits(words, (count,), (1,)).unpack().view(shape)
