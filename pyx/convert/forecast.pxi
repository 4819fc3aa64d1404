# Makes one plan for a Trace from a price of memory, and forecasts what it holds. Each sweep is linear in the calls.
#
# 1. `appraise`, forwards: what each replay would cost, with the inputs that nothing else pays for.
# 2. `choose`, backwards: replays what costs less than the memory that it frees, and keeps the rest of what is needed.
# 3. `measure`: the bytes in use at each position of backward.
# 4. `place_cuts`, if that is too much: a replay makes all that it depends on, and holds it until it is used. Cuts end
#    such chains where the fewest bytes cross. Steps 2 and 3 are then repeated.

cdef double FLOPS_PER_BYTE = 10  # what moving a byte costs, between a CPU's figure and a GPU's in float32
cdef double LIGHT_PRICE = FLOPS_PER_BYTE * MOST_MOVED  # what is paid for a byte without a budget
cdef double TILT = 0.25  # how much less the last call is offered than the first, which orders equal layers

cdef struct Policy:
    double price  # in FLOPs, offered for a byte
    int split  # calls after this one are offered `late_price`
    double late_price
    bint heavy  # heavy ops may be replayed
    double peak  # cuts aim at it

cdef struct Forecast:
    double held, peak, cost
    int top  # the position of the peak

cdef struct Position:
    double passing  # gradients that wait for an earlier call
    double change  # of the bytes that are kept or cached, from the position before
    double rebuilt  # the bytes that replays make here, and that stay
    double burst  # the most that they hold at once, temporaries included
    # For the cuts, from the plan that has none.
    double bound  # the bytes in use here if all that was dragged so far were cached
    double dragged  # so far: bytes that are rebuilt before their nodes need them
    double ending  # bytes that cross the cuts before this position, and none after it
    double kept  # if there is a cut just before this position: the fewest bytes that all cuts so far keep
    int previous  # and the start of the stretch before it
    int queued  # a place in the queue of `place_cuts`


