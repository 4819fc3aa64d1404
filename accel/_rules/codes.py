"""Numbers in 8 bits each, for a kernel's values and for tensors alike. optim/_packing.py gives the reasons.

Codes and scales are 32-bit integers here. A scale is the 16 bits of a bfloat16, and serves one block. Rounding adds
noise and then cuts, so on average it changes nothing, however small the change that it has to keep.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._lanes.values import Number, bits_of, fma, from_bits, halved, larger, single, smaller, truncated, where

Noise = Callable[[Number], Number]  # for each block, an integer from 0 to the given 2^n - 1

_SIZE, _SIGN = 0x7FFFFFFF, -0x80000000  # of a float32's bits
_OCTAVE = 1 << 23


class Grid(NamedTuple):
    """How one block is rounded in this step. Only its scale is stored."""

    scale: Number
    spacing: Number
    offset: Number


class Squares:
    """Codes from 1 to 255 count equal steps of a float32's bits, which are nearly its logarithm. Code 0 is zero.

    They start just below the smallest square of the block, and the step is the finest 2^shift that reaches the largest.
    The scale is that start, with the shift in its last bits.
    """

    LIMIT = 2.0**112  # below it, steps of an octave cover any block
    _FINEST_SHIFT, _SHIFT_MASK = 16, 7

    @staticmethod
    def measures(values: Number) -> list[Number]:
        """`grid` takes the largest of each of these integers over a block."""
        return [bits_of(values), _SIGN - bits_of(values)]  # the second wraps round, so that zeros do not count

    @classmethod
    def grid(cls, high: Number, minus_low: Number, noise: Noise) -> Grid:
        low = -minus_low & _SIZE
        span = single(high - low) * (17 / 16)  # with room for the steps below `low`
        shift = larger((bits_of(span) >> 23) - (127 + 7), cls._FINEST_SHIFT)
        step = 1 << shift
        start = larger(low - step, 0) & -step & ~(cls._SHIFT_MASK << 16)
        return Grid(start >> 16 | shift - cls._FINEST_SHIFT, shift, noise(step - 1) - start)

    @staticmethod
    def encode(values: Number, grid: Grid) -> Number:
        return _as_byte(halved(bits_of(values) + grid.offset, grid.spacing))

    @classmethod
    def decode(cls, codes: Number, scales: Number) -> Number:
        start, shift = (scales & ~cls._SHIFT_MASK) << 16, (scales & cls._SHIFT_MASK) + cls._FINEST_SHIFT
        bits = start + (codes << shift)
        return from_bits(where(bits > start, bits, 0))  # `codes != 0` compiles to more instructions


class Signed:
    """A code from -127 to 127, times the scale."""

    _SMALLEST_SCALE = _OCTAVE >> 16  # that is not subnormal

    @staticmethod
    def measures(values: Number) -> list[Number]:
        return [bits_of(values) & _SIZE]

    @classmethod
    def grid(cls, top: Number, noise: Noise) -> Grid:
        scale = larger(bits_of(from_bits(top) * (1 / 126.99)) + 0xFFFF >> 16, cls._SMALLEST_SCALE)
        return Grid(scale, 1 / from_bits(scale << 16), fma(single(noise(0xFFFF)), 2.0**-16, 128))

    @staticmethod
    def encode(values: Number, grid: Grid) -> Number:
        """Only its last 8 bits count."""
        return _as_byte(truncated(fma(values, grid.spacing, grid.offset))) ^ 128

    @staticmethod
    def decode(codes: Number, scales: Number) -> Number:
        return single(codes) * from_bits(scales << 16)


def _as_byte(integers: Number) -> Number:
    return smaller(larger(integers, 0), 255)


def over_root(values: Number, squares: Number) -> Number:
    """About values / sqrt(squares) / 2^63.5, by a difference of bits. A division costs time, and a GPU's registers."""
    bits = bits_of(values)
    return from_bits(bits - smaller(bits & _SIZE, bits_of(squares) >> 1))


def times_root(ratios: Number, squares: Number) -> Number:
    """Undoes `over_root` exactly, but that zero becomes 1e-19 of the root."""
    return from_bits(bits_of(ratios) + (bits_of(squares) >> 1))


# Corrections: the 8 bits that follow the last one of a half-type weight, signed so that the weight is the nearest.

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's
_SMALLEST_NORMAL = 2.0**-14  # of float16, below which its spacing stays the same
_FLOAT16_ZERO = (127 - 15) * _OCTAVE


def _rank(value: Number, dtype: torch.dtype) -> Number:
    """Its size as an integer that is 0 at zero, and grows by 2^dropped from one number of `dtype` to the next."""
    size = bits_of(value) & _SIZE
    if dtype == torch.bfloat16:
        return size
    lifted = bits_of(from_bits(size) + _SMALLEST_NORMAL) - _OCTAVE
    return where(size < _FLOAT16_ZERO + _OCTAVE, lifted, size) - _FLOAT16_ZERO


def _at_rank(rank: Number, like: Number, dtype: torch.dtype) -> Number:
    """With the sign of `like`; or else `like` itself, if that is not finite."""
    size = rank
    if dtype == torch.float16:
        lowered = bits_of(from_bits(rank + (_FLOAT16_ZERO + _OCTAVE)) - _SMALLEST_NORMAL)
        size = where(rank < _OCTAVE, lowered, rank + _FLOAT16_ZERO)
    return where(abs(like) < math.inf, from_bits(size | bits_of(like) & _SIGN), like)


def corrected(weight: Number, correction: Number, dtype: torch.dtype) -> Number:
    """The master of a weight that is stored in `dtype`."""
    return _at_rank(larger(_rank(weight, dtype) + (correction << _DROPPED_BITS[dtype] - 8), 0), weight, dtype)


def split_master(master: Number, dtype: torch.dtype, noise: Noise) -> tuple[Number, Number]:
    """The weight, and its correction in the last 8 bits."""
    dropped = _DROPPED_BITS[dtype]
    rank = _rank(master, dtype) + noise((1 << dropped - 8) - 1)
    return _at_rank(rank + (1 << dropped - 1) & -(1 << dropped), master, dtype), rank >> dropped - 8


def correction_between(weight: torch.Tensor, master: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest, for a weight that has to stay as it is."""
    shift = _DROPPED_BITS[dtype] - 8
    return (_rank(master, dtype) - _rank(weight, dtype) + (1 << shift - 1) >> shift).clamp(-128, 127)
