"""Copies of a step's inputs, which the model may overwrite, rebind or pop."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch


def _fields_of(value: Any) -> list[str] | None:
    """None unless it is a mere record. A tokenizer's batch is a UserDict."""
    if dataclasses.is_dataclass(value) and not callable(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return list(vars(value)) if isinstance(value, (collections.UserDict, types.SimpleNamespace)) else None


def copied(inputs: object, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    """What appears twice is copied once."""
    copies: dict[int, object] = {}

    def copy_of(value: object) -> object:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            return copies.setdefault(id(value), copy_tensor(value))
        if (fields := _fields_of(value)) is None:
            return value
        twin = copies[id(value)] = copy.copy(value)
        for name in fields:
            object.__setattr__(twin, name, _torch.pytree.tree_map(copy_of, getattr(value, name)))  # even if frozen
        return twin

    return _torch.pytree.tree_map(copy_of, inputs)
