# What a model's budget carries from one step to the next.


@cython.final
cdef class Allowance:
    cdef readonly object share, size
    cdef readonly int64_t floor  # if a size cannot be met, the least that can
    cdef public bint overruled  # someone else's saved-tensor hooks took some calls
    cdef readonly int64_t searches, calls_planned  # so far
    cdef readonly Forecast forecast  # of the last plan
    cdef readonly Trace last
    cdef readonly double held, peak  # the limits for `last`
    cdef bint is_planned  # `last` has the plan for a step like it
    cdef bint is_plain  # which is to drop only what is cheap

    def __init__(self, share, size):
        self.share, self.size = share, size

    cdef Search search(self, Trace trace, double held, double peak, bint whole=True):
        cdef Search search = Search(trace, held, peak, whole)
        self.searches, self.calls_planned = self.searches + 1, self.calls_planned + trace.call_count
        self.forecast = search.forecast
        return search

    cdef plan_ahead(self):
        if not self.is_planned:
            self.last.rewind()
            floor = self.search(self.last, self.held, self.peak).floor
            self.is_planned = True
            if self.size is not None and floor:
                self.floor = <int64_t>(NEAR_ENOUGH * floor)
