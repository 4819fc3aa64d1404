"""Converting a model or a function, and undoing it."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _torch
from ._convert import compiled, hooks, options, scope
from ._convert.logits.product import watch_optimizers
from ._entry import HOOK_KEY, forward_hook

Model = TypeVar("Model", bound=Callable[..., Any])

# Each makes at most one call, which needs all that it saves. They are half of a transformer's modules, and a hook
# costs as much as a small op.
_GAIN_NOTHING_ALONE = torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.Identity
_RETURNS_AT_ONCE = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction


class ConvertedFunction:
    """No closure, so that the copy of a module which has it as an attribute calls the copy's own method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], chosen: options.Options) -> None:
        functools.update_wrapper(self, function, updated=())
        options.store(self, chosen)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if torch.is_grad_enabled() and options.has_budget(self):
                compiled.warn_if_compiled_whole()
        elif torch.is_grad_enabled() or options.defers_logits(self):
            own = scope.current.scope
            if not (own.thread.in_forward() or own.is_unconverted() or is_compiling()):
                return own.call_converted(self, self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """It binds where the function would."""
        binds = instance is not None and inspect.isfunction(self.__wrapped__)
        return MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name, found = getattr(self, "__qualname__", ""), cast(object, sys.modules.get(self.__module__))
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:  # it has taken the function's name, as a decorator does
            return name
        return functools.partial(convert, **options.as_arguments(self)), (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<converted {self.__wrapped__!r}>"


def _plain_function(model: Any) -> Any:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {model!r}")
    if isinstance(model, MethodType) and isinstance(model.__func__, ConvertedFunction):
        return MethodType(model.__func__.__wrapped__, model.__self__)
    return model.__wrapped__ if isinstance(model, ConvertedFunction) else model


def _set_hooks(model: torch.nn.Module, wanted: bool, chosen: options.Options) -> None:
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


def convert(model: Model, *, budget: float | str | None = None, defer_logits: bool = False) -> Model:
    """Makes a model keep less for backward, in place, and returns it.

    From the same seed it gives the same outputs and gradients, to rounding. Its classes and its `state_dict` do not
    change, and copies and pickles of it stay converted, with their options. Converting again replaces the options.
    Where converted modules nest, those of the outermost one that is called count.

    For a function or a bound method, it returns a new callable with the same name and signature. All that runs inside
    one call is converted, and shares one budget: several forwards, a cell in a loop, and the loss.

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
    >>> similarity = accel.convert(lambda first, second: (model(first) * model(second)).sum(), budget="6GiB")
    """
    chosen = options.checked(budget=budget, defer_logits=defer_logits)
    if isinstance(model, torch.nn.Module):
        _set_hooks(model, True, chosen)
    else:
        function = _plain_function(model)
        if any(test(function) for test in _RETURNS_AT_ONCE):
            raise TypeError(f"model must do its work when it is called, but {function!r} is a generator or a coroutine")
        model = cast(Model, ConvertedFunction(function, chosen))
    if budget is not None:
        compiled.compiled_models.note_new_budget()
    if defer_logits:
        watch_optimizers()  # the first forward may run inside a step
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. For a converted function, it returns the original."""
    if not isinstance(model, torch.nn.Module):
        return _plain_function(model)
    _set_hooks(model, False, {})
    return model
