"""Piecewise-linear ops: each gives its value, and the bits that are all its backward needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._lanes.values import Number, where
from .arithmetic import dropped


@dataclass(frozen=True, eq=False)
class Masked:
    forward: Callable[..., Any]  # (*operands, *scalars[, uniform]) -> (value, *bits)
    backwards: tuple[Callable[..., Number], ...]  # one per operand: (grad, *bits, *scalars[, uniform]), linear in grad
    bits: int = 1
    random: bool = False  # both ways get the same uniform number in (0, 1)
    narrow_scalars: bool = False  # torch rounds the scalars to a half type before it uses them
    keeps_strides: bool = False  # torch gives the result the input's strides even in dims of size 1
    linked: bool = True  # torch's double backward gives the input a zero gradient rather than none
    continuous: bool = True  # a rounding error in the input stays one, so `convert` may compute it again


def masked(*backwards: Callable[..., Number], **traits: Any) -> Callable[[Callable[..., Any]], Masked]:
    return lambda forward: Masked(forward, backwards, **traits)


def gated(grad: Number, passes: Number, *_: Number) -> Number:
    """Selects rather than multiplies, so that a NaN arriving where the mask is off becomes 0."""
    return where(passes, grad, 0)


@masked(gated)
def relu(x: Number) -> tuple[Number, Number]:
    return where(x < 0, 0, x), ~(x <= 0)


@masked(gated, continuous=False)
def threshold(x: Number, limit: Number, value: Number) -> tuple[Number, Number]:
    return where(x <= limit, value, x), ~(x <= limit)


rounding_threshold = replace(threshold, narrow_scalars=True)


def _leaked(grad: Number, positive: Number, slope: Number) -> Number:
    return where(positive, grad, grad * slope)


@masked(_leaked)
def leaky_relu(x: Number, slope: Number) -> tuple[Number, Number]:
    return _leaked(x, x > 0, slope), x > 0


def _randomly_leaked(grad: Number, passes: Number, lower: Number, upper: Number, uniform: Number) -> Number:
    return _leaked(grad, passes, lower + (upper - lower) * uniform)


@masked(_randomly_leaked, random=True)
def rrelu(x: Number, lower: Number, upper: Number, uniform: Number) -> tuple[Number, Number]:
    return _randomly_leaked(x, ~(x <= 0), lower, upper, uniform), ~(x <= 0)


def _randomly_dropped(grad: Number, p: Number, scale: Number, uniform: Number) -> Number:
    return dropped(grad, uniform >= p, scale)


@masked(_randomly_dropped, bits=0, random=True, linked=False)
def dropout(x: Number, p: Number, scale: Number, uniform: Number) -> tuple[Number]:
    return (_randomly_dropped(x, p, scale, uniform),)


@masked(dropped, linked=False, continuous=False)
def dropout_by_draws(x: Number, kept: Number, scale: Number) -> tuple[Number, Number]:
    return dropped(x, kept, scale), kept


def _clamped(x: Number, low: Number, high: Number) -> Number:
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def _hardtanh(passes_nan: bool) -> Masked:
    def rule(x: Number, low: Number, high: Number) -> tuple[Number, Number]:
        return _clamped(x, low, high), ~((x <= low) | (x >= high)) if passes_nan else (x > low) & (x < high)

    return Masked(rule, (gated,), keeps_strides=True)


hardtanhs = {passes_nan: _hardtanh(passes_nan) for passes_nan in (False, True)}


@masked(gated, narrow_scalars=True, linked=False)
def clamp(x: Number, low: Number, high: Number) -> tuple[Number, Number]:
    return _clamped(x, low, high), (x >= low) & (x <= high)


def _strict_clamp(below: bool, above: bool) -> Masked:
    """No gradient at the bounds that are given."""

    def rule(x: Number, low: Number, high: Number) -> tuple[Number, Number]:
        return _clamped(x, low, high), (x > low if below else x == x) & (x < high if above else x == x)

    return Masked(rule, (gated,), narrow_scalars=True, linked=False)


strict_clamps = {given: _strict_clamp(*given) for given in ((True, True), (True, False), (False, True))}

_SIXTH = 0.1666666716337204  # torch's slope is the float32 nearest to 1 / 6, in float64 too


@masked(lambda grad, passes: where(passes, grad * _SIXTH, 0))
def hardsigmoid(x: Number) -> tuple[Number, Number]:
    return _clamped(x + 3, 0, 6) / 6, (x > -3) & (x < 3)


def _is_beyond(x: Number, lambd: Number, passes_nan: bool) -> Number:
    return ~(abs(x) <= lambd) if passes_nan else abs(x) > lambd


def _hardshrink(passes_nan: bool) -> Masked:
    def rule(x: Number, lambd: Number) -> tuple[Number, Number]:
        return where(abs(x) <= lambd, 0, x), _is_beyond(x, lambd, passes_nan)

    return Masked(rule, (gated,), narrow_scalars=True, continuous=False)


def _softshrink(passes_nan: bool) -> Masked:
    def rule(x: Number, lambd: Number, narrow_lambd: Number) -> tuple[Number, Number]:
        """torch may round `lambd` to a half type for the gradient only."""
        shrunk = where(x > lambd, x - lambd, where(x < -lambd, x + lambd, x * 0))
        return shrunk, _is_beyond(x, narrow_lambd, passes_nan)

    return Masked(rule, (gated,))


hardshrinks = {passes_nan: _hardshrink(passes_nan) for passes_nan in (False, True)}
softshrinks = {passes_nan: _softshrink(passes_nan) for passes_nan in (False, True)}


@masked(lambda grad, positive, negative: where(positive, grad, where(negative, -grad, grad * 0)), bits=2)
def absolute(x: Number) -> tuple[Number, Number, Number]:
    return abs(x), x > 0, x < 0


# Two or three operands. Each rule follows torch's derivative formula, NaN and ties included.


def _share_of_first(grad: Number, first: Number, second: Number) -> Number:
    return where(first, grad, where(second, 0, grad * 0.5))


def _share_of_second(grad: Number, first: Number, second: Number) -> Number:
    return _share_of_first(grad, second, first)


@masked(_share_of_first, _share_of_second, bits=2, linked=False)
def maximum(x: Number, y: Number) -> tuple[Number, Number, Number]:
    """Neither bit is set at a tie, and both are at a NaN."""
    return where((x > y) | (x != x), x, y), ~(x <= y), ~(x >= y)


@masked(_share_of_first, _share_of_second, bits=2, linked=False)
def minimum(x: Number, y: Number) -> tuple[Number, Number, Number]:
    return where((x < y) | (x != x), x, y), ~(x >= y), ~(x <= y)


def _between(x: Number, low: Number, high: Number) -> Number:
    return where(low != low, low, where(high != high, high, _clamped(x, low, high)))


@masked(gated, gated, gated, linked=False)
def clamp_to_fixed_tensors(x: Number, low: Number, high: Number) -> tuple[Number, Number]:
    """For bounds that need no gradient."""
    return _between(x, low, high), (x >= low) & (x <= high)


@masked(
    lambda grad, first, second: where(first & second, grad, 0),
    lambda grad, first, second: where(first & ~second, grad, 0),
    lambda grad, first, second: where(second & ~first, grad, 0),
    bits=2,
    linked=False,
)
def clamp_to_tensors(x: Number, low: Number, high: Number) -> tuple[Number, Number, Number]:
    """Both bits send the gradient to x, the first alone to `low`, the second alone to `high`."""
    inside = (x >= low) & (x <= high)
    return _between(x, low, high), inside | (x < low) & (low < high), inside | (x > high) | (high < low)


def _to_bound(grad: Number, passes: Number, clamped: Number) -> Number:
    return where(clamped, grad, 0)


@masked(gated, _to_bound, bits=2, linked=False)
def clamp_min_to_tensor(x: Number, low: Number) -> tuple[Number, Number, Number]:
    return where(low != low, low, where(x < low, low, x)), x >= low, x < low


@masked(gated, _to_bound, bits=2, linked=False)
def clamp_max_to_tensor(x: Number, high: Number) -> tuple[Number, Number, Number]:
    return where(high != high, high, where(x > high, high, x)), x <= high, x > high
