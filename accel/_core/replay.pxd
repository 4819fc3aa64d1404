from .graph cimport Operand, Value

cdef restore(Value value, bint faithfully=*)
cdef restore_dependents(Value value)
cdef adopt_orphans(list orphans)
cdef bint can_fuse(Operand operand) noexcept
