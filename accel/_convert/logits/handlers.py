"""Decorators that hand some of torch's calls on deferred logits to a function."""

import inspect
from collections.abc import Callable

from .tensor import DeferredLogits, Handler

_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which torch takes too


def below_autograd(*ops: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        DeferredLogits._below_autograd.update(dict.fromkeys(ops, handler))
        return handler

    return register


def above_autograd(*functions: object) -> Callable[[Handler], Handler]:
    """For calls whose `input` is deferred. One that does not fit the handler's signature goes to torch."""

    def register(handler: Handler) -> Handler:
        signature = inspect.signature(handler)

        def if_it_fits(*args: object, **kwargs: object) -> object:
            named = {_NUMPYS_NAMES.get(name, name): value for name, value in kwargs.items()}
            try:
                given = signature.bind(*args, **named).arguments
            except TypeError:
                return None
            fits = isinstance(given["input"], DeferredLogits) and len(named) == len(kwargs)
            return handler(*args, **named) if fits else None

        DeferredLogits._above_autograd.update(dict.fromkeys(functions, if_it_fits))
        return handler

    return register
