"""Spares the inner modules of a model torch's slow way of calling a module that has a hook.

accel's hook is on each part of a model, so that the part is converted when it is called alone. Inside a converted
forward pass, and mostly under `no_grad`, it has nothing to do, and yet costs as much as two small ops.
"""

from collections import OrderedDict
from typing import Any

from torch.nn import Module

from .. import _torch
from .._host import shortcuts
from .options import defers_logits

HOOK_KEY = shortcuts.HOOK_KEY


class IdleHooks(OrderedDict[int, Any]):
    """A module's forward pre-hooks. It is false, as if empty, while it has only accel's and that has nothing to do."""

    needs_gradients = False

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


shortcuts.enable_for_hooks(IdleHooks)


def let_idle(module: Module) -> None:
    """Not beside another hook, whose handle would go on referring to the old dict."""
    hooks = _torch.first_hooks_of(module)
    if type(hooks) is OrderedDict and list(hooks) == [HOOK_KEY]:
        _torch.set_first_hooks(module, idle := IdleHooks(hooks))
        idle.needs_gradients = not defers_logits(module)


def undo(module: Module) -> None:
    """Call once accel's hook is gone."""
    hooks = _torch.first_hooks_of(module)
    if isinstance(hooks, IdleHooks) and hooks:
        hooks.needs_gradients = False  # the next options may defer logits
    elif isinstance(hooks, IdleHooks):
        _torch.set_first_hooks(module, OrderedDict())
