"""Adam and AdamW in one pass over memory."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import adam as rules
from ._base import FusedOptimizer
from ._engine import StepConfig
from ._numbers import Number, check_not_negative, log, may_be_nonzero, number
from ._state import Group


class FusedAdam(FusedOptimizer):
    """`torch.optim.Adam`, as with `foreach=False`, in one pass over all tensors of a dtype and device.

    It keeps `exp_avg`, `exp_avg_sq` and a step count for each parameter. The count is on the parameter's device, and
    leaves out steps that were skipped or had no gradient for it. The moments of float16 weights are float32, since a
    small gradient's square would be 0 in float16.

    `FusedSGD` explains the arguments by name. With `state_bits=8` and `amsgrad=True`, the maximum keeps some of the
    rounding's noise: with gradients of very different sizes, steps were 15% smaller over 30,000 of them.
    """

    _always_decouples: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] | tuple[Tensor, Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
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
        check_not_negative("eps", "epsilon value", eps)
        check_not_negative("weight_decay", "weight_decay value", weight_decay)
        _checked_betas(list(map(float, _checked_betas(betas))))  # this once, those on a GPU too
        if isinstance(betas[0], Tensor) != isinstance(betas[1], Tensor):
            raise ValueError("betas must be either both floats or both Tensors")
        defaults = {
            "lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "maximize": maximize, "decoupled_weight_decay": self._always_decouples, "master_weights": master_weights,
            "state_bits": state_bits,
        }  # fmt: skip
        super().__init__(params, defaults, max_grad_norm, unscale_in_step)

    def _step_config(self, group: Group) -> StepConfig:
        lr, weight_decay, eps = (number(name, group[name]) for name in ("lr", "weight_decay", "eps"))
        betas = (form for beta in _checked_betas(group["betas"]) for form in (beta, 1 - beta, log(beta)))
        decouples = group.get("decoupled_weight_decay", self._always_decouples)
        squares = ("exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"]))
        return StepConfig(
            rules.adam,
            rules.AdamOptions(decays_gradient=not decouples and may_be_nonzero(weight_decay)),
            rules.AdamHyperparameters(lr, weight_decay, eps, *betas),
            state=("exp_avg", *squares),
            squares=squares,
            maximize=bool(group["maximize"]),
            refusal_of_sparse=f"{type(self).__name__} does not support sparse gradients: use torch.optim.SparseAdam",
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] |= self._always_decouples


class FusedAdamW(FusedAdam):
    """`torch.optim.AdamW`, as with `foreach=False`, in one pass over all tensors of a dtype and device.

    `FusedAdam` describes its state, and `FusedSGD` explains the arguments by name.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = accel.optim.FusedAdamW([weight], lr=0.25, weight_decay=0, max_grad_norm=1.0)
    >>> (weight @ torch.tensor([3.0, -4.0])).backward()
    >>> optimizer.step()
    >>> weight.detach(), optimizer.grad_norm
    (tensor([0.7500, 1.2500]), tensor(5.))
    """

    _always_decouples = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] | tuple[Tensor, Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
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
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, master_weights=master_weights,
            state_bits=state_bits, max_grad_norm=max_grad_norm, unscale_in_step=unscale_in_step,
        )  # fmt: skip


def _checked_betas(betas: Any) -> list[Number]:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    numbers = [number(f"betas[{index}]", beta) for index, beta in enumerate(betas)]
    for index, beta in enumerate(numbers):
        if isinstance(beta, float) and not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta} (betas must be in [0, 1))")
    return numbers
