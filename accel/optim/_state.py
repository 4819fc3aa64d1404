"""The state of accel's optimizers: what a parameter has, and how it is made."""

import functools
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._rules.optimizers import CODES, CORRECTION, COUNTER, GRAD, MASTER, PARAM
from . import _packing
from ._engine import StepConfig
from ._migrations import Group as Group
from ._shards import ParamTensors, own_part

State = dict[str, Any]  # of one parameter

HALF_TYPES = torch.float16, torch.bfloat16
_IMPLEMENTATIONS = "fused", "foreach", "capturable"  # torch's groups choose among theirs; accel has one
_SMALL, _LARGE = range(_packing.SMALLEST), range(_packing.SMALLEST, sys.maxsize)


class StatefulOptimizer(torch.optim.Optimizer):
    """State is in torch's format, with a float32 `master_weight` besides where a group asks for one.

    Packed state has other keys, so that nothing takes codes for floats. It always counts steps, which seed its noise.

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
        if not _packing.wants_packing(defaults):
            defaults.pop("state_bits", None)
        super().__init__(params, defaults)

    def _step_config(self, group: Group) -> StepConfig:
        """Raises if a setting is bad."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        """As torch's."""
        if isinstance(param_group, dict):
            _packing.wants_packing(param_group)
        super().add_param_group(param_group)
        forget_implementation(self.param_groups[-1])
        if self.param_groups[-1].get("state_bits"):
            self.param_groups[-1]["state_bits"] = 8  # numpy's would not load with `weights_only`

    def _has_float32_state(self, group: Group, param: Tensor) -> bool:
        """Whether the state of a half-type parameter is widened, where it is not packed."""
        is_asked_for = group.get("master_weights") or group.get("state_bits")
        return param.dtype in HALF_TYPES and bool(is_asked_for or (self._widens_float16 and param.dtype == torch.half))

    def _float_dtype(self, group: Group, param: Tensor) -> torch.dtype:
        has_wide_gradients = param.dtype in HALF_TYPES and param.is_leaf and param.grad_dtype == torch.float32
        return torch.float32 if has_wide_gradients or self._has_float32_state(group, param) else param.dtype

    def _zeros_for(self, param: Tensor, grad: Tensor) -> Tensor:
        """What each of the rule's tensors starts as."""
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, grad.dtype))

    def _key(self, name: str) -> str:
        """In state that is not packed."""
        return "provisional_step" if name == COUNTER and not self._counts_steps else name

    def _usual_keys(self, group: Group, names: tuple[str, ...]) -> dict[range | None, dict[str, str]]:
        """By a parameter's size, the columns and keys of its state after some steps. `names` are the rule's tensors."""
        is_counted, masters = self._counts_steps or bool(names and self._maybe_unstepped), group.get("master_weights")
        floats = {name: self._key(name) for name in (*names, *[MASTER] * bool(masters), *[COUNTER] * is_counted)}
        if not (_packing.wants_packing(group) and (names or masters)):
            return {None: floats}
        return {_SMALL: floats, _LARGE: {key: key for key in (*_packed_keys(names, bool(masters)), COUNTER)}}

    def _starts_afresh(self, param: Tensor, config: StepConfig) -> bool:
        stored, names = self.state.get(param, {}), config.state
        packed = {key: stored[key] for key in _packed_keys(names, True) if key in stored}
        is_new = stored.keys().isdisjoint(_packing.keys_of(names)) and all(stored.get(name) is None for name in names)
        has_stepped = COUNTER in stored and (self._counts_steps or CORRECTION not in stored)
        is_fresh = _is_reset(stored, names) or (is_new and not has_stepped)
        if not is_fresh:
            self._check_whole(stored, names, f"the state of a parameter of shape {tuple(param.shape)}")
        _packing.check_forms(param, packed, config.squares, "the {} of a parameter")
        return is_fresh and bool(names)

    def _check_whole(self, stored: State, names: tuple[str, ...], label: str) -> None:
        keys = (*names, *[COUNTER] * self._counts_steps)
        if not stored.keys().isdisjoint(_packing.keys_of(names)):
            in_floats = [] if _is_reset(stored, names) else [name for name in names if name in stored]
            keys = (*_packing.keys_of(names), *in_floats, COUNTER)
        # Where a flattened checkpoint lacks a tensor, torch puts an empty dict.
        if lacking := [key for key in keys if isinstance(stored.get(key), dict | None)]:
            raise ValueError(
                f"{label} lacks {' and '.join(lacking)}, and has {', '.join(map(str, stored))}: is it that of another "
                f"algorithm than {type(self).__name__}, or of other settings?"
            )

    def _in_own_width(self, group: Group, config: StepConfig, param: Tensor, stored: State) -> State:
        """`stored`, or new state if that has the other width. If it has both, the other one is the newer."""
        convert = self._packed if gets_packed(group, param) else self._unpacked
        state = convert(group, config, param, dict(stored))
        return stored if state.keys() == stored.keys() else state

    def _packed(self, group: Group, config: StepConfig, param: Tensor, state: State) -> State:
        if config.state and _is_reset(state, config.state):
            state = _without(state, *config.state, *_packing.keys_of(config.state), _packing.ORDER, COUNTER)
        floats, master = {name: state.pop(name) for name in config.state if name in state}, state.pop(MASTER, None)
        if floats:
            if len(floats) < len(config.state):  # the user has replaced some
                floats = _packing.unpacked(param, state, config.state, config.squares, torch.float32) | floats
            packed = _packing.packed(param, floats, config.squares)
            state |= packed | _packing.order_in(packed)
        if not _has_master(group, param):
            state.pop(CORRECTION, None)
        elif master is not None:
            state[CORRECTION] = _packing.correction_of(param, master)
        if (floats or master is not None) and not self._counts_steps:
            state[COUNTER] = counter_for(param, state.pop(self._key(COUNTER), 1))
        return state

    def _unpacked(self, group: Group, config: StepConfig, param: Tensor, state: State) -> State:
        if not any(key in state for key in _packed_keys(config.state, True)):
            return state
        if config.state and config.state[0] + CODES in state and not _is_reset(state, config.state):
            state |= _packing.unpacked(param, state, config.state, config.squares, self._float_dtype(group, param))
        if CORRECTION in state and _has_master(group, param):
            state[MASTER] = _packing.master_of(param, state[CORRECTION])
        if not self._counts_steps:
            counter = state.pop(COUNTER, None)
            state |= {self._key(COUNTER): counter} if param in self._maybe_unstepped else {}
        return _without(state, *_packed_keys(config.state, True), _packing.ORDER)

    def _tensors_of(
        self, group: Group, config: StepConfig, param: Tensor, grad: Tensor, stored: State, is_first: bool,
        may_skip: bool,
    ) -> ParamTensors:  # fmt: skip
        """A parameter with its state. What is missing is made, but not stored."""
        names, tensors = config.state, {PARAM: param, GRAD: grad}
        if gets_packed(group, param) and (keys := _packed_keys(names, _has_master(group, param))):
            if grad.layout != torch.strided and not config.refusal_of_sparse:
                tensors[GRAD] = grad.to_dense()
            missing = [key for key in keys if key not in stored]
            state = stored | _packing.zeros(param, missing, config.squares) if missing else stored
            counter = counter_for(param, 0 if is_first else stored.get(COUNTER, 0))
            return tensors | {key: state[key] for key in keys} | {COUNTER: counter}
        is_widened = self._has_float32_state(group, param)
        for name in names:
            tensor = self._zeros_for(param, grad) if stored.get(name) is None else stored[name]
            tensors[name] = tensor.float() if is_widened else tensor
        if _has_master(group, param):
            tensors[MASTER] = param.detach().float() if stored.get(MASTER) is None else stored[MASTER]
        count = stored.get(self._key(COUNTER))
        if self._counts_steps or (names and count is not None) or (is_first and may_skip):
            tensors[COUNTER] = counter_for(param, 0 if is_first or count is None else count)
        return tensors

    def _store(self, tensors: ParamTensors, stored: State, names: tuple[str, ...], may_be_skipped: bool) -> None:
        """Adds them to `stored`, which becomes the parameter's state. All at once, so that Ctrl-C leaves it whole."""
        param = tensors[PARAM]
        if may_be_skipped:
            self._maybe_unstepped.add(param)
        made = {name: each for name, each in tensors.items() if name not in (PARAM, GRAD)}
        if any(map(_packing.is_packed, made)):
            made |= {} if made.keys() <= stored.keys() else _packing.order_in(made)
        else:  # in torch's order
            made = {self._key(name): made[name] for name in sorted(made, key=(COUNTER, *names, MASTER).index)}
        if made or param in self.state:
            stored.update(made)
            self.state[param] = stored

    def _drop_unstepped_state(self) -> None:
        """On a GPU it synchronises."""
        for param in self._maybe_unstepped:
            stored = self.state.get(param, {})
            if not stored.get(self._key(COUNTER), stored.get(COUNTER, True)):
                del self.state[param]
            elif not self._counts_steps:
                stored.pop(self._key(COUNTER), None)
        self._maybe_unstepped = set()


def forget_implementation(group: Group) -> None:
    for name in _IMPLEMENTATIONS:
        group.pop(name, None)


def _has_master(group: Group, param: Tensor) -> bool:
    return bool(group.get("master_weights")) and param.dtype in HALF_TYPES


def gets_packed(group: Group, param: Tensor) -> bool:
    return _packing.wants_packing(group) and _packing.can_pack(param)


def _is_reset(state: State, names: tuple[str, ...]) -> bool:
    """Whether the user has set them all to None."""
    return all(name in state and state[name] is None for name in names)


def _without(state: State, *keys: str) -> State:
    return {key: each for key, each in state.items() if key not in keys}


@functools.cache
def _packed_keys(names: tuple[str, ...], with_master: bool) -> tuple[str, ...]:
    return *_packing.keys_of(names), *[CORRECTION] * with_master


def counter_for(param: Tensor, count: Tensor | float) -> Tensor:
    """Beside the parameter, so that a skipped step needs no word from the device. torch's may be on the CPU."""
    if not isinstance(count, Tensor):
        return torch.full((), count, dtype=torch.float32, device=param.device)
    counter = own_part(count).to(param.device, torch.float32)
    return counter.reshape(()) if counter.dim() else counter
