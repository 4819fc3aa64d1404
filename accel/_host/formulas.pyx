"""How accel's own ops describe their results to `convert`."""

cimport cython


@cython.no_gc
@cython.freelist(16)
cdef class Private:
    """An operand of a Formula that nobody else can change, so that it need not be copied."""

    def __init__(self, tensor):
        self.tensor = tensor


@cython.no_gc
@cython.freelist(16)
cdef class Formula:
    """A result as `rule(*operands)`, element by element.

    It is `exact` if this very rule computed the result, and `smooth` if a rounding error in an operand stays one.
    `masked` is the masked op whose forward the rule is.
    """

    def __init__(self, rule, operands, *, bint exact=False, bint smooth=True, masked=None):
        self.rule, self.operands, self.exact, self.smooth, self.masked = rule, operands, exact, smooth, masked
