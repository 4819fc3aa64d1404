from libc.stdint cimport int64_t

from .._host.dlpack cimport View
from .calls cimport Call, Detail
from .graph cimport Slot, Value
from .ledger cimport Ledger


cdef class Policy:
    cdef Ledger ledger
    cdef bint replays_all  # it wants an Op for every call that can have one
    cdef bint follows_small  # tensors too

    # For each call with a large tensor, in this order.
    cdef Detail detail_for(self, Call call, View* large) except *
    cdef note_bypass(self, bint by_other_hooks)  # it goes to torch untouched after all
    cdef begin_call(self, Call call)
    cdef save(self, Call call, Slot slot, Value value, View* view)
    cdef note_results(self, Call call)  # also for calls that are not recorded
    cdef end_call(self, Call call)
    # At any time.
    cdef Value value_of(self, tensor, View* view)
    cdef note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients)  # see `Accounts`
    cdef note_small(self, int64_t saved, int64_t joined)  # see `Accounts`
    cdef bint repeats_a_step(self) noexcept  # so far
    cdef forget_ops(self)  # before code whose writes go unseen
    cdef successor(self)  # if a backward inside forward ends it: makes a Policy for the calls that follow
    cdef finish(self)


cdef class Schedule:
    cdef list signatures
    cdef bytearray details
    cdef int misses  # passes that skipped calls on its word, and then took another path


cdef class DropCheap(Policy):
    cdef list waiting  # the refused Rebuilds that miss a kept input
    cdef Schedule schedule, last, next  # the model's; a copy, while it matches; this pass, while all is recorded
    cdef int bypasses

    cdef require_at(self, int64_t position, Detail detail)
    cdef require_saves_of(self, Value value)
    cpdef note_save(self, Slot slot, Value value, int need, int64_t position)
    cdef decide(self, Value value)
    cdef reconsider(self, Value kept)
