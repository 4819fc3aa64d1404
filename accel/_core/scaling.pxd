from .trace cimport Trace


cpdef link_alike(Trace trace)
cdef double take_sizes(Trace past, Trace live, int at) noexcept
cdef void rescale(Trace past, int start) noexcept
cdef void take_state(Trace past, Trace live) noexcept
