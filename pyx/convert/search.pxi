# Finds the lowest price of memory whose plan meets a budget. It tries a bounded number of plans, whatever the model.

cdef double LOWEST_PRICE = FLOPS_PER_BYTE, HIGHEST_PRICE = 1e6
cdef double NEAR_ENOUGH = 1.05  # to the floor, whose last percents can cost more than all the rest


@cython.final
cdef class Search:
    """Leaves the cheapest plan that it finds in the Trace. Limits below the floor are raised to it."""

    cdef Forecaster forecaster
    cdef readonly double held, peak  # the limits
    cdef readonly Forecast forecast  # of the best plan so far
    cdef readonly double floor  # of the peak, if that is above its limit
    cdef readonly int trials
    cdef Policy best
    cdef bint whole

    def __init__(self, Trace trace, double held, double peak, bint whole=True):
        """A trace that is not `whole` only aims its cuts at the peak: a later plan can still lower that."""
        cdef Policy policy = Policy(HIGHEST_PRICE, trace.call_count, 0, False, peak), lowest
        self.forecaster, self.held, self.peak, self.whole = Forecaster(trace), held, peak, whole
        self.forecast = Forecast(INFINITY, INFINITY, INFINITY, 0)
        if not self.attempt(policy):
            policy.heavy = True
            if not self.attempt(policy):
                self.raise_limits(&policy)
        lowest = self.best  # the plan that found the floor may be of another kind
        self.economise(policy)
        if lowest.split != policy.split or lowest.peak != policy.peak or lowest.price != policy.price:
            self.economise(lowest)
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

    cdef void economise(self, Policy policy) noexcept:
        self.lower(&policy, &policy.price)
        if not self.whole:
            return
        # What comes after the peak adds nothing to it, and need not pay its price.
        cdef Forecast found = self.forecaster.plan(policy)
        if found.held * NEAR_ENOUGH < self.held and found.top < 0.9 * policy.split:
            policy.split, policy.late_price = found.top, policy.price
            self.lower(&policy, &policy.late_price)
        # Nor does a replay just before it help, whose result is back by then.
        cdef int low = 0, high = policy.split
        while high - low > 1 + self.forecaster.count // 256:
            policy.split = (low + high) // 2
            if self.attempt(policy):
                high = policy.split
            else:
                low = policy.split

    cdef void lower(self, Policy* policy, double* price) noexcept:
        cdef double low = LOWEST_PRICE, high = price[0]
        for _ in range(14 if self.whole else 10):
            price[0] = sqrt(low * high)
            if self.attempt(policy[0]):
                high = price[0]
            else:
                low = price[0]
        price[0] = high

    cdef void raise_limits(self, Policy* policy) noexcept:
        """And sets the aim of the policy's cuts."""
        if self.forecast.peak > self.peak:
            self.find_floor(policy[0])
        if self.forecast.peak > self.peak:
            self.floor = self.forecast.peak
            self.peak = policy.peak = NEAR_ENOUGH * self.floor
            self.attempt(policy[0])
        if self.forecast.held > self.held:
            self.held = NEAR_ENOUGH * self.forecast.held
        if self.floor and not self.whole:
            self.peak = INFINITY

    cdef void find_floor(self, Policy policy) noexcept:
        """Cuts that aim too low keep too much, so their aim is found by halving too."""
        cdef double low = max(self.peak, self.forecast.peak / 1024)
        cdef Policy partial
        cdef int step
        while self.forecast.peak > 1.01 * low:
            policy.peak = sqrt(low * self.forecast.peak)
            self.attempt(policy)
            if self.forecast.peak > policy.peak:
                low = policy.peak
        # Where no cut holds, as among DenseNet's shortcuts, it is better to replay only the cheap or the early calls.
        policy.peak = low
        for step in range(1, 7):
            partial = policy
            partial.price = LOWEST_PRICE * 4**step
            self.attempt(partial)
            partial = policy
            partial.split = self.forecaster.count * step // 7
            self.attempt(partial)
