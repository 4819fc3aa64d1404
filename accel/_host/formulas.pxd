cdef class Formula:
    cdef object rule, operands, masked
    cdef bint exact, smooth, private
