"""One SGD step for one element, as `torch.optim.SGD` defines it."""

from typing import NamedTuple

import torch

from .._lanes.values import Value, fma, rounded, where


class Options(NamedTuple):
    """The settings that choose the formula. The others are numbers in it."""

    decays: bool
    nesterov: bool
    maximize: bool


def precise(param: Value, master: Value, dtype: torch.dtype) -> Value:
    """The master weight of a parameter that is stored in `dtype`; or the parameter, if the user has changed it."""
    return where(rounded(master, dtype) == param, master, param)


def direction(
    options: Options, param: Value, grad: Value, buffer: Value, first: Value,
    weight_decay: Value, momentum: Value, undamped: Value,
) -> tuple[Value, Value]:  # fmt: skip
    """What to descend along, and the new momentum buffer. A `first` step ignores `buffer`, which may be None."""
    if options.maximize:
        grad = -grad
    if options.decays:
        grad = fma(param, weight_decay, grad)
    if buffer is not None:
        buffer = where(first, grad, fma(grad, undamped, buffer * momentum))
        grad = fma(buffer, momentum, grad) if options.nesterov else buffer
    return grad, buffer
