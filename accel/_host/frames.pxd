cdef object current


cdef class ThreadState:
    cdef public object forward  # a weak reference to the ActiveCall of the outermost converted module, or None
    cdef public object generation  # likewise, of one that is left alone since it has too few rows to defer
    cdef public bint replacing  # `set_replace_torch` is on
    cdef public bint disabled  # a plain pass is being measured, which overrules both
    cdef unsigned long thread

    cpdef bint on_own_thread(self)
    cpdef bint in_forward(self) except -1
    cpdef bint in_generation(self) except -1
    cpdef bint is_wanted(self) except -1
