"""State dicts and pickles of accel's optimizers."""

from typing import Any

import torch
from torch import Tensor

from .._rules.optimizers import COUNTER
from . import _migrations, _packing
from ._engine import StepConfig
from ._from_rank0 import Unsent
from ._grad_mode import with_gradients
from ._saved_state import check_shapes, checked_copy
from ._state import Group, State, StatefulOptimizer, counter_for, forget_implementation, gets_packed


class LoadableOptimizer(StatefulOptimizer):
    def state_dict(self) -> dict[str, Any]:
        """The state, in the format of torch's optimizer but for what `state_bits` packs."""
        self._drop_unstepped_state()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of torch's optimizer, and keeps its own `state_bits`.

        State that is damaged, or lacks a tensor, as another algorithm's does, raises. With `state_bits` so does state
        of the wrong shape, and a refused load changes nothing. `ZeroRedundancyOptimizer` takes the width from the state
        dict that it loads.

        A distributed checkpoint of torch's optimizer loads too. It has no master weights, so with those it needs the
        planner's `allow_partial_load=True`. One with state in 8 bits loads on another number of ranks only if every
        shard is whole blocks of 32 elements; otherwise torch raises a size mismatch for `..._scales_by_rank`.
        """
        # torch casts all state to the parameter's dtype. These hooks see it after the user's pre-hooks, and put back
        # what must not be cast before the user's post-hooks.
        uncast: dict[Tensor, State] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, state: self._check_before_loading(state)),
            self.register_load_state_dict_pre_hook(
                lambda _, state: with_gradients(False, self._take_out, state, uncast)
            ),
            self.register_load_state_dict_post_hook(lambda _: self._put_back(uncast), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check_before_loading(self, state_dict: dict[str, Any]) -> None:
        for number, group in enumerate(map(dict, state_dict["param_groups"])):
            _migrations.upgrade_group(group, self.defaults)
            _packing.wants_packing(group)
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
                is_strict = self._counts_steps or refusal or not stored.keys().isdisjoint(_packing.keys_of(names))
                if is_strict and any(each is not None for each in stored.values()):
                    self._check_whole(stored, names, f"the stored state of parameter {index!r}")
            if refusal:
                raise refusal

    def _take_out(self, state_dict: dict[str, Any], uncast: dict[Tensor, State]) -> dict[str, Any]:
        """Copies to `uncast` what torch must not cast, and returns the rest."""
        saved_groups, rest = state_dict["param_groups"], dict(state_dict["state"])
        if [len(each["params"]) for each in saved_groups] != [len(each["params"]) for each in self.param_groups]:
            return state_dict  # for torch to refuse
        indices = (index for group in saved_groups for index in group["params"])
        entries = (self.state.get(param, {}) for group in self.param_groups for param in group["params"])
        unsent = Unsent(rest, dict(zip(indices, entries, strict=True)))
        for own, saved_group in zip(self.param_groups, saved_groups, strict=True):
            group = dict(saved_group)
            _keep_own_choices(group, own)
            _migrations.upgrade_group(group, self.defaults)
            config = self._step_config(group)
            for param, index in zip(own["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(index, {}) | unsent.of(index):
                    label = f"the stored {{}} of parameter {index!r}"
                    involves_packing = gets_packed(group, param) or any(map(_packing.is_packed, saved))
                    if involves_packing or group.get("state_bits"):
                        check_shapes(param, saved, config, label)
                    if involves_packing:
                        uncast[param], rest[index] = self._own_copy(group, config, param, saved, label), {}
                    else:
                        uncast[param] = self._in_float32(group, param, saved)
                        rest[index] = saved | dict.fromkeys(uncast[param])
        return state_dict | {"state": rest}

    def _in_float32(self, group: Group, param: Tensor, saved: State) -> State:
        """The tensors of a parameter whose state is wider than itself."""
        if self._float_dtype(group, param) == param.dtype:
            return {}
        tensors = {key: each for key, each in saved.items() if isinstance(each, Tensor)}
        return {key: each.to(param.device, torch.float32, copy=True) for key, each in tensors.items()}

    def _own_copy(self, group: Group, config: StepConfig, param: Tensor, saved: State, label: str) -> State:
        """All of the state, in this optimizer's width."""
        state = saved | checked_copy(param, saved, config, label)
        if saved.get(COUNTER) is not None:
            state[COUNTER] = counter_for(param, saved[COUNTER]).clone()
        state = self._in_own_width(group, config, param, state)
        shared = {key: each for key, each in state.items() if each is saved.get(key) and isinstance(each, Tensor)}
        return state | {key: each.to(param.device, copy=True) for key, each in shared.items()}

    def _put_back(self, uncast: dict[Tensor, State]) -> None:
        for param, state in uncast.items():
            self.state[param].update(state)

    def __getstate__(self) -> dict[str, Any]:
        self._drop_unstepped_state()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = getattr(self, "param_groups", [])
        super().__setstate__(state)
        self._maybe_unstepped = set()
        for group, before in zip(self.param_groups, earlier, strict=False):
            _keep_own_choices(group, before)
        for group in self.param_groups:
            forget_implementation(group)
        _migrations.upgrade(vars(self), self._has_float32_state)


def _keep_own_choices(loaded: Group, own: Group) -> None:
    if own.get("master_weights"):  # a state that was saved without them does not turn them off
        loaded["master_weights"] = True
    if "state_bits" in own:
        loaded["state_bits"] = own["state_bits"]
    else:
        loaded.pop("state_bits", None)
