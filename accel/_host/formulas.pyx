"""How accel's own ops describe their results to `convert`."""

cimport cython


@cython.no_gc
@cython.freelist(16)
cdef class Formula:
    """A result as `rule(*operands)`, element by element.

    It is `exact` if this very rule computed the result, and `smooth` if a rounding error in an operand stays one.
    If it is `private`, nobody else can change any operand but the first. `masked` is the masked op behind the rule.
    """

    def __init__(self, rule, operands, *, bint exact=False, bint smooth=True, bint private=False, masked=None):
        self.rule, self.operands, self.masked = rule, operands, masked
        self.exact, self.smooth, self.private = exact, smooth, private
