"""SGD in one pass over memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim.optimizer import ParamsT

from .._host import tables
from .._runtime import gate
from .._runtime.layout import is_expanded
from ._step import Batch, Step

_HALF_TYPES = torch.float16, torch.bfloat16
_BUFFER, _MASTER = "momentum_buffer", "master_weight"
_SETTINGS = "lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize"


class FusedSGD(torch.optim.Optimizer):
    """`torch.optim.SGD` in one pass over all tensors of a dtype and device.

    With `master_weights=True`, half-type parameters get a float32 copy and float32 momentum, so that small updates
    add up. If you change such a parameter yourself, your value wins over its copy.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = accel.optim.FusedSGD([weight], lr=0.25)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 0.7500])
    """

    _step_supports_amp_scaling = True  # GradScaler then hands over `grad_scale` and `found_inf`, without a sync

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
    ) -> None:
        _check_single("lr", lr)
        for name, label, value in (
            ("lr", "learning rate", lr),
            ("momentum", "momentum value", momentum),
            ("weight_decay", "weight_decay value", weight_decay),
        ):
            if not value >= 0:
                raise ValueError(f"Invalid {label}: {value} ({name} must not be negative)")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but got {momentum=} and {dampening=}"
            )
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay,
            "nesterov": nesterov, "maximize": maximize, "master_weights": master_weights,
        }  # fmt: skip
        super().__init__(params, defaults)
        # Whether a step was skipped is known only on the GPU. So a buffer made in such a step comes with a flag
        # there, which is set for as long as no step has filled it.
        self._unfilled: dict[Tensor, Tensor] = {}
        self._addresses: dict[int, bytearray] = {}  # by group; see `tables.partition`

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found_inf is not None and not _stays_on_device(found_inf):
            if found_inf:
                return loss
            found_inf = None
        with torch.no_grad():
            # Everything is checked before anything is written, new state included.
            new_state: list[tuple[Tensor, str, Tensor]] = []
            work = [(group, *each) for group in self.param_groups for each in self._batches(group, new_state)]
            for param, key, value in new_state:
                self.state[param][key] = value
            for group, batch, first in work:
                step = Step(**{name: group[name] for name in _SETTINGS}, grad_scale=grad_scale, found_inf=found_inf)
                step.run(batch, first)
                if first is not False:
                    self._note_filled(batch.columns[0], first, found_inf)
        return loss

    def _batches(self, group: dict[str, Any], new_state: list[Any]) -> list[tuple[Batch, bool | Tensor]]:
        """The group's tensors, split by whether this is their first step and whether they have master weights."""
        _check_single("lr", group["lr"])
        params, grads, buffers = tables.with_gradients(group["params"], self.state, _BUFFER)
        has_buffer, wants_masters = bool(group["momentum"]), group.get("master_weights")
        if not (wants_masters or self._unfilled or (has_buffer and tables.has_none(buffers))):
            memory = None if is_compiling() else self._addresses.setdefault(id(group), bytearray())
            return [(Batch([params, grads, *[buffers] * has_buffer], (has_buffer, False), memory), False)]
        masters = tables.with_gradients(group["params"], self.state, _MASTER)[2]
        cohorts: dict[tuple[int, bool], tuple[bool | Tensor, list[list[Tensor]]]] = {}
        for param, grad, buffer, master in zip(params, grads, buffers, masters, strict=True):
            has_master = bool(wants_masters) and param.dtype in _HALF_TYPES
            first = has_buffer and (buffer is None or self._unfilled.get(param, False))
            if has_buffer and (buffer is None or (has_master and buffer.dtype != torch.float32)):
                buffer = (
                    torch.zeros_like(grad if grad.is_sparse else param, dtype=grad.dtype) if buffer is None else buffer
                )
                new_state.append((param, _BUFFER, buffer := buffer.float() if has_master else buffer))
            if has_master and master is None:
                new_state.append((param, _MASTER, master := param.detach().float()))
            _, rows = cohorts.setdefault((id(first), has_master), (first, []))
            rows.append([param, grad, *[buffer] * has_buffer, *[master] * has_master])
        return [
            (Batch(list(map(list, zip(*rows, strict=True))), (has_buffer, has_master)), first)
            for (_, has_master), (first, rows) in cohorts.items()
        ]

    def _note_filled(self, params: list[Tensor], first: bool | Tensor, found_inf: Tensor | None) -> None:
        if found_inf is None:
            for param in params:
                self._unfilled.pop(param, None)
        else:
            self._unfilled.update(dict.fromkeys(params, (found_inf.reshape(()) != 0) & first))

    def _drop_unfilled(self) -> None:
        for param, unfilled in self._unfilled.items():
            if unfilled:
                self.state[param].pop(_BUFFER, None)
                if not self.state[param]:
                    del self.state[param]
        self._unfilled = {}

    def state_dict(self) -> dict[str, Any]:
        """The state, in the format of `torch.optim.SGD`."""
        self._drop_unfilled()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of `torch.optim.SGD`."""
        # torch casts all state to the parameter's dtype. These hooks see it after the user's pre-hooks, and mend it
        # before the user's post-hooks.
        loaded: list[dict[str, Any]] = []
        with (
            self.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state)),
            self.register_load_state_dict_post_hook(lambda _: self._restore_float32(loaded[0]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore_float32(self, state_dict: dict[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                for key in (_BUFFER, _MASTER) if group["master_weights"] and param.dtype in _HALF_TYPES else ():
                    if (saved := state_dict["state"].get(index, {}).get(key)) is not None:
                        self.state[param][key] = saved.to(param.device, torch.float32, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        self._drop_unfilled()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = getattr(self, "param_groups", [])
        super().__setstate__(state)
        self._unfilled, self._addresses = {}, {}
        for group, before in itertools.zip_longest(self.param_groups, earlier, fillvalue=self.defaults):
            for key in ("nesterov", "maximize"):
                group.setdefault(key, False)
            # A state that was saved without master weights does not turn them off.
            group["master_weights"] = group.get("master_weights") or (
                bool(earlier) and before.get("master_weights", False)
            )


def _stays_on_device(flag: Tensor) -> bool:
    return gate.serves_any_dtype(flag) and not gate.backend_of(flag).on_host


def _check_single(name: str, value: object) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}")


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
    params, grads, buffers = list(params), list(grads), list(momentum_buffers)
    for name, value in (("lr", lr), ("grad_scale", grad_scale), ("found_inf", found_inf)):
        _check_single(name, value)
    for name, tensors, expected in (
        ("params", params, len(params)),
        ("grads", grads, len(params)),
        ("momentum_buffers", buffers, len(params) if momentum else 0),
    ):
        if len(tensors) != expected:
            raise RuntimeError(f"{name} has {len(tensors)} tensors, but {expected} are needed with {momentum=}")
        for index, (param, tensor) in enumerate(zip(params, tensors, strict=False)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name}[{index}] must be a tensor, not {tensor!r}")
            if tensor.dtype != param.dtype or not (param.is_floating_point() or param.is_complex()):
                raise RuntimeError(
                    f"{name}[{index}] is {tensor.dtype}: a parameter and its partners share a float dtype"
                )
            if tensor.layout == torch.strided and name != "grads" and is_expanded(tensor):
                raise RuntimeError(f"{name}[{index}] is an expanded view, with strides {tensor.stride()}")
    with torch.no_grad():
        step = Step(lr, weight_decay, momentum, dampening, nesterov, maximize, grad_scale, found_inf)
        step.run(Batch([params, grads, *[buffers] * bool(momentum)], (bool(momentum), False)), bool(is_first_step))
