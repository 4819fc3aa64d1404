from .graph cimport Op


cdef class SlotGroup:
    cdef object __weakref__
    cdef list slots  # weakly
    cdef str name  # of the call, if it is opaque
    cdef set asked  # the positions of those that the node has asked for
    cdef bint lingers  # they stay after that
    cdef Op op  # if the node may compare, the call that it belongs to
    cdef list inputs, made  # then, by position among the Slots: the Value that the op reads, or None; the output_nr
    cdef dict constants  # the op's other inputs, which their ops make from nothing
    cdef dict replayed, served  # by position: from the op's replay; what the node has had
    cdef long backward  # whose replay that was

    cdef compare_within(self, Op op, list inputs, list made, dict constants)
    cdef give(self, slot)
    cdef dict unpack_all(self)
    cdef take_from_one_run(self, dict slots, dict tensors)
    cdef protect_readers(self, dict slots, dict tensors)
    cdef list stale_positions(self)
