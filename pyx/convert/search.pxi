# Finds the lowest price of memory whose plan meets a budget. It tries a bounded number of plans, whatever the model.

cdef double LOWEST_PRICE = FLOPS_PER_BYTE, HIGHEST_PRICE = 1e6
cdef double NEAR_ENOUGH = 1.02  # to the floor, whose last percents can cost more than all the rest


@cython.final
cdef class Search:
    """Leaves the cheapest plan that it finds in the Trace. Limits below the floor are raised to it."""

    cdef Forecaster forecaster
    cdef readonly double held, peak  # the limits
    cdef readonly Forecast forecast  # of the best plan so far
    cdef readonly double floor  # of the peak, if that is above its limit
    cdef readonly int trials
    cdef Policy best

    def __init__(self, Trace trace, double held, double peak, bint whole=True):
        """A trace that is not `whole` only aims its cuts at the peak: a later plan can still lower that."""
        cdef int halvings = 14 if whole else 10
        self.forecaster, self.held, self.peak = Forecaster(trace), held, peak
        self.forecast = Forecast(INFINITY, INFINITY, INFINITY, 0)
        cdef Policy policy = Policy(HIGHEST_PRICE, trace.call_count, 0, False, peak)
        if not self.attempt(policy):
            policy.heavy = True
            if not self.attempt(policy):
                self.raise_limits(&policy)
        if self.floor and not whole:
            self.peak = INFINITY
        self.lower(&policy, &policy.price, halvings)
        # What comes after the peak adds nothing to it, and need not pay its price.
        policy = self.best
        policy.split, policy.late_price = self.forecast.top, policy.price
        if whole and self.forecast.held * NEAR_ENOUGH < self.held and policy.split < 0.9 * trace.call_count:
            self.lower(&policy, &policy.late_price, halvings)
        self.forecaster.mark(self.best)

    cdef bint attempt(self, Policy policy) noexcept:
        """Returns whether the plan meets the limits."""
        cdef Forecast found = self.forecaster.plan(policy)
        self.trials += 1
        if self.is_better(found):
            self.best, self.forecast = policy, found
        return found.peak <= self.peak and found.held <= self.held

    cdef bint is_better(self, Forecast found) noexcept:
        cdef Forecast best = self.forecast
        if max(found.peak, self.peak) != max(best.peak, self.peak):
            return found.peak < best.peak
        if max(found.held, self.held) != max(best.held, self.held):
            return found.held < best.held
        return found.cost < best.cost

    cdef void lower(self, Policy* policy, double* price, int halvings) noexcept:
        cdef double low = LOWEST_PRICE, high = price[0]
        for _ in range(halvings):
            price[0] = sqrt(low * high)
            if self.attempt(policy[0]):
                high = price[0]
            else:
                low = price[0]

    cdef void raise_limits(self, Policy* policy) noexcept:
        """Cuts that aim too low keep too much, so the floor is found by halving too."""
        cdef double low = self.peak
        if self.forecast.peak > self.peak:
            low = max(low, self.forecast.peak / 1024)
            while self.forecast.peak > sqrt(NEAR_ENOUGH) * low:
                policy.peak = sqrt(low * self.forecast.peak)
                self.attempt(policy[0])
                if self.forecast.peak > policy.peak:
                    low = policy.peak
            self.floor = self.forecast.peak
            for leeway in (NEAR_ENOUGH, NEAR_ENOUGH**2):  # each buys longer stretches
                self.peak = policy.peak = leeway * self.floor
                if self.attempt(policy[0]):
                    return
        if self.best.heavy:
            policy.peak = self.best.peak
        self.held = max(self.held, NEAR_ENOUGH * self.forecast.held)
