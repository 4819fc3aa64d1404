"""Makes any access to a weight raise while it has been stepped, and ordinary training would not yet have done so.

The graph does not show every way to a weight: torch hides the hooks on a tensor, and a checkpointed function may follow
a weak reference. So a stepped weight's storage is locked until the `with` block ends.

Where the storage has other weights too, as cuDNN's recurrent ones do, the lock covers only the parameter. So such a
weight waits for the end of backward if its storage has a view that is no parameter. So does any weight that may have a
numpy array. No lock stops a raw pointer, or a view of an FSDP2 shard, that was taken earlier.
"""

import collections
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _torch
from .._host import storages


class Locks:
    def __init__(self, params: Sequence[Tensor]) -> None:
        with _torch.outside_torch_function():
            self._sharers = collections.Counter(map(_torch.storage_address, filter(_torch.has_storage, params)))
        self._twins: collections.Counter[int] = collections.Counter()  # of each storage, by its address
        self._storages: list[torch.UntypedStorage] = []
        self._hidden: list[tuple[Tensor, str, Tensor]] = []  # the values of an attribute that has a stand-in

    def can_cover(self, param: Tensor) -> bool:
        """Not if it may have an alias that no lock would stop: a numpy array, or a tensor in a storage of several."""
        with _torch.outside_torch_function():
            if _torch.inner_tensors_of(param) is not None or not _torch.has_storage(param):
                return True
            storage = param.untyped_storage()
            if storage.resizable() and self._is_alone_in(storage, param):  # numpy makes it unresizable
                return True
            address = _torch.address_of(storage)
            return _torch.users_of(storage) <= self._sharers[address] + self._twins[address]

    def lock(self, params: Iterable[Tensor]) -> None:
        """A lock on the storage covers all aliases. Where others need that storage, only the parameter is covered."""
        with _torch.outside_torch_function():
            for param in params:
                if (names := _torch.inner_tensors_of(param)) is not None:
                    for name in names:
                        self._hide(param, name)
                elif not _torch.has_storage(param):
                    continue
                elif self._is_alone_in(storage := param.untyped_storage(), param):
                    self._storages.append(storage)
                    storages.set_locked(storage, True)
                else:
                    self._hide(param, "data")

    def unlock(self) -> None:
        """It is safe to repeat."""
        for storage in self._storages:
            storages.set_locked(storage, False)
        with _torch.outside_torch_function():
            for param, name, values in reversed(self._hidden):
                setattr(param, name, values)
        self._storages, self._hidden = [], []

    def _is_alone_in(self, storage: torch.UntypedStorage, param: Tensor) -> bool:
        return storage.nbytes() == param.nbytes and self._sharers[_torch.address_of(storage)] == 1

    def _hide(self, param: Tensor, name: str) -> None:
        values = getattr(param, name)
        twin = values.untyped_storage()[:]  # the same memory, with a lock of its own
        stand_in = values.new_empty(0).set_(twin, values.storage_offset(), values.shape, values.stride())
        storages.set_locked(twin, True)
        self._twins[_torch.storage_address(values)] += 1
        self._hidden.append((param, name, values))
        setattr(param, name, stand_in)


def is_from_a_lock(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and storages.LOCKED in str(error)
