"""Cheap steps that `convert` repeats in backward, rather than keep their results."""

from .._lanes.values import Value, fma, larger, smaller, where


def copy(x: Value) -> Value:
    return x


def product(x: Value, y: Value) -> Value:
    return x * y


def quotient(x: Value, y: Value) -> Value:
    return x / y


def scaled_sum(x: Value, y: Value, alpha: Value) -> Value:
    return fma(y, alpha, x)


def affine(x: Value, scale: Value, shift: Value) -> Value:
    return fma(x, scale, shift)


def hardswish(x: Value) -> Value:
    return x * smaller(6, larger(0, x + 3)) * (1 / 6)


def noise(kept: Value, scale: Value) -> Value:
    return where(kept, scale, 0)


def dropped(x: Value, kept: Value, scale: Value) -> Value:
    return x * noise(kept, scale)  # a product, so that NaN stays NaN
