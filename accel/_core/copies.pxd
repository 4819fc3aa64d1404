from libc.stdint cimport int64_t

from .graph cimport Operand


cdef class HostCopies:
    cdef object block
    cdef char* start
    cdef int64_t used, size, total  # bytes: of the block, and of all blocks so far

    cdef add(self, Operand operand)
    cdef begin_block(self, like, int64_t least)
