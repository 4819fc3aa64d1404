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
    cdef int gives, needs  # as an Op's
    cdef object masked  # the masked op whose forward the rule is

    def __init__(self, rule, operands, *, bint exact=False, bint smooth=True, masked=None):
        """It is `exact` if this very rule computed the result, and `smooth` if an operand's rounding stays that."""
        self.rule, self.operands, self.masked = rule, operands, masked
        self.gives, self.needs = SAME_BITS if exact else ROUNDED, ROUNDED if smooth else SAME_BITS
