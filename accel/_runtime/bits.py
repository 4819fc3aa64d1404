"""Masks at one bit per element."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.elementwise import WORDS, flat
from .._lanes.values import Number
from .._rules import arithmetic
from .layout import Dims, Layout


class Bits(NamedTuple):
    """A packed mask. Its strides count bits."""

    words: Tensor
    shape: Dims
    strides: Dims

    def unpack(self) -> Tensor:
        mask = Layout(self.shape, self.strides, torch.bool, self.words.device).empty()
        _copy(1, mask.numel(), mask, self.words)
        return mask


def empty_words(count: int, device: torch.device) -> Tensor:
    return torch.empty((count + 31) >> 5, dtype=WORDS, device=device)


def _nonzero(x: Number) -> Number:
    return x != 0


_copy = flat(arithmetic.copy)
_test = flat(_nonzero)


def pack(mask: Tensor) -> Bits:
    """Where a dense tensor is not zero, in the order of its memory."""
    words = empty_words(mask.numel(), mask.device)
    (_copy if mask.dtype == torch.bool else _test)(1, mask.numel(), words, mask)
    return Bits(words, mask.shape, mask.stride())
