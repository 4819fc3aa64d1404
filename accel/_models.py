"""Converting a model, and undoing it."""

from typing import TypeVar

import torch

from . import _torch
from ._entry import HOOK_KEY, forward_hook

Model = TypeVar("Model", bound=torch.nn.Module)

# Each makes at most one call, which needs all that it saves. They are half of a transformer's modules, and a hook
# costs as much as a small op.
_GAIN_NOTHING_ALONE = torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.Identity


def _set_hooks(model: Model, wanted: bool) -> Model:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}")
    # On the parts too, so that they are converted when they are called alone, or again by checkpointing.
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _torch.remove_hooks(module, forward_hook)
            if wanted and (module is model or type(module) not in _GAIN_NOTHING_ALONE or "forward" in vars(module)):
                _torch.add_first_hook(module, HOOK_KEY, forward_hook)
                if module is model:
                    _torch.add_last_hook(module, HOOK_KEY, forward_hook)
    return model


def convert(model: Model) -> Model:
    """Makes a model keep less for backward, in place, and returns it.

    From the same seed it gives the same outputs and gradients, to rounding. Its classes and its `state_dict` do not
    change, copies and pickles of it stay converted, and converting twice does no harm.

    >>> model = accel.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    """
    return _set_hooks(model, True)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    return _set_hooks(model, False)
