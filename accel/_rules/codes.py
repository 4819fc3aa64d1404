"""Numbers in 8 bits each, for a kernel's values and for tensors alike. docs/how-it-works.md gives the reasons.

Codes and scales are 32-bit integers here. A scale is the 16 bits of a bfloat16, and serves one block. Rounding adds
noise and then cuts, so on average it changes nothing, however small the change that it has to keep.
"""

import math
from collections.abc import Callable

import torch

from .._lanes.values import Number, bits_of, from_bits, larger, single, truncated, where

Largest = Callable[[Number], Number]  # of the integers in each block, none of which is negative
Noise = Callable[[Number], Number]  # for each element, an integer from 0 to the given 2^n - 1

_SIZE, _SIGN, _INFINITY = 0x7FFFFFFF, -0x80000000, 0x7F800000  # of a float32's bits
_OCTAVE = 1 << 23

# Squares. A float32's bits are nearly its logarithm, so a code counts equal steps of those bits: from just below the
# smallest square of its block, in steps of 2^shift that are as fine as lets 255 of them reach the largest.

_LARGEST_SQUARE = 2.0**112  # below it, steps of an octave cover any block
_FINEST_SHIFT = 16
_SHIFT_BITS = 7  # the mask of the scale's last bits, which hold the shift


def fits_as_square(value: Number) -> Number:
    return single(value) < _LARGEST_SQUARE


def encode_squares(values: Number, largest: Largest, noise: Noise) -> tuple[Number, Number]:
    """Codes from 0 to 255, and scales. Code 0 is zero, and also stands for what does not fit, such as NaN."""
    bits = where(fits_as_square(values), bits_of(values), 0)
    high, low = largest(bits), -largest(-bits & _SIZE) & _SIZE  # the lowest but for zeros
    span = single(high - low) * (17 / 16)  # with room for the steps below `low`
    shift = larger((bits_of(span) >> 23) - (127 + 7), _FINEST_SHIFT)
    step = 1 << shift
    base = larger(low - step, 0) & -step & ~(_SHIFT_BITS << 16)
    codes = larger(bits + noise(step - 1) - base, 0) >> shift
    return codes, base >> 16 | shift - _FINEST_SHIFT


def decode_squares(codes: Number, scales: Number) -> Number:
    base, shift = (scales & ~_SHIFT_BITS) << 16, (scales & _SHIFT_BITS) + _FINEST_SHIFT
    return from_bits(where(codes == 0, 0, base + (codes << shift)))


def rough_root(square: Number) -> Number:
    """Within 6% of the square root, and never zero."""
    return from_bits((bits_of(square) >> 1) + 127 * _OCTAVE // 2)


# Signed numbers: a code times its scale.

_SMALLEST_SCALE = 127 - 110 << 7  # 2^-110, so that 2^16 over it is finite


def encode_signed(values: Number, largest: Largest, noise: Noise) -> tuple[Number, Number]:
    """Codes from -127 to 127, in their last 8 bits, and scales. What is not finite becomes zero."""
    size = bits_of(values) & _SIZE
    is_finite = size < _INFINITY
    top = from_bits(largest(where(is_finite, size, 0)))
    scales = larger(bits_of(top * (1 / 126.99)) + 0xFFFF >> 16, _SMALLEST_SCALE)
    in_65536ths = truncated(where(is_finite, single(values), 0) * (65536 / from_bits(scales << 16)))
    return in_65536ths + noise(0xFFFF) >> 16, scales


def decode_signed(codes: Number, scales: Number) -> Number:
    return single(codes) * from_bits(scales << 16)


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
