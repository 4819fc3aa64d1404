from libc.stdint cimport int64_t

from .calls cimport Call, CompiledDeclaration
from .policy cimport Policy


cdef class OpaqueCall:
    cdef Policy policy
    cdef Call call
    cdef list guards, borrowed  # the latter are Wires
    cdef set known  # the addresses of the storages that it was given, has allocated, or has a Guard for
    cdef set born, written  # of those: allocated, and written to, by calls that were seen
    cdef object caller, random_state, traffic  # as it began
    cdef bint is_compiled, has_drawn
    cdef long newest_node
    cdef list allocations  # the large ones of calls that were seen: a weak reference to the storage, and its bytes
    cdef int64_t most_allocated

    cdef make(self, mode, replayer)
    cdef pass_on(self, CompiledDeclaration declared, func, tuple args, dict kwargs)
    cdef note_use(self, tensor, bint is_written)

    cdef int64_t allocated(self) except -1
    cdef note_effects(self, CompiledDeclaration declared, func, tuple args, dict kwargs)
    cdef note_filling(self, CompiledDeclaration declared, tensor, bint is_out)
    cdef begin(self)
    cdef guard(self, tensor, bint is_given)
    cdef run(self, mode, tuple args, dict kwargs)
    cdef end(self)
    cdef collect_saved(self)
    cdef settle_storages(self, bint has_talked)
