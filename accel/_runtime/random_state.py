"""The state that a call found in each source of random numbers, so that it can draw the same ones again."""

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _torch


class _Source(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    equal: Callable[[Any, Any], bool] = torch.equal


def _are_equal_for_numpy(first: object, second: object) -> bool:
    """Nested dicts, which may have arrays."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(map(_are_equal_for_numpy, first.values(), second.values()))
    return first.tobytes() == np.asarray(second).tobytes() if isinstance(first, np.ndarray) else first == second


_PYTHONS = _Source(random.getstate, random.setstate, operator.eq)
_NUMPYS = _Source(functools.partial(np.random.get_state, legacy=False), np.random.set_state, _are_equal_for_numpy)


@functools.cache
def _source_on(device: torch.device) -> _Source:
    if device.type in ("cpu", "meta"):
        return _Source(torch.default_generator.get_state, torch.default_generator.set_state)
    module = torch.get_device_module(device)
    return _Source(functools.partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device))


def can_be_restored() -> bool:
    """Not while a CUDA graph is captured."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class RandomState:
    """Make it before the call, and `settle` it afterwards."""

    def __init__(self, devices: Iterable[torch.device], beyond_torch: bool = False) -> None:
        self._states: dict[_Source, Any] = {}
        for source in (*map(_source_on, devices), *((_PYTHONS, _NUMPYS) if beyond_torch else ())):
            self._add(source)

    def add_generators(self, arguments: Iterable[object]) -> None:
        """Call before the first draw from any of them."""
        for each in arguments:
            if isinstance(each, torch.Generator):
                self._add(_Source(each.get_state, each.set_state))
            elif type(each) is random.Random:
                self._add(_Source(each.getstate, each.setstate, operator.eq))

    def _add(self, source: _Source) -> None:
        if source not in self._states:
            self._states[source] = source.get()

    def settle(self, has_drawn: bool = False) -> "RandomState | None":
        """Forgets the sources that were not drawn from. None if that is all of them.

        torch's stay if the call `has_drawn` for sure, since it may have set them back, as `fork_rng` does.
        """
        self._states = {
            each: state
            for each, state in self._states.items()
            if (has_drawn and each.equal is torch.equal) or not each.equal(state, each.get())
        }
        return self if self._states else None

    def is_beyond_torch(self) -> bool:
        return _PYTHONS in self._states or _NUMPYS in self._states

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_torch.outside_batched_backward())
            # The last one set is the first one seen, since a device's own generator may also be passed by name.
            for source, state in reversed(self._states.items()):
                stack.callback(source.set, source.get())
                source.set(state)
            yield
