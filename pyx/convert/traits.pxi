# An op's declaration, in the form that the recorder reads at each call.

cpdef enum Effect:  # what a callable may do to its arguments
    QUERY  # changes nothing, and makes nothing that could be saved
    VIEW  # returns views, or something that is not worth following
    READS
    WRITES  # to its first argument, with a new version
    BACKWARD  # runs autograd, whose hooks go unseen
    UNKNOWN  # may write to any argument, now or later, unseen

cpdef enum Fidelity:  # of a rebuilt tensor to that of forward (invariant 1)
    ROUNDED  # right to rounding, as from a fused chain
    SAME_CALLS  # what torch could have given: a heavy op may pick another algorithm, or add in another order
    SAME_BITS


@cython.final
cdef class ForKnownKeywords:
    """Calls `function`, unless the call has a keyword that is not `known`."""

    cdef object function, otherwise
    cdef frozenset known

    def __init__(self, function, frozenset known, otherwise):
        self.function, self.known, self.otherwise = function, known, otherwise

    cdef call(self, tuple args, dict kwargs):
        for name in kwargs:
            if name not in self.known:
                return self.otherwise
        return PyObject_Call(self.function, args, kwargs)

    def __call__(self, *args, **kwargs):
        return self.call(args, kwargs)


cdef inline consult(trait, tuple args, dict kwargs):
    """A trait is a constant, or a function of the call's arguments."""
    if type(trait) is ForKnownKeywords:
        return (<ForKnownKeywords>trait).call(args, kwargs)
    return trait if trait is True or trait is False or trait is None else PyObject_Call(trait, args, kwargs)


@cython.final
cdef class Traits:
    """See `Declaration` for the fields."""

    cdef object declaration, name, smooth, continuous, reads_only_shape, autocast, route, composite, formula
    cdef Effect effect
    cdef bint saves, saves_factors, saves_only_inputs, saves_result, saves_copy, repeats, copies, reads_statistics
    cdef object products, draws, settings, torch_keeps, result_bytes
    cdef bint updates_others, flattens_batches, keeps_input_instead, moves
    cdef double work, workspace

    def __init__(self, declaration):
        self.declaration, self.name, self.effect = declaration, declaration.name, declaration.effect
        self.saves, self.saves_only_inputs = declaration.saves, declaration.saves_only_inputs
        self.saves_factors, self.updates_others = declaration.saves_factors, declaration.updates_others
        self.saves_result, self.saves_copy = declaration.saves_result, declaration.saves_copy
        self.smooth, self.reads_only_shape = declaration.smooth, declaration.reads_only_shape
        self.autocast, self.route, self.composite = declaration.autocast, declaration.route, declaration.composite
        self.repeats, self.work, self.copies = declaration.repeats, declaration.work, declaration.copies
        self.formula, self.reads_statistics = declaration.formula, declaration.reads_statistics
        self.products, self.continuous = declaration.products, declaration.continuous
        self.draws, self.settings, self.workspace = declaration.draws, declaration.settings, declaration.workspace
        self.torch_keeps, self.result_bytes = declaration.torch_keeps, declaration.result_bytes
        self.flattens_batches, self.moves = declaration.flattens_batches, declaration.moves
        self.keeps_input_instead = declaration.keeps_input_instead

    cdef int need_of(self, tuple args, dict kwargs) except -1:
        """The Fidelity that a call needs, of what it reads or saves."""
        if consult(self.smooth, args, kwargs):
            return ROUNDED
        return SAME_CALLS if consult(self.continuous, args, kwargs) else SAME_BITS
