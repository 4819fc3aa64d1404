from accel._core.calls cimport Call
from accel._core.ledger cimport Ledger
from accel._core.policy cimport Policy
from accel._host.frames cimport ThreadState


cdef class Recorder:
    cdef readonly Ledger ledger
    cdef Policy policy
    cdef ThreadState thread
    cdef object replayer, declaration_of
    cdef Call current
    cdef bint blind  # inside a call whose inner calls go unseen
    cdef bint was_bypassed  # the last call that asked
    cdef int device  # the last one that was found to have kernels
    cdef set cast_weights  # by id
