"""Cheap rules that `convert` repeats in backward, rather than keep their results."""

from .._lanes.values import Number, fma, larger, smaller, where


def copy(x: Number) -> Number:
    return x


def product(x: Number, y: Number) -> Number:
    return x * y


def quotient(x: Number, y: Number) -> Number:
    return x / y


def scaled_sum(x: Number, y: Number, alpha: Number) -> Number:
    return fma(y, alpha, x)


def affine(x: Number, scale: Number, shift: Number) -> Number:
    return fma(x, scale, shift)


def hardswish(x: Number) -> Number:
    return x * smaller(6, larger(0, x + 3)) * (1 / 6)


def noise(kept: Number, scale: Number) -> Number:
    return where(kept, scale, 0)


def dropped(x: Number, kept: Number, scale: Number) -> Number:
    return x * noise(kept, scale)  # a product, so that NaN stays NaN
