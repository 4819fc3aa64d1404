"""`torch.cuda.make_graphed_callables` refuses a module that has hooks, as a converted one has.

So for the length of that call, the module's `forward` is a converted function in place of its hooks. The graphs then
hold what the converted model does, and need no Python afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from .. import _torch
from . import options, scope
from .hooks import HOOK_KEY


class _Forward:
    """torch keeps it for the mode that it has not captured, where the module's hooks do their work again."""

    def __init__(self, module: Module) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.forward, self.converts = module.forward, True
        options.store(self, options.of(module) or {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = scope.current.scope
        if self.converts and not own.thread.in_forward():
            return own.call_converted(self, self.forward, args, kwargs)
        return self.forward(*args, **kwargs)


@contextlib.contextmanager
def _without_hooks(module: Module, own_hook: Callable[..., None]) -> Iterator[None]:
    forward, own = _Forward(module), vars(module).get("forward")
    try:
        _torch.remove_hooks(module, own_hook)
        vars(module)["forward"] = forward
        yield
    finally:
        forward.converts = False
        if vars(module).get("forward") is forward:  # torch has raised
            vars(module).pop("forward") if own is None else vars(module).update(forward=own)
        _torch.add_first_hook(module, HOOK_KEY, own_hook)
        _torch.add_last_hook(module, HOOK_KEY, own_hook)


def install(own_hook: Callable[..., None]) -> None:
    torchs = torch.cuda.make_graphed_callables

    @functools.wraps(torchs)
    def make_graphed_callables(callables: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for each in callables if isinstance(callables, tuple) else (callables,):
                if isinstance(each, Module) and _torch.has_first_hook(each, own_hook):
                    stack.enter_context(_without_hooks(each, own_hook))
            return torchs(callables, *args, **kwargs)

    torch.cuda.make_graphed_callables = torch.cuda.graphs.make_graphed_callables = make_graphed_callables  # type: ignore[assignment]
