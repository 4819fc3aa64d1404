"""Converting a model, and undoing it."""

from typing import TypeVar

import torch

from . import _torch
from ._convert import hooks, options
from ._convert.logits.product import watch_optimizers
from ._entry import HOOK_KEY, forward_hook

Model = TypeVar("Model", bound=torch.nn.Module)

# Each makes at most one call, which needs all that it saves. They are half of a transformer's modules, and a hook
# costs as much as a small op.
_GAIN_NOTHING_ALONE = torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.Identity


def _set_hooks(model: Model, wanted: bool, chosen: options.Options) -> Model:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}")
    # On the parts too, so that they are converted when they are called alone, or again by checkpointing.
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _torch.remove_hooks(module, forward_hook)
            hooks.undo(module)
            options.store(module, {})
            if wanted and (module is model or type(module) not in _GAIN_NOTHING_ALONE or "forward" in vars(module)):
                options.store(module, chosen)
                _torch.add_first_hook(module, HOOK_KEY, forward_hook)
                if module is model:
                    _torch.add_last_hook(module, HOOK_KEY, forward_hook)
    return model


def convert(model: Model, *, budget: float | str | None = None, defer_logits: bool = False) -> Model:
    """Makes a model keep less for backward, in place, and returns it.

    From the same seed it gives the same outputs and gradients, to rounding. Its classes and its `state_dict` do not
    change, and copies and pickles of it stay converted, with their options. Converting again replaces the options.
    Where converted modules nest, those of the outermost one that is called count.

    Without a `budget`, no matrix product or convolution runs twice. With one, backward also repeats those that are
    cheapest per byte, and no more of them than it needs to. A budget limits what is held after forward and the peak of
    forward and backward; weights, their gradients and optimizer state do not count. It is either

    - a number from 0 to 1: that share of the activation memory that plain torch would use, where 0 is as little as
      accel can reach; or
    - a size, such as `"6GiB"` or `"500 MB"`: that many bytes for each outermost forward and its backward. KB, MB, GB
      and TB are powers of 1000, and KiB, MiB, GiB and TiB are powers of 1024, in upper or lower case.

    With `defer_logits`, the result of a language model's head is computed a tile at a time if it goes to
    `cross_entropy`, inside the model or outside. It is still a tensor, which any other use computes whole, once.

    >>> model = accel.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    >>> model = accel.convert(model, budget=0.25)
    >>> model = accel.convert(model, budget="6GiB", defer_logits=True)
    """
    _set_hooks(model, True, options.checked(budget=budget, defer_logits=defer_logits))
    if defer_logits:
        watch_optimizers()  # the first forward may run inside a step
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    return _set_hooks(model, False, {})
