"""Smooth elementwise ops, and their gradients. They take torch tensors too, which gives double backward."""

from .._lanes.values import Number, fma, where
from .exponentials import exp, log1p, sigmoid


def softplus(x: Number, beta: Number, threshold: Number) -> Number:
    scaled = x * beta
    return where(scaled > threshold, x, (where(scaled > 0, scaled, 0) + log1p(exp(-abs(scaled)))) * (1 / beta))


def softplus_backward(grad: Number, x: Number, beta: Number, threshold: Number) -> Number:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


def silu(x: Number) -> Number:
    return x * sigmoid(x)


def swiglu(gate: Number, up: Number) -> Number:
    return silu(gate) * up


def swiglu_backward(grad: Number, gate: Number, up: Number) -> tuple[Number, Number]:
    share = sigmoid(gate)
    return grad * up * share * fma(gate, 1 - share, 1), grad * (gate * share)


def addcmul(x: Number, first: Number, second: Number, value: Number) -> Number:
    return fma(value * first, second, x)


def addcmul_backward(grad: Number, first: Number, second: Number, value: Number) -> tuple[Number, Number]:
    """A factor is None if the other's gradient is not wanted."""
    return None if second is None else grad * (second * value), None if first is None else grad * (first * value)
