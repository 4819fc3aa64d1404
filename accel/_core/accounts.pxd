from libc.stdint cimport int64_t, uint64_t

from .._host.dlpack cimport View
from .calls cimport Call
from .graph cimport Value
from .ledger cimport Ledger
from .solver cimport Trace


cdef class Accounts:
    cdef Ledger ledger
    cdef readonly Trace trace
    cdef list values  # as the trace numbers them
    cdef uint64_t signature  # of all calls so far
    cdef readonly double torch_held, torch_peak  # what plain torch would need so far
    cdef double unfollowed  # the bytes that are held, and are in no Value's own storage
    cdef readonly double small  # the bytes of small tensors that nodes may have saved
    cdef readonly double joined  # those of large ones that have no Op, since they are joined from small ones
    cdef set small_saved  # the addresses of those that are saved
    cdef readonly double largest, recent  # results
    # Of the current call.
    cdef list saved
    cdef int64_t gradients, weight_gradients
    cdef int first_new  # the Values from this one on were not among its arguments

    cdef Value value_of(self, tensor, View* view)
    cdef begin_call(self, Call call)
    cdef note_save(self, Call call, Value value, tensor, View* view)
    cdef void note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients) noexcept
    cdef note_results(self, Call call)
    cdef end_call(self, Call call)
    cdef update_trace(self)
