"""One Adam step for one element, as `torch.optim.Adam` and `torch.optim.AdamW` define it."""

from typing import NamedTuple

from .._lanes.values import Number, fma, larger, sqrt
from .exponentials import expm1
from .optimizers import Update


class AdamOptions(NamedTuple):
    decays_gradient: bool  # as Adam does; AdamW decays the parameter


class AdamHyperparameters(NamedTuple):
    """Each beta comes in three forms, since float32 keeps only four digits of `1 - 0.999`."""

    lr: Number
    weight_decay: Number
    eps: Number
    beta1: Number
    one_minus_beta1: Number
    log_beta1: Number
    beta2: Number
    one_minus_beta2: Number
    log_beta2: Number


def adam(
    options: AdamOptions, settings: AdamHyperparameters, step: Number, param: Number, grad: Number,
    exp_avg: Number, exp_avg_sq: Number, max_exp_avg_sq: Number = None,
) -> Update:  # fmt: skip
    """With `max_exp_avg_sq`, it is AMSGrad."""
    if options.decays_gradient:
        grad = fma(param, settings.weight_decay, grad)
    else:
        param = param * (1 - settings.lr * settings.weight_decay)
    mean = fma(grad, settings.one_minus_beta1, exp_avg * settings.beta1)
    mean_square = fma(grad * settings.one_minus_beta2, grad, exp_avg_sq * settings.beta2)
    state = {"exp_avg": mean, "exp_avg_sq": mean_square}
    if max_exp_avg_sq is not None:
        mean_square = state["max_exp_avg_sq"] = larger(max_exp_avg_sq, mean_square)
    correction1, correction2 = -expm1(step * settings.log_beta1), -expm1(step * settings.log_beta2)  # 1 - beta^step
    denominator = fma(sqrt(mean_square), 1 / sqrt(correction2), settings.eps)
    return Update(param, settings.lr / correction1, mean / denominator, state)
