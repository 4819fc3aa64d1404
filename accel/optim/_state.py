"""The state of accel's optimizers: how it is made, saved and loaded."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._rules.optimizers import COUNTER, GRAD, MASTER, PARAM
from . import _migrations
from ._engine import StepConfig
from ._migrations import Group as Group
from ._shards import ParamTensors, own_part

_HALF_TYPES = torch.float16, torch.bfloat16
_IMPLEMENTATIONS = "fused", "foreach", "capturable"  # torch's groups choose among theirs; accel has one


class StatefulOptimizer(torch.optim.Optimizer):
    """State is in torch's format, with a float32 `master_weight` besides where a group asks for one.

    Whether a step is skipped may be known only on the GPU. So state that is made in such a step has a counter
    there, whatever the rule, and is left out of a state dict while that is 0.

    By default a group has no key that torch's lacks, since a distributed checkpoint must have all the keys of the
    optimizer that loads it.
    """

    _counts_steps: ClassVar[bool] = True  # otherwise the rule is only told whether a step is the first
    _widens_float16: ClassVar[bool] = True  # in which the square of a gradient below 2e-4 is 0

    def __init__(self, params: Any, defaults: Group) -> None:
        self._maybe_unstepped: set[Tensor] = set()
        if not defaults.get("master_weights", True):
            del defaults["master_weights"]
        super().__init__(params, defaults)

    def _step_config(self, group: Group) -> StepConfig:
        """Raises if a setting is bad."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        """As torch's."""
        super().add_param_group(param_group)
        _forget_implementation(self.param_groups[-1])

    def _has_float32_state(self, group: Group, param: Tensor) -> bool:
        """Whether the state of a half-type parameter is widened."""
        return _has_master(group, param) or (self._widens_float16 and param.dtype == torch.float16)

    def _zeros_for(self, param: Tensor, grad: Tensor) -> Tensor:
        """What each of the rule's tensors starts as."""
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, grad.dtype))

    def _key(self, name: str) -> str:
        return "provisional_step" if name == COUNTER and not self._counts_steps else name

    def _usual_state_names(self, group: Group, names: tuple[str, ...]) -> tuple[str, ...]:
        """The state of a parameter that has taken steps before. `names` are the rule's tensors."""
        is_counted = self._counts_steps or bool(names and self._maybe_unstepped)
        return *names, *[MASTER] * bool(group.get("master_weights")), *[COUNTER] * is_counted

    def _starts_afresh(self, param: Tensor, names: tuple[str, ...]) -> bool:
        stored = self.state.get(param, {})
        is_fresh = all(stored.get(name) is None for name in names)
        if is_fresh and (COUNTER not in stored or stored.keys() >= set(names)):  # a user may reset them to None
            return bool(names)
        self._check_whole(stored, names, f"the state of a parameter of shape {tuple(param.shape)}")
        return False

    def _check_whole(self, stored: dict[str, Any], names: tuple[str, ...], label: str) -> None:
        if lacking := [name for name in (*names, *[COUNTER] * self._counts_steps) if stored.get(name) is None]:
            raise ValueError(
                f"{label} lacks {' and '.join(lacking)}, and has {', '.join(map(str, stored))}: is it that of another "
                f"algorithm than {type(self).__name__}, or of other settings?"
            )

    def _tensors_of(
        self, group: Group, names: tuple[str, ...], param: Tensor, grad: Tensor, is_first: bool, may_skip: bool
    ) -> ParamTensors:
        """A parameter with its state. What is missing is made, but not stored."""
        stored, tensors = self.state.get(param, {}), {PARAM: param, GRAD: grad}
        is_widened = self._has_float32_state(group, param)
        for name in names:
            tensor = self._zeros_for(param, grad) if stored.get(name) is None else stored[name]
            tensors[name] = tensor.float() if is_widened else tensor
        if _has_master(group, param):
            tensors[MASTER] = param.detach().float() if stored.get(MASTER) is None else stored[MASTER]
        counter = stored.get(self._key(COUNTER))
        if self._counts_steps or (names and counter is not None) or (is_first and may_skip):
            tensors[COUNTER] = _counter_for(param, 0 if is_first or counter is None else counter)
        return tensors

    def _store(self, tensors: ParamTensors, names: tuple[str, ...], may_be_skipped: bool) -> None:
        param = tensors[PARAM]
        if may_be_skipped:
            self._maybe_unstepped.add(param)
        made = sorted(tensors.keys() - {PARAM, GRAD}, key=(COUNTER, *names, MASTER).index)  # in torch's order
        if made:  # all at once, so that Ctrl-C leaves no state that lacks a tensor
            self.state[param].update({self._key(name): tensors[name] for name in made})

    def _drop_unstepped_state(self) -> None:
        """On a GPU it synchronises."""
        key = self._key(COUNTER)
        for param in self._maybe_unstepped:
            stored = self.state.get(param, {})
            if key in stored and not stored[key]:
                del self.state[param]
            elif not self._counts_steps:
                stored.pop(key, None)
        self._maybe_unstepped = set()

    def state_dict(self) -> dict[str, Any]:
        """The state, in the format of torch's optimizer."""
        self._drop_unstepped_state()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of torch's optimizer. That of another algorithm raises."""
        # torch casts all state to the parameter's dtype. These hooks see it after the user's pre-hooks, and mend it
        # before the user's post-hooks.
        loaded: list[dict[str, Any]] = []
        with (
            self.register_load_state_dict_pre_hook(lambda _, state: self._check_before_loading(state)),
            self.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state)),
            self.register_load_state_dict_post_hook(lambda _: self._restore_float32(loaded[0]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check_before_loading(self, state_dict: dict[str, Any]) -> None:
        for number, group in enumerate(map(dict, state_dict["param_groups"])):
            _migrations.upgrade_group(group, self.defaults)
            names = self._step_config(self.defaults).state
            refusal: Exception | None = None  # of its settings. A missing tensor tells more
            try:
                names = self._step_config(group).state
            except KeyError as error:
                refusal = ValueError(
                    f"stored group {number} lacks the setting {error.args[0]}: is it that of another algorithm than "
                    f"{type(self).__name__}?"
                )
            except TypeError as error:
                refusal = error
            for index in group["params"]:
                stored = state_dict["state"].get(index, {})
                # torch's SGD lets other state lie beside its own, or in place of it.
                if (self._counts_steps or refusal) and any(each is not None for each in stored.values()):
                    self._check_whole(stored, names, f"the stored state of parameter {index!r}")
            if refusal:
                raise refusal

    def _restore_float32(self, state_dict: dict[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                is_wide = self._has_float32_state(group, param) or _has_float32_gradients(param)
                for key, saved in state_dict["state"].get(index, {}).items() if is_wide else ():
                    if isinstance(saved, Tensor):
                        self.state[param][key] = saved.to(param.device, torch.float32, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        self._drop_unstepped_state()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = getattr(self, "param_groups", [])
        super().__setstate__(state)
        self._maybe_unstepped = set()
        for group, before in zip(self.param_groups, earlier, strict=False):
            if before.get("master_weights"):  # a state that was saved without them does not turn them off
                group["master_weights"] = True
        for group in self.param_groups:
            _forget_implementation(group)
        _migrations.upgrade(vars(self), self._has_float32_state)


def _forget_implementation(group: Group) -> None:
    for name in _IMPLEMENTATIONS:
        group.pop(name, None)


def _has_master(group: Group, param: Tensor) -> bool:
    return bool(group.get("master_weights")) and param.dtype in _HALF_TYPES


def _has_float32_gradients(param: Tensor) -> bool:
    return param.dtype in _HALF_TYPES and param.is_leaf and param.grad_dtype == torch.float32


def _counter_for(param: Tensor, count: Tensor | float) -> Tensor:
    """Beside the parameter, so that a skipped step needs no word from the device. torch's may be on the CPU."""
    if not isinstance(count, Tensor):
        return torch.full((), count, dtype=torch.float32, device=param.device)
    counter = own_part(count).to(param.device, torch.float32)
    return counter.reshape(()) if counter.dim() else counter
