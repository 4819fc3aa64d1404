"""Exponentials and logarithms as inlined series, since calls into libm do not vectorise. Good to a few ulp."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._lanes.values import F32, F64, Lanes, Number, fma, where

# ln 2 in two parts. The first has nine bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int  # of the Taylor series, for |x| <= ln(2) / 2
    log_terms: int  # of the series of atanh, for |x| <= 0.172


_FORMATS = {F32: _Format(23, 127, 7, 5), F64: _Format(52, 1023, 13, 11)}


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Number:
    total: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _expm1_over_x(x: Lanes) -> Number:
    return _polynomial(x, [1 / math.factorial(k + 1) for k in range(_FORMATS[x.type].exp_terms)])


def exp(x: Number) -> Number:
    if not isinstance(x, Lanes):
        return x.exp()
    fraction_bits, bias, _, _ = _FORMATS[x.type]
    highest = (bias + 2) * math.log(2)
    vanishes = x < -(bias + fraction_bits + 1) * math.log(2)
    # Those lanes compute exp(0) instead: underflowing costs some processors a hundred cycles.
    x = where(vanishes, 0, where(x > highest, highest, x))
    shifter = 1.5 * 2.0**fraction_bits + 2 * bias  # adding it rounds, and leaves n + 2 * bias in the low bits
    shifted = fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    # 2^n in two factors, so that subnormal and infinite results come out by themselves.
    twice_biased = shifted.as_integer() & 0x1FFF
    half = twice_biased >> 1
    first, second = ((exponent << fraction_bits).reinterpret(x.type) for exponent in (half, twice_biased - half))
    return where(vanishes, 0, fma(_expm1_over_x(rest), rest, 1) * first * second)


def expm1(x: Number) -> Number:
    if not isinstance(x, Lanes):
        return x.expm1()
    return where(abs(x) < 0.34, x * _expm1_over_x(x), exp(x) - 1)


def _log(x: Lanes, x_minus_one: Lanes) -> Lanes:
    """For normal, positive, finite x."""
    fraction_bits, bias, _, terms = _FORMATS[x.type]
    biased = (x * math.sqrt(2)).as_integer() >> fraction_bits
    mantissa = (x.as_integer() - (biased - bias << fraction_bits)).reinterpret(x.type)  # in [0.707, 1.415)
    exponent = (biased - bias).to(x.type)
    fraction = where(biased == bias, x_minus_one, mantissa - 1)
    ratio = fraction / fma(fraction, 0.5, 1)  # log(1 + f) = 2 atanh(ratio / 2)
    series = _polynomial(ratio * ratio, [1 / ((2 * k + 1) * 4**k) for k in range(terms)])
    return fma(exponent, math.log(2), ratio * series)


def _with_edges(x: Lanes, result: Lanes) -> Lanes:
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log(x: Number) -> Number:
    """Not for subnormal x."""
    return _with_edges(x, _log(x, x - 1)) if isinstance(x, Lanes) else x.log()


def log1p(x: Number) -> Number:
    return _with_edges(x + 1, _log(x + 1, x)) if isinstance(x, Lanes) else x.log1p()


def sigmoid(x: Number) -> Number:
    if not isinstance(x, Lanes):
        return x.sigmoid()
    small = exp(-abs(x))
    return where(x >= 0, 1, small) / (1 + small)
