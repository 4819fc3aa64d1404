from libc.stdint cimport int64_t, uint64_t

from .._host.dlpack cimport View
from .calls cimport Call
from .graph cimport Value
from .ledger cimport Ledger
from .trace cimport Trace


cdef class Accounts:
    cdef Ledger ledger
    cdef readonly Trace trace
    cdef list values  # as the trace numbers them
    cdef readonly uint64_t signature, kind  # see `CallRecord`
    cdef readonly double torch_held, torch_peak  # what plain torch would need so far
    cdef readonly double unsaved  # at the last update: what the model holds, and torch would not save
    cdef double unfollowed  # the bytes that are held, and are in no Value's own storage
    cdef readonly double small  # the bytes of small tensors that nodes may have saved
    cdef readonly double joined  # those of large ones that have no Op, since they are joined from small ones
    cdef set small_saved  # the addresses of those that are saved
    cdef readonly double largest, recent  # results
    cdef dict expansions  # by kind of call, and by op: the bytes that it allocates, over those of its arguments
    cdef list in_variables  # Values that the model held at the last look
    cdef int first_unseen  # the index of the first Value since then
    # Of the current call.
    cdef list saved
    cdef int64_t gradients, weight_gradients
    cdef int64_t given  # the bytes of its arguments, if its footprint was asked for
    cdef int first_new  # the Values from this one on were not among its arguments

    cdef double expect_footprint(self, Call call) except -1
    cdef Value value_of(self, tensor, View* view)
    cdef look_for_variables(self)
    cdef begin_call(self, Call call)
    cdef note_save(self, Call call, Value value, tensor, View* view)
    cdef void note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients) noexcept
    cdef note_results(self, Call call)
    cdef end_call(self, Call call)
    cdef update_trace(self)


cdef bint is_in_use(Value value) except -1
