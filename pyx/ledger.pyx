"""The Value that each live storage has just now."""

from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t, uintptr_t

from functools import partial

import torch

from accel import _torch
from accel._host.graph import Value
from accel._host.views import current_stream


cdef class Ledger:
    cdef dict values  # the id of a storage -> its Value; an entry goes when the storage does
    cdef list orphans

    def __init__(self, list orphans):
        self.values, self.orphans = {}, orphans

    cpdef find(self, storage):
        return self.values.get(<uintptr_t><void*>storage)

    cdef enter(self, storage, op):
        key = <uintptr_t><void*>storage
        value = self.values[key] = Value(storage.nbytes(), op)
        value.storage, value.orphans = PyWeakref_NewRef(storage, partial(self.values.pop, key)), self.orphans
        return value

    cpdef begin(self, tensor, op):
        """A new Value for the tensor's storage, which `op` has made, if that is known."""
        value = self.enter(tensor.untyped_storage(), op)
        value.version, value.dtype, value.stream = tensor._version, tensor.dtype, current_stream(tensor)
        if op is not None:
            value.live = PyWeakref_NewRef(tensor, None)
        return value

    cpdef value_of(self, tensor):
        """The Value of an ordinary tensor, or None if its storage cannot be followed."""
        if tensor.is_inference():  # it has no version
            return None
        value = self.find(tensor.untyped_storage())
        if value is None:
            return self.begin(tensor, None)
        if value.escaped:
            return None
        if value.version == tensor._version and value.dtype is tensor.dtype and value.stream == current_stream(tensor):
            return value
        self.before_write(tensor, True)  # it was written unseen, or is used in a way that a replay would not repeat
        return None

    cpdef before_write(self, tensor, bint unseen=False):
        """Call before a write to `tensor`; with `unseen`, before giving it to code that may write at any time."""
        if not _torch.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        value = self.find(storage)
        if value is not None:
            if value.escaped:
                return
            if value.is_needed:
                with torch.inference_mode(False):  # what is held from here on needs a version counter
                    value.retire(tensor, unseen)
            value.live = None
            del self.values[<uintptr_t><void*>storage]
        if unseen:
            escaped = self.enter(storage, None)
            escaped.escaped = True
            escaped.refusal = "it went to code that may change it unseen, such as .data, numpy or a custom op"

    def forget_ops(self):
        """Call before code whose writes go unseen. What is already dropped stays so."""
        for value in list(self.values.values()):
            if not value.dropped:
                value.op = None

    def clear(self):
        self.values.clear()
