"""All that brings a stored optimizer, or a state dict, up to today's format. tests/stored lists the formats."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._rules.optimizers import COUNTER
from ._packing import is_packed

Group = dict[str, Any]

# Settings that older releases of torch did not store.
_LATER_SETTINGS = {"amsgrad": False, "decoupled_weight_decay": False, "maximize": False, "nesterov": False}


def upgrade_group(group: Group, defaults: Group) -> None:
    for name in _LATER_SETTINGS.keys() & defaults.keys():
        group.setdefault(name, _LATER_SETTINGS[name])
    if not group.get("master_weights"):  # up to format 4, every group had this key
        group.pop("master_weights", None)


def upgrade(attributes: dict[str, Any], has_float32_state: Callable[[Group, Tensor], bool]) -> None:
    """Takes the attributes of an optimizer that has just been unpickled, or has loaded a state dict."""
    attributes.pop("_was_given_limit", None)  # format 4
    defaults, state = attributes["defaults"], attributes["state"]
    upgrade_group(defaults, defaults)
    for group in attributes["param_groups"]:
        upgrade_group(group, defaults)
        for param in group["params"]:
            if param in state and has_float32_state(group, param):  # up to format 4, Adam's could be float16
                state[param].update({name: each.float() for name, each in state[param].items() if _is_half(name, each)})


def _is_half(name: str, value: object) -> bool:
    is_half = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 2
    return is_half and name != COUNTER and not is_packed(name)
