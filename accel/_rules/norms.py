"""Normalisation for one element; and batch norm with an activation, forward and backward."""

from collections.abc import Callable
from typing import NamedTuple

from .._lanes.values import Value, fma, larger, sqrt, where
from .exponentials import exp, expm1, log1p


def normalise(x: Value, mean: Value, rstd: Value, weight: Value, bias: Value) -> Value:
    """(x - mean) * (rstd * weight) + bias, where `mean`, `weight` and `bias` may each be None."""
    scaled = (x if mean is None else x - mean) * (rstd if weight is None else rstd * weight)
    return scaled if bias is None else scaled + bias


def scale_and_shift(mean: Value, rstd: Value, weight: Value, bias: Value) -> tuple[Value, Value]:
    """`normalise` as x * scale + shift, which reads half as many values for each element."""
    scale = rstd if weight is None else rstd * weight
    return scale, fma(-mean, scale, 0 if bias is None else bias)


def scale_and_shift_by_variance(mean: Value, var: Value, weight: Value, bias: Value, eps: Value) -> tuple[Value, Value]:
    return scale_and_shift(mean, 1 / sqrt(var + eps), weight, bias)


# Terms and folds of the statistics.


def add(total: Value, term: Value) -> Value:
    return total + term


def highest(total: Value, term: Value) -> Value:
    return larger(term, total)


def itself(x: Value) -> tuple[Value]:
    return (x,)


def deviations(x: Value, centre: Value) -> tuple[Value, Value]:
    deviation = x - centre
    return deviation, deviation * deviation


def depth(x: Value, mean: Value, scale: Value, bias: Value) -> tuple[Value]:
    """How far below zero the activation's input lies."""
    return (-normalise(x, mean, scale, None, bias),)


# Batch norm and an activation: normal = (x - mean) * rstd, z = normal * weight + bias, y = activate(z).


class Backward(NamedTuple):
    """Both take (grad, source, centre, spread, scale, bias, param), where scale = rstd * weight.

    If the source is x, centre and spread are mean and rstd. If it is y, they are bias and 1 / weight.
    """

    terms: Callable[..., tuple[Value, Value]]  # of the gradients of bias and weight
    input_grad: Callable[..., Value]  # also takes shift and tilt, the paths through the statistics, or None twice


class Fused(NamedTuple):
    forward: Callable[..., Value]  # (x, mean, scale, bias, param)
    from_input: Backward
    from_output: Backward


def _backward(derive: Callable[..., Value], undo: Callable[..., Value] | None) -> Backward:
    def recover(
        grad: Value, source: Value, centre: Value, spread: Value, scale: Value, bias: Value, param: Value
    ) -> tuple[Value, Value]:
        z = normalise(source, centre, scale, None, bias) if undo is None else undo(source, param)
        return derive(grad, z, param), normalise(source if undo is None else z, centre, spread, None, None)

    def terms(*operands: Value) -> tuple[Value, Value]:
        grad, normal = recover(*operands)
        return grad, grad * normal

    def input_grad(*operands: Value) -> Value:
        grad, normal = recover(*operands[:-2])
        scale, (shift, tilt) = operands[4], operands[-2:]
        return grad * scale if shift is None else grad * scale - shift - normal * tilt

    return Backward(terms, input_grad)


def _fused(activate: Callable[..., Value], derive: Callable[..., Value], undo: Callable[..., Value]) -> Fused:
    def forward(x: Value, mean: Value, scale: Value, bias: Value, param: Value) -> Value:
        return activate(normalise(x, mean, scale, None, bias), param)

    return Fused(forward, _backward(derive, None), _backward(derive, undo))


def _unchanged(value: Value, *_: Value) -> Value:
    return value


def _at_most_zero(x: Value) -> Value:
    """On the side that is not selected, an overflow would put NaN in a double backward."""
    return where(x > 0, 0, x)


ACTIVATIONS = {
    "identity": _fused(_unchanged, _unchanged, _unchanged),
    "leaky_relu": _fused(
        lambda z, slope: where(z > 0, z, z * slope),
        lambda grad, z, slope: where(z > 0, grad, grad * slope),
        lambda y, slope: where(y > 0, y, y * (1 / slope)),
    ),
    "elu": _fused(
        lambda z, alpha: where(z > 0, z, expm1(_at_most_zero(z)) * alpha),
        lambda grad, z, alpha: where(z > 0, grad, grad * alpha * exp(_at_most_zero(z))),
        lambda y, alpha: where(y > 0, y, log1p(_at_most_zero(y * (1 / alpha)))),
    ),
}
