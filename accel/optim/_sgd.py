"""SGD in one pass over memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import sgd as rules
from .._rules.optimizers import GRAD, PARAM
from ._base import FusedOptimizer
from ._buckets import Bucket, buckets_of, check
from ._engine import Scaling, StepConfig, Stepper
from ._numbers import check_not_negative, may_be_nonzero, number
from ._state import Group

_BUFFER = "momentum_buffer"


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`, as with `foreach=False`, in one pass over all tensors of a dtype and device.

    With `master_weights=True`, half-type parameters get a float32 `master_weight` and float32 state, so that small
    updates add up. If you load or clip such a parameter yourself, your value wins over its master.

    With `state_bits=8`, for the optimizer or for some groups, state takes a byte for each element, and a master weight
    is the parameter plus a correction of one more byte. That gives up precision.

    - Tensors under 4,096 elements keep float32 state; under FSDP2 the whole tensor's size decides, and shards may have
      any size. Complex tensors keep their state too, with a warning. A sparse gradient is made dense.
    - No float32 copy of the state is made, in the first step or in `state_dict`.
    - A step depends only on the weights, gradients and state, so replicas and resumed runs agree to the bit on devices
      of one kind.
    - If you change a group's `state_bits`, or assign state in floats, the next step converts that state.
    - A gradient that is not finite spoils its own weight only. That element's state becomes zero.
    - If you change a weight, its correction stays, so the master is within half a unit in the last place of your value.
    - FSDP1 could not save such state, so there the first step raises.

    With `max_grad_norm`, the step is the one that would follow `clip_grad_norm_` over all groups, but the gradients
    stay as they are. `grad_norm` is then the norm before clipping, as a tensor. If a gradient is NaN or infinite, so is
    that, and the whole step is skipped. A limit of infinity gives the norm, clips and skips nothing, and lets
    `step_in_backward` free the gradients.

    `unscale_in_step` says whether `GradScaler` leaves unscaling and skipping to the step, which spares a host sync.
    Lightning refuses to clip for such an optimizer. So by default it is on only with a float16 parameter, which
    `GradScaler` refuses to unscale. `ShardedGradScaler` always unscales.

    `max_grad_norm` and `unscale_in_step` are attributes, which no state dict or group has. A new value counts from the
    next step. Assign it to this optimizer: a `max_grad_norm` on Accelerate's or Lightning's wrapper makes that step
    raise.

    `foreach`, `fused` and `capturable` are accepted since trainers pass them. They choose nothing, and are not stored.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = accel.optim.FusedSGD([weight], lr=0.25)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 0.7500])
    """

    _counts_steps = _widens_float16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        state_bits: int | None = None,
        max_grad_norm: float | None = None,
        unscale_in_step: bool | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        check_not_negative("lr", "learning rate", lr)
        check_not_negative("momentum", "momentum value", momentum)
        check_not_negative("weight_decay", "weight_decay value", weight_decay)
        if isinstance(dampening, (int, float)) and not 0 <= dampening <= 1:
            torch.optim.SGD([torch.zeros(())], dampening=dampening)  # the newest releases refuse it
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but got {momentum=} and {dampening=}"
            )
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay,
            "nesterov": nesterov, "maximize": maximize, "master_weights": master_weights, "state_bits": state_bits,
        }  # fmt: skip
        super().__init__(params, defaults, max_grad_norm, unscale_in_step)

    def _step_config(self, group: Group) -> StepConfig:
        return _config_of(group)

    def _zeros_for(self, param: Tensor, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad if grad.is_sparse else param, dtype=grad.dtype)  # torch's is a copy of `grad`


def _config_of(group: Group) -> StepConfig:
    names = "lr", "weight_decay", "momentum", "dampening"
    lr, weight_decay, momentum, dampening = (number(name, group[name]) for name in names)
    decays = may_be_nonzero(weight_decay)
    return StepConfig(
        rules.sgd,
        rules.SGDOptions(decays, bool(group["nesterov"])),
        rules.SGDHyperparameters(lr, weight_decay, momentum, 1 - dampening),
        state=(_BUFFER,) if group["momentum"] else (),
        squares=(),
        maximize=bool(group["maximize"]),
        refusal_of_sparse="weight_decay does not support sparse gradients: give them a group without" * decays,
    )


def fused_sgd_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffers: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """One step of `FusedSGD`, in place, called as `torch._fused_sgd_` is. Momentum 0 takes no buffers.

    Gradients are divided by `grad_scale`, in place. If `found_inf` is not zero, nothing changes.
    """
    settings = {
        "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov,
        "maximize": maximize,
    }  # fmt: skip
    config, scaling = _config_of(settings), Scaling.of(grad_scale, found_inf)
    lists = {PARAM: list(params), GRAD: list(grads), _BUFFER: list(momentum_buffers)}
    for name, given in lists.items():
        expected = 0 if name == _BUFFER and not momentum else len(lists[PARAM])
        if len(given) != expected:
            raise RuntimeError(f"{name}s has {len(given)} tensors, but {expected} are needed with {momentum=}")
        for index, (param, tensor) in enumerate(zip(lists[PARAM], given, strict=False)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name}s[{index}] must be a tensor, not {tensor!r}")
            if tensor.dtype != param.dtype or not (param.is_floating_point() or param.is_complex()):
                raise RuntimeError(
                    f"{name}s[{index}] is {tensor.dtype}: a parameter and its partners share a float dtype"
                )
    if not momentum:
        del lists[_BUFFER]
    with torch.no_grad():
        buckets = [whole := Bucket(lists)]
        if whole.rest:
            per_param = [whole.tensors_at(index) for index in range(len(lists[PARAM]))]
            for index, tensors in enumerate(per_param):
                check(tensors, config.refusal_of_sparse, f"{{}}s[{index}]")
            buckets = buckets_of(per_param)
        for bucket in () if scaling.skips() else buckets:
            Stepper(config, scaling, bool(is_first_step)).run(bucket)
