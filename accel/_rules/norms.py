"""Normalisation for one element; and batch norm with an activation, forward and backward."""

from collections.abc import Callable
from typing import NamedTuple

from .._lanes.values import Number, fma, larger, sqrt, where
from .exponentials import exp, expm1, log1p


def normalise(x: Number, mean: Number, rstd: Number, weight: Number, bias: Number) -> Number:
    """(x - mean) * (rstd * weight) + bias, where `mean`, `weight` and `bias` may each be None."""
    scaled = (x if mean is None else x - mean) * (rstd if weight is None else rstd * weight)
    return scaled if bias is None else scaled + bias


def scale_and_shift(mean: Number, rstd: Number, weight: Number, bias: Number) -> tuple[Number, Number]:
    """`normalise` as x * scale + shift, which reads half as many values for each element."""
    scale = rstd if weight is None else rstd * weight
    return scale, fma(-mean, scale, 0 if bias is None else bias)


def scale_and_shift_by_variance(
    mean: Number, var: Number, weight: Number, bias: Number, eps: Number
) -> tuple[Number, Number]:
    return scale_and_shift(mean, 1 / sqrt(var + eps), weight, bias)


# Terms and folds of the statistics.


def add(total: Number, term: Number) -> Number:
    return total + term


def highest(total: Number, term: Number) -> Number:
    return larger(term, total)


def itself(x: Number) -> tuple[Number]:
    return (x,)


def deviations(x: Number, centre: Number) -> tuple[Number, Number]:
    deviation = x - centre
    return deviation, deviation * deviation


def depth(x: Number, mean: Number, scale: Number, bias: Number) -> tuple[Number]:
    """How far below zero the activation's input lies."""
    return (-normalise(x, mean, scale, None, bias),)


# Batch norm and an activation: normal = (x - mean) * rstd, z = normal * weight + bias, y = activate(z).


class Backward(NamedTuple):
    """Both take (grad, source, centre, spread, scale, bias, param), where scale = rstd * weight.

    If the source is x, centre and spread are mean and rstd. If it is y, they are bias and 1 / weight.
    """

    terms: Callable[..., tuple[Number, Number]]  # of the gradients of bias and weight
    input_grad: Callable[..., Number]  # also takes shift and tilt, the paths through the statistics, or None twice


class Fused(NamedTuple):
    forward: Callable[..., Number]  # (x, mean, scale, bias, param)
    from_input: Backward
    from_output: Backward


def _backward(derive: Callable[..., Number], undo: Callable[..., Number] | None) -> Backward:
    def recover(
        grad: Number, source: Number, centre: Number, spread: Number, scale: Number, bias: Number, param: Number
    ) -> tuple[Number, Number]:
        z = normalise(source, centre, scale, None, bias) if undo is None else undo(source, param)
        return derive(grad, z, param), normalise(source if undo is None else z, centre, spread, None, None)

    def terms(*operands: Number) -> tuple[Number, Number]:
        grad, normal = recover(*operands)
        return grad, grad * normal

    def input_grad(*operands: Number) -> Number:
        grad, normal = recover(*operands[:-2])
        scale, (shift, tilt) = operands[4], operands[-2:]
        return grad * scale if shift is None else grad * scale - shift - normal * tilt

    return Backward(terms, input_grad)


def _fused(activate: Callable[..., Number], derive: Callable[..., Number], undo: Callable[..., Number]) -> Fused:
    def forward(x: Number, mean: Number, scale: Number, bias: Number, param: Number) -> Number:
        return activate(normalise(x, mean, scale, None, bias), param)

    return Fused(forward, _backward(derive, None), _backward(derive, undo))


def _unchanged(value: Number, *_: Number) -> Number:
    return value


def _at_most_zero(x: Number) -> Number:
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
