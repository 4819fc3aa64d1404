from libc.stdint cimport int64_t

from accel._core.accounts cimport Accounts
from accel._core.calls cimport Call, Detail
from accel._core.graph cimport Slot, Value
from accel._core.ledger cimport Ledger
from accel._host.dlpack cimport View


cdef class Policy:
    cdef Ledger ledger

    # For each call with a large tensor, in this order.
    cdef Detail detail_for(self, Call call, View* large) except *
    cdef begin_call(self, Call call)
    cdef save(self, Call call, Slot slot, Value value, View* view)  # without a Value if it is not followed
    cdef note_results(self, Call call)  # also for calls that are not recorded
    cdef end_call(self, Call call)
    # At any time.
    cdef Value value_of(self, tensor, View* view)
    cdef note_spared(self, tensor)  # torch would keep it, and the current call does not
    cdef note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients)  # see `Accounts`
    cdef note_bypass(self, bint by_other_hooks)  # the current call goes to torch untouched
    cdef require(self, Detail detail)  # the current call will need as much in the next pass too
    cdef forget_ops(self)  # before code whose writes go unseen
    cdef finish(self)
