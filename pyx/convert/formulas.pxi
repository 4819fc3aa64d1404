# How accel's own ops describe their results.


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Private:
    """An operand of a Formula that nobody else can change, so that it need not be copied."""

    cdef object tensor

    def __init__(self, tensor):
        self.tensor = tensor


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Formula:
    """A result as `rule(*operands)`, element by element."""

    cdef object rule, operands
    cdef bint exact  # this very rule computed the result, so it gives the same bits again
    cdef bint smooth  # a rounding error in an operand stays one
    cdef object masked  # the masked op whose forward the rule is

    def __init__(self, rule, operands, *, bint exact=False, bint smooth=True, masked=None):
        self.rule, self.operands, self.exact, self.smooth, self.masked = rule, operands, exact, smooth, masked
