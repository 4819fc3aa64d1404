cdef class Private:
    cdef object tensor


cdef class Formula:
    cdef object rule, operands, masked
    cdef bint exact, smooth
