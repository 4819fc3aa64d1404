"""Warns of a budget in a model that is compiled whole. No hook runs there, so this happens while Dynamo traces one."""

import warnings

import torch

from .. import _torch
from . import scope
from .misses import COMPILED_WHOLE


class _CompiledModels:
    _MOST_EPOCHS = 4  # Dynamo gives up on a function after eight compilations

    def __init__(self) -> None:
        self.epoch = "."  # traced code reads it, so that a later model is not served in silence from Dynamo's cache
        self.has_warned = False

    def note_new_budget(self) -> None:
        if self.has_warned and len(self.epoch) < self._MOST_EPOCHS:
            self.epoch += "."
        self.has_warned = False


compiled_models = _CompiledModels()


def warn_if_compiled_whole() -> None:
    """Dynamo traces this, for a module or a function with a budget."""
    if _is_outermost():
        _warn_of_compiling(compiled_models.epoch)


@_torch.run_while_tracing
def _is_outermost() -> bool:
    own = scope.current.scope
    is_inside = own.thread.in_forward() or own.observer is not None  # a report says so in its own words
    return not (is_inside or _torch.current_backward() >= 0 or torch.compiler.is_exporting())


@_torch.run_while_tracing
def _warn_of_compiling(epoch: str) -> bool:
    if not compiled_models.has_warned:
        compiled_models.has_warned = True
        warnings.warn(COMPILED_WHOLE, stacklevel=1)
    return True
