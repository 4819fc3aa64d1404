"""A way to run code around a backward pass, with its whole graph in view. torch has no hook for that."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .. import _torch

# It gets the roots, whether the graph is retained, and a function that runs the pass.
Handler = Callable[[Sequence[Any], bool, Callable[[], object]], None]


class _Handlers(threading.local):
    def __init__(self) -> None:
        self.stack: list[Handler] = []


_handlers = _Handlers()
_lock = threading.Lock()
_users = 0  # in all threads
_torchs_call: Callable[..., Any]


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Hands this thread's calls of `backward` to `handler`, except those that it makes itself."""
    global _users, _torchs_call
    with _lock:
        if not _users:
            _torchs_call = _torch.swap_engine_call(_run_backward)
        _users += 1
    _handlers.stack.append(handler)
    try:
        yield
    finally:
        _handlers.stack.remove(handler)
        with _lock:
            _users -= 1
            if not _users:
                _torch.swap_engine_call(_torchs_call)


def _run_backward(roots: Sequence[Any], grads: Any, retain_graph: bool, *args: Any, **kwargs: Any) -> Any:
    if not (_handlers.stack and kwargs.get("accumulate_grad")):
        return _torchs_call(roots, grads, retain_graph, *args, **kwargs)
    handler = _handlers.stack.pop()
    try:
        return handler(roots, retain_graph, lambda: _run_backward(roots, grads, retain_graph, *args, **kwargs))
    finally:
        _handlers.stack.append(handler)
