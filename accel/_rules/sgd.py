"""One SGD step for one element, as `torch.optim.SGD` defines it."""

from typing import NamedTuple

from .._lanes.values import Number, fma, where
from .optimizers import Update


class SGDOptions(NamedTuple):
    decays: bool
    nesterov: bool


class SGDHyperparameters(NamedTuple):
    lr: Number
    weight_decay: Number
    momentum: Number
    undamped: Number  # 1 - dampening


def sgd(
    options: SGDOptions,
    settings: SGDHyperparameters,
    step: Number,
    param: Number,
    grad: Number,
    momentum_buffer: Number = None,
) -> Update:
    """The first step ignores what is in `momentum_buffer`."""
    if options.decays:
        grad = fma(param, settings.weight_decay, grad)
    if momentum_buffer is None:
        return Update(param, settings.lr, grad, {})
    buffer = where(step == 1, grad, fma(grad, settings.undamped, momentum_buffer * settings.momentum))
    direction = fma(buffer, settings.momentum, grad) if options.nesterov else buffer
    return Update(param, settings.lr, direction, {"momentum_buffer": buffer})
