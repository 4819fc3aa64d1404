# Ranges of work on torch's OpenMP pool.

from cython.parallel cimport prange
from libc.stdint cimport int64_t

ctypedef void (*RangeFunction)(int64_t* slots, int64_t first, int64_t end) noexcept nogil


cdef inline void run_ranges(RangeFunction function, int64_t* slots, int64_t items, int threads) noexcept nogil:
    """Splits as torch does, evenly and in order, so that a thread finds its share of a tensor in its cache."""
    cdef int part
    if threads <= 1 or items <= 1:
        function(slots, 0, items)
    else:
        # The whole team even for few items: libgomp rebuilds its pool whenever the size changes.
        for part in prange(threads, num_threads=threads, schedule="static"):
            function(slots, items * part // threads, items * (part + 1) // threads)


cdef inline void run_on_demand(RangeFunction function, int64_t* slots, int64_t items, int threads) noexcept nogil:
    """Hands out small ranges as threads fall idle, so that a slow core does not hold up the rest."""
    cdef int part, parts = 32 * threads
    for part in prange(parts, num_threads=threads, schedule="dynamic"):
        function(slots, items * part // parts, items * (part + 1) // parts)
