"""Smooth elementwise ops, and their gradients. They take torch tensors too, which gives double backward."""

from .._lanes.values import Value, fma, where
from .exponentials import exp, log1p, sigmoid


def softplus(x: Value, beta: Value, threshold: Value) -> Value:
    scaled = x * beta
    return where(scaled > threshold, x, (where(scaled > 0, scaled, 0) + log1p(exp(-abs(scaled)))) * (1 / beta))


def softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def swiglu(gate: Value, up: Value) -> Value:
    return silu(gate) * up


def swiglu_backward(grad: Value, gate: Value, up: Value) -> tuple[Value, Value]:
    share = sigmoid(gate)
    return grad * up * share * fma(gate, 1 - share, 1), grad * (gate * share)


def addcmul(x: Value, first: Value, second: Value, value: Value) -> Value:
    return fma(value * first, second, x)


def addcmul_backward(grad: Value, first: Value, second: Value, value: Value) -> tuple[Value, Value]:
    """A factor is None if the other's gradient is not wanted."""
    return None if second is None else grad * (second * value), None if first is None else grad * (first * value)
