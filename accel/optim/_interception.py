"""A way to run code around a backward pass with its whole graph in view, and before clipping. torch has no such hooks.

So its functions are replaced while a block is open in any thread. Each step here is safe to repeat after Ctrl-C.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import _torch


class Interceptor(Protocol):
    thread: int
    is_in_backward: bool

    def around_backward(
        self, roots: Sequence[Any], grads: Sequence[Tensor | None], retains_graph: bool, backward: Callable[[], object]
    ) -> None:
        """Gets its thread's calls of `backward`, unless it `is_in_backward`."""

    def before_clipping(self, params: Sequence[Tensor]) -> None: ...


class _Replacement:
    def __init__(self, place: _torch.Switch, function: Callable[..., Any]) -> None:
        """`function` takes what it replaces first."""
        self._place, self._replaced, self._is_in = place, place.get(), False
        self._own = lambda *args, **kwargs: function(self._replaced, *args, **kwargs)

    def put_in(self) -> None:
        """Ours may still be in, below someone else's. Putting it on top too would make a circle."""
        current = self._place.get()
        if not self._is_in or current is self._replaced:
            self._replaced, self._is_in = current, True
            self._place.set(self._own)

    def take_out(self) -> None:
        if self._place.get() is self._own:
            self._place.set(self._replaced)
        self._is_in &= self._place.get() is not self._replaced


def _run_backward(
    torchs: Callable[..., Any], roots: Sequence[Any], grads: Any, retain_graph: bool, *args: Any, **kwargs: Any
) -> Any:
    thread = threading.get_ident()
    waiting = [each for each in _open if each.thread == thread and not each.is_in_backward]
    if not (waiting and kwargs.get("accumulate_grad")):
        return torchs(roots, grads, retain_graph, *args, **kwargs)
    backward = functools.partial(_run_backward, torchs, roots, grads, retain_graph, *args, **kwargs)
    return waiting[-1].around_backward(roots, grads, retain_graph, backward)


def _clip(torchs: Callable[..., Any], parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for interceptor in _open:
        interceptor.before_clipping(params)
    return torchs(params, *args, **kwargs)


_open: list[Interceptor] = []  # it is replaced, never changed, so other threads may walk it
_lock = threading.RLock()
_REPLACEMENTS = [
    _Replacement(_torch.ENGINE_CALL, _run_backward),
    *(_Replacement(place, _clip) for place in _torch.CLIPPING_CALLS),
]


def start(interceptor: Interceptor) -> None:
    global _open
    with _lock:
        _open = [*_open, interceptor]
        for replacement in _REPLACEMENTS:
            replacement.put_in()


def stop(interceptor: Interceptor) -> None:
    global _open
    with _lock:
        _open = [each for each in _open if each is not interceptor]
        for replacement in () if _open else _REPLACEMENTS:
            replacement.take_out()
