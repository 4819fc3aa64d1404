from libc.stdint cimport int64_t

from .._host.dlpack cimport View
from .._host.tripwires cimport Tripwires
from .graph cimport External, Slot, Value

cdef copy_in_place_of(Slot slot, alias)
cdef copy_if_others_reach_it(Value value)


cdef class Ledger:
    cdef dict values  # by the address of the storage
    cdef dict externals  # by that address, and then by the id of the tensor
    cdef dict copies  # under a budget: the last private copy of the small operand at each address
    cdef set inputs  # the addresses of the outermost module's arguments
    cdef list orphans
    cdef list substituted  # weakly: the Values with a Slot that is a substitute
    cdef Tripwires wires
    cdef int64_t position  # counts the calls with a large tensor
    cdef int clock  # the policy's own count of calls; 0 while it is the one that lets go of tensors
    cdef readonly int64_t ours  # the bytes that were claimed for this forward pass, and are still alive
    cdef int escapes, external_escapes  # so far
    cdef bint follows_all  # as under a budget: also complex views of floats, and any view of integers
    cdef bint may_drop_later  # the results of calls that have already run

    cpdef leave(self, address, reference=*)
    cdef Value find(self, tensor)
    cdef Value begin(self, tensor, View* view)
    cdef Value value_of(self, tensor, View* view)
    cdef External external_of(self, tensor, View* view, bint is_saved)
    cdef void claim(self, Value value) noexcept
    cdef note_births(self, result, tuple args, dict kwargs)
    cdef before_write(self, tensor, bint unseen, bint by_storage=*)
    cdef after_write(self, tensor, old_storage)
    cdef close(self)