@cython.final
cdef class Forecaster:
    cdef Trace trace
    cdef Position* positions
    cdef int count
    cdef double aim  # of the last plan's cuts

    def __cinit__(self, Trace trace):
        cdef ValueRecord* value
        cdef int index
        self.trace, self.count = trace, trace.call_count
        self.positions = <Position*>PyMem_Calloc(self.count + 2, sizeof(Position))
        if self.positions == NULL:
            raise MemoryError
        for index in range(trace.value_count):
            value = &trace.values[index]
            if value.differentiable and value.last_read > value.born + 1:
                self.positions[value.born + 1].passing += value.nbytes
                self.positions[value.last_read].passing -= value.nbytes
        for index in range(self.count):
            self.positions[index + 1].passing += self.positions[index].passing

    def __dealloc__(self):
        PyMem_Free(self.positions)

    cdef Forecast plan(self, Policy policy) noexcept:
        """The cuts rest on an estimate, so they are tried with a few aims, and may be worse than none."""
        cdef double aim = policy.peak, best_aim = INFINITY
        cdef Forecast best, forecast
        cdef bint fits = True
        cdef int attempt
        self.appraise(policy)
        best = self.plan_for(policy, INFINITY, &fits)
        for attempt in range(3):
            if best.peak <= policy.peak or not fits:
                break
            forecast = self.plan_for(policy, aim, &fits)
            if forecast.peak < best.peak:
                best, best_aim = forecast, aim
            aim -= (attempt + 1) * (forecast.peak - policy.peak) + 0.01 * policy.peak
        self.aim = best_aim
        return best

    cdef void mark(self, Policy policy) noexcept:
        """Leaves the plan in the Trace."""
        cdef bint fits
        self.plan(policy)
        self.plan_for(policy, self.aim, &fits)

    cdef Forecast plan_for(self, Policy policy, double aim, bint* fits) noexcept:
        self.choose(policy, False)
        if aim < INFINITY:
            fits[0] = self.place_cuts(aim)
            self.choose(policy, True)
        return self.measure()

    cdef Forecast as_it_stands(self) noexcept:
        """Of what has been dropped so far."""
        cdef Trace trace = self.trace
        cdef CallRecord* call
        cdef ValueRecord* value
        cdef int at, index
        self.need_what_is_saved()
        for at in reversed(range(self.count)):
            call = &trace.calls[at]
            call.due = NEVER
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                value.replayed = value.dropped
                if value.dropped:
                    call.due = max(call.due, value.due)
            call.replayed = call.due != NEVER
            if call.replayed:
                self.need_inputs(at, ROUNDED)
        return self.measure()

    cdef inline double offer(self, Policy* policy, int at) noexcept:
        return (policy.price if at <= policy.split else policy.late_price) * (1 - TILT * at / self.count)

    cdef inline bint is_fused(self, CallRecord* reader, ValueRecord* value) noexcept:
        is_temporary = value.last_saved == NEVER and value.readers == 1 and value.maker != NEVER
        return is_temporary and reader.fusable and self.trace.calls[value.maker].fusable

    cdef void appraise(self, Policy policy) noexcept:
        cdef Trace trace = self.trace
        cdef CallRecord* call
        cdef ValueRecord* value
        cdef int at, index
        cdef double offer, freed
        for at in range(self.count):
            call, offer, freed = &trace.calls[at], self.offer(&policy, at), 0
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                value.price = INFINITY if value.gone else offer * value.nbytes
                value.best = ROUNDED if value.gone else value.fidelity
                if value.maker == at and value.last_saved != NEVER:
                    freed += value.nbytes
            self.appraise_call(call, offer)
            if call.heavy and not policy.heavy:
                call.price = INFINITY
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                if value.maker == at and call.possible:
                    value.price = min(value.price, max(0, call.price - offer * freed))
                    value.best = max(value.best, call.best)

    cdef inline void appraise_call(self, CallRecord* call, double offer) noexcept:
        cdef ValueRecord* value
        cdef int read, best_inputs = SAME_BITS
        call.possible, call.price = call.replayable, call.cost + offer * call.copies
        call.light_price = INFINITY if call.heavy or not call.replayable else call.cost + LIGHT_PRICE * call.copies
        for read in range(call.first_read, call[1].first_read):
            value = &self.trace.values[self.trace.reads[read]]
            best_inputs = min(best_inputs, value.best)
            call.possible &= not value.gone or (value.maker != NEVER and self.trace.calls[value.maker].possible)
            if value.last_saved == NEVER:
                call.price += value.price / value.readers
                call.light_price += INFINITY if value.maker == NEVER else self.trace.calls[value.maker].light_price
                if self.is_fused(call, value):
                    call.price -= min(value.price, 2 * FLOPS_PER_BYTE * value.nbytes)
                    call.light_price -= 2 * FLOPS_PER_BYTE * value.nbytes
        call.possible &= call.needs <= best_inputs  # invariant 1
        call.best = min(call.gives, best_inputs)
        if not call.possible:
            call.price = call.light_price = INFINITY

    cdef void choose(self, Policy policy, bint with_cuts) noexcept:
        cdef Trace trace = self.trace
        cdef CallRecord* call
        cdef ValueRecord* value
        cdef int at, index, need, next_cut = self.count
        cdef double freed
        cdef bint must, in_use, pays
        self.need_what_is_saved()
        for at in reversed(range(self.count)):
            call, freed, must, need, in_use = &trace.calls[at], 0, False, ROUNDED, False
            call.due = NEVER
            if with_cuts and call.cut:
                next_cut = at
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                if value.maker == at and value.due != NEVER:
                    call.due, freed = max(call.due, value.due), freed + value.nbytes
                    must |= value.gone or value.planned_need > value.fidelity
                    need, in_use = max(need, value.planned_need), in_use or value.in_use
            pays = call.price <= self.offer(&policy, at) * freed or call.light_price <= LIGHT_PRICE * freed
            pays &= freed > 0 and not in_use
            call.replayed = must or (pays and call.due <= next_cut and need <= call.best)
            if call.replayed:
                for index in range(call.first_value, call[1].first_value):
                    trace.values[index].replayed = trace.values[index].maker == at
                self.need_inputs(at, need)

    cdef void need_what_is_saved(self) noexcept:
        cdef ValueRecord* value
        cdef int index
        for index in range(self.trace.value_count):
            value = &self.trace.values[index]
            value.due = value.last_user = value.last_saved
            value.last_due = self.count if value.first_saved == NEVER else value.first_saved
            value.replayed, value.planned_need = False, value.need

    cdef inline void need_inputs(self, int at, int need) noexcept:
        cdef CallRecord* call = &self.trace.calls[at]
        cdef ValueRecord* value
        cdef int read
        for read in range(call.first_read, call[1].first_read):
            value = &self.trace.values[self.trace.reads[read]]
            value.due, value.last_due = max(value.due, call.due), min(value.last_due, call.due)
            value.last_user = max(value.last_user, at)
            value.planned_need = max(value.planned_need, need, call.needs)

    cdef Forecast measure(self) noexcept:
        """Of the calls and Values that are marked as replayed."""
        cdef Trace trace = self.trace
        cdef Position* positions = self.positions
        cdef Forecast forecast = Forecast(0, 0, 0, 0)
        cdef CallRecord* call
        cdef ValueRecord* value
        cdef int at, index
        cdef double level = 0, now
        for at in range(self.count + 1):
            positions[at].change = positions[at].rebuilt = positions[at].burst = 0
        for index in range(trace.value_count):
            value = &trace.values[index]
            if value.pinned:
                positions[value.born].change += value.nbytes
            if value.due == NEVER:
                continue
            if not value.replayed:
                positions[value.born if value.last_saved == NEVER else value.last_due].change += value.nbytes
            elif not self.is_temporary(value):
                positions[value.last_due].change += value.nbytes
                positions[trace.calls[value.maker].due + 1].change -= value.nbytes
        for at in range(self.count):
            call = &trace.calls[at]
            level += call.fixed + positions[at].change
            if call.replayed:
                level += call.copies
                forecast.cost += call.cost
                self.add_replay(call, &positions[call.due])
            now = level + self.working_bytes(at)
            if now > forecast.peak:
                forecast.peak, forecast.top = now, at
        forecast.held = level + positions[self.count].change
        return forecast

    cdef inline void add_replay(self, CallRecord* call, Position* due) noexcept:
        cdef ValueRecord* value
        cdef int index
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.replayed and value.due != NEVER and not self.is_temporary(value):
                due.rebuilt += value.nbytes
        due.burst = max(due.burst, due.rebuilt + self.temporaries_of(call))

    cdef inline bint is_temporary(self, ValueRecord* value) noexcept:
        """It is made and used up within one rebuild."""
        return value.replayed and value.last_saved == NEVER and value.last_due == self.trace.calls[value.maker].due

    cdef inline double working_bytes(self, int at) noexcept:
        """A node's saved tensors are rebuilt when it has its gradient, and has yet to make others."""
        cdef CallRecord* call = &self.trace.calls[at]
        cdef double rebuilding = self.positions[at].burst - self.positions[at].rebuilt + call.gradients / 2
        return self.positions[at].passing + max(call.gradients + call.workspace, rebuilding)

    cdef inline double temporaries_of(self, CallRecord* call) noexcept:
        cdef ValueRecord* value
        cdef double total = call.workspace
        cdef int index
        for index in range(call.first_read, call[1].first_read):
            value = &self.trace.values[self.trace.reads[index]]
            if self.is_temporary(value) and not self.is_fused(call, value):
                total += value.nbytes
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.replayed and (value.due == NEVER or self.is_temporary(value)):
                total += value.nbytes
        return total

    cdef void survey(self) noexcept:
        """Reads off the plan without cuts what `place_cuts` needs."""
        cdef Trace trace = self.trace
        cdef Position* positions = self.positions
        cdef CallRecord* call
        cdef ValueRecord* value
        cdef int at, index
        cdef double total = 0, dragged = 0, rebuilding
        for at in range(self.count):
            call = &trace.calls[at]
            rebuilding = self.temporaries_of(call) + call.gradients / 2 if call.replayed else 0
            positions[at].bound = positions[at].passing + max(call.gradients + call.workspace, rebuilding)
            positions[at].ending = 0
        for at in range(self.count):
            call = &trace.calls[at]
            total += call.fixed + call.replayed * call.copies
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                total += value.pinned * value.nbytes
                if value.due == NEVER or (value.replayed and value.last_saved == NEVER):
                    continue
                if not value.replayed:
                    total += value.nbytes
                elif call.due > value.last_saved or value.first_saved < value.last_saved:
                    total, dragged = total + value.nbytes, dragged + value.nbytes
                else:
                    positions[value.last_saved].bound += value.nbytes
            positions[at].bound += total
            positions[at + 1].dragged = dragged

    cdef double start_crossing(self, int at, int start) noexcept:
        """What the Values of this call add to a cut after it. One that is gone drags its stretch across."""
        cdef CallRecord* call = &self.trace.calls[at]
        cdef ValueRecord* value
        cdef double total = 0, stretch = self.positions[at + 1].dragged - self.positions[start].dragged
        cdef int index
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            value.crossing = value.nbytes + value.gone * stretch if value.replayed and value.last_user > at else 0
            if value.crossing:
                self.positions[value.last_user].ending += value.crossing
                total += value.crossing
        return total

    cdef double stop_crossing(self, int born, int at) noexcept:
        """What the Values of an earlier call no longer add, since an earlier cut keeps them."""
        cdef CallRecord* call = &self.trace.calls[born]
        cdef ValueRecord* value
        cdef double total = 0
        cdef int index
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.last_user > at:
                self.positions[value.last_user].ending -= value.crossing
                total += value.crossing
        return total

    cdef bint place_cuts(self, double limit) noexcept:
        """The cuts that keep the fewest bytes, by dynamic programming. Returns whether each stretch fits the limit.

        The queue has the starts that the current stretch may have. Later ones keep more, and have dragged less.
        """
        cdef Position* positions = self.positions
        cdef int at, start = 0, head = 0, tail = 0
        cdef double crossing = 0  # of the Values that were born since `start`
        cdef bint fits = True
        self.survey()
        positions[0].kept, positions[0].queued = 0, 0
        for at in range(self.count):
            while head < tail and self.burden(positions[head].queued) + positions[at].bound > limit:
                head += 1
            fits &= self.burden(positions[head].queued) + positions[at].bound <= limit
            crossing += self.start_crossing(at, positions[head].queued) - positions[at].ending
            while start < positions[head].queued:
                crossing -= self.stop_crossing(start, at)
                start += 1
            self.trace.calls[at].cut = False
            positions[at + 1].kept, positions[at + 1].previous = positions[start].kept + crossing, start
            while tail >= head and positions[positions[tail].queued].kept >= positions[at + 1].kept:
                tail -= 1
            if tail < head or self.burden(at + 1) < self.burden(positions[tail].queued):
                tail += 1
                positions[tail].queued = at + 1
        while start > 0:
            self.trace.calls[start - 1].cut = True
            start = positions[start].previous
        return fits

    cdef inline double burden(self, int start) noexcept:
        """What a stretch that starts here adds to `bound`."""
        return self.positions[start].kept - self.positions[start].dragged
