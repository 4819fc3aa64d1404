# cython: infer_types=True, nonecheck=False
"""Makes a plan from a trace of bare numbers and a price of memory, and forecasts what it holds.

1. `appraise`, forwards: what each replay would cost, with the inputs that nothing else pays for.
2. `choose`, backwards: replays what costs less than the memory that it frees, and keeps the rest of what is needed.
3. `measure`: the bytes in use at each position of backward.
4. `place_checkpoints`, if that is too much: a replay makes all that it depends on, and holds it until it is used.
   Checkpoints split such chains into segments where the fewest bytes cross. Steps 2 and 3 are then repeated.

Each sweep is linear in the calls.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY

from .trace cimport FLOPS_PER_BYTE, MOST_MOVED, NEVER, PERFECT, CallRecord, Trace, ValueRecord

cdef double LIGHT_PRICE = FLOPS_PER_BYTE * MOST_MOVED  # what is paid for a byte without a budget
cdef double TILT = 0.25  # how much less the last call is offered than the first, which orders equal layers
LOWEST_PRICE = FLOPS_PER_BYTE


cdef struct Position:
    double passing  # gradients that wait for an earlier call
    double change  # of the bytes that are kept or cached, from the position before
    double rebuilt  # the bytes that replays make here, and that stay
    double rebuilding  # the most that they hold at once, temporaries included
    # For the checkpoints, from the plan that has none.
    double bound  # the bytes in use here if all that was rebuilt early so far were cached
    double early  # so far: bytes that are rebuilt before their nodes need them
    double ending  # bytes that cross the checkpoints before this position, and none after it
    double kept  # with a checkpoint just before this position: the fewest bytes that all of them so far keep
    int previous  # and the start of the segment before it
    int queued  # a place in the queue of `place_checkpoints`


@cython.freelist(8)
cdef class Forecast:
    cdef readonly double held, peak, cost  # bytes after forward, and at most; FLOPs
    cdef readonly double guessed, of_weights  # parts of that peak: a call's workspace, and its weights' gradients
    cdef readonly int top  # the position of the peak
    cdef readonly bint is_in_forward  # that peak
    cdef readonly bint is_heavy  # some replay is
    cdef readonly bint is_aim_too_low  # some segment is over it, wherever the checkpoints are


@cython.final
cdef class Solver:
    cdef Trace trace
    cdef Position* positions
    cdef int count
    cdef double price, late_price  # see `Offer`
    cdef int split
    cdef bint heavy
    cdef const unsigned char* marks  # if not NULL, they say what to replay, in place of the prices
    cdef bint fits  # each segment of the last plan fits the aim of its checkpoints

    def __cinit__(self, Trace trace not None):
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

    def plan(self, offer, bint marks=False):
        """With `marks`, the plan is left in the Trace.

        Checkpoints rest on an estimate, so they are tried with a few aims, and may be worse than none.
        """
        cdef double peak, aim, best_aim = INFINITY
        self.price, self.split, self.late_price, self.heavy, peak = offer
        self.appraise()
        self.fits, aim, is_aim_too_low = True, peak, False
        best = self.plan_for(INFINITY)
        for attempt in range(3):
            if best.peak <= peak or not self.fits:
                break
            forecast = self.plan_for(aim)
            is_aim_too_low |= attempt == 0 and not self.fits
            if forecast.peak < best.peak:
                best, best_aim = forecast, aim
            aim -= (attempt + 1) * (forecast.peak - peak) + 0.01 * peak
        best.is_aim_too_low = is_aim_too_low
        return self.plan_for(best_aim) if marks else best

    cdef Forecast plan_for(self, double aim):
        self.choose(False)
        if aim < INFINITY:
            self.fits = self.place_checkpoints(aim)
            self.choose(True)
        return self.measure()

    def follow(self, bytes marks not None):
        """Marks an earlier plan in the Trace, as far as what has been done allows, and returns its Forecast."""
        if len(marks) != self.trace.value_count:
            raise ValueError("the plan is for other calls")
        self.price, self.split, self.heavy, self.marks = 0, self.count, True, marks
        self.appraise()
        self.choose(False)
        self.marks = NULL
        return self.measure()

    def keep_all(self):
        """`follow`, for the plan that replays nothing."""
        return self.follow(bytes(self.trace.value_count))

    def bytes_by_call(self, Forecast forecast):
        """Who has made what is in use under the plan that is marked: at this peak, or with None after forward."""
        cdef Trace trace = self.trace
        cdef int top = self.count - 1 if forecast is None else forecast.top
        cdef bint in_backward = forecast is not None and not forecast.is_in_forward
        cdef list shares = [trace.calls[at].fixed for at in range(top + 1)]
        cdef bint is_there
        for index in range(trace.calls[top + 1].first_value):
            value = &trace.values[index]
            is_there = value.held_anyway or (value.needed_at != NEVER and not value.replayed)
            if forecast is not None and forecast.is_in_forward:
                is_there |= value.last_alive >= top
            elif in_backward and value.needed_at != NEVER and value.replayed:
                is_there |= value.needed_until <= top <= trace.calls[value.maker].replayed_at
            shares[value.born] += value.nbytes * is_there
        if in_backward:
            shares[top] += trace.calls[top].gradients + trace.calls[top].workspace
        return shares

    def as_it_stands(self):
        """The Forecast for what has been dropped so far."""
        cdef Trace trace = self.trace
        self.need_what_is_saved()
        for at in reversed(range(self.count)):
            call = &trace.calls[at]
            call.replayed_at = NEVER
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                value.replayed = value.dropped
                if value.dropped:
                    call.replayed_at = max(call.replayed_at, value.needed_at)
            call.replayed = call.replayed_at != NEVER
            if call.replayed:
                self.need_inputs(at, 0)
        return self.measure()

    cdef inline double offer(self, int at) noexcept:
        return (self.price if at <= self.split else self.late_price) * (1 - TILT * at / self.count)

    cdef inline bint is_fused(self, CallRecord* reader, ValueRecord* value) noexcept:
        cdef bint is_temporary = value.last_saved == NEVER and value.readers == 1 and value.maker != NEVER
        return is_temporary and reader.fusable and self.trace.calls[value.maker].fusable

    cdef void appraise(self) noexcept:
        cdef Trace trace = self.trace
        cdef double offer, freed
        for at in range(self.count):
            call = &trace.calls[at]
            offer, freed = self.offer(at), 0
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                value.price = INFINITY if value.gone else offer * value.nbytes
                value.best = 0 if value.gone else value.fidelity
                if value.maker == at and value.last_saved != NEVER:
                    freed += value.nbytes
            self.appraise_call(call, offer)
            if call.heavy and not self.heavy:
                call.price = INFINITY
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                if value.maker == at and call.possible:
                    value.price = min(value.price, max(0, call.price - offer * freed))
                    value.best = max(value.best, call.best)

    cdef inline void appraise_call(self, CallRecord* call, double offer) noexcept:
        cdef int best_inputs = PERFECT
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
        call.possible &= call.needs <= best_inputs
        call.best = min(call.gives, best_inputs)
        if not call.possible:
            call.price = call.light_price = INFINITY

    cdef void choose(self, bint with_checkpoints) noexcept:
        cdef Trace trace = self.trace
        cdef int need, next_checkpoint = self.count
        cdef double freed
        cdef bint must, forced, stays, pays
        self.need_what_is_saved()
        for at in reversed(range(self.count)):
            call = &trace.calls[at]
            call.replayed_at, freed, must, need = NEVER, 0, False, 0
            if with_checkpoints and call.checkpoint:
                next_checkpoint = at
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                value.replayed = value.maker == at
                if not value.replayed or value.needed_at == NEVER:
                    continue
                # One result may be kept while others come back, as a compiled block's output is.
                forced = value.gone or value.planned_need > value.fidelity
                stays = value.is_pinned or value.needed_at > next_checkpoint
                stays = stays if self.marks == NULL else not self.marks[index]
                if forced or not (value.in_use or stays or value.planned_need > call.best):
                    call.replayed_at, freed = max(call.replayed_at, value.needed_at), freed + value.nbytes
                    must, need = must or forced, max(need, value.planned_need)
                else:
                    value.replayed = False
            pays = call.price <= self.offer(at) * freed or call.light_price <= LIGHT_PRICE * freed
            pays = pays if self.marks == NULL else call.possible
            call.replayed = must or (pays and freed > 0)
            if call.replayed:
                self.need_inputs(at, need)
            else:
                for index in range(call.first_value, call[1].first_value):
                    trace.values[index].replayed = False
                if call.from_one_run:
                    self.pin_inputs(at)

    cdef inline double saved_results(self, int at) noexcept:
        cdef double total = 0
        for index in range(self.trace.calls[at].first_value, self.trace.calls[at + 1].first_value):
            value = &self.trace.values[index]
            total += value.nbytes if value.maker == at and value.first_saved == at else 0
        return total

    cdef void pin_inputs(self, int at) noexcept:
        cdef double kept = self.saved_results(at)
        for read in range(self.trace.calls[at].first_read, self.trace.calls[at + 1].first_read):
            value = &self.trace.values[self.trace.reads[read]]
            value.is_pinned |= value.first_saved <= at <= value.last_saved and value.nbytes < kept

    cdef bint has_saved_a_replayed_input(self, int at) noexcept:
        for read in range(self.trace.calls[at].first_read, self.trace.calls[at + 1].first_read):
            value = &self.trace.values[self.trace.reads[read]]
            if value.replayed and value.first_saved <= at <= value.last_saved:
                return True
        return False

    cdef void need_what_is_saved(self) noexcept:
        for index in range(self.trace.value_count):
            value = &self.trace.values[index]
            value.needed_at = value.last_user = value.last_saved
            value.needed_until = self.count if value.first_saved == NEVER else value.first_saved
            value.replayed, value.is_pinned, value.planned_need = False, False, value.need

    cdef inline void need_inputs(self, int at, int need) noexcept:
        cdef CallRecord* call = &self.trace.calls[at]
        for read in range(call.first_read, call[1].first_read):
            value = &self.trace.values[self.trace.reads[read]]
            value.needed_at = max(value.needed_at, call.replayed_at)
            value.needed_until = min(value.needed_until, call.replayed_at)
            value.last_user = max(value.last_user, at)
            value.planned_need = max(value.planned_need, need, call.needs)

    cdef Forecast measure(self):
        """Of the calls and Values that are marked as replayed."""
        cdef Trace trace = self.trace
        cdef Position* positions = self.positions
        cdef Forecast forecast = Forecast.__new__(Forecast)
        cdef double level = 0, now
        for at in range(self.count + 1):
            positions[at].change = positions[at].rebuilt = positions[at].rebuilding = 0
        for index in range(trace.value_count):
            value = &trace.values[index]
            if value.held_anyway:
                positions[value.born].change += value.nbytes
            if value.needed_at == NEVER:
                continue
            if not value.replayed:
                positions[value.born if value.last_saved == NEVER else value.needed_until].change += value.nbytes
            elif not self.is_temporary(value):
                positions[value.needed_until].change += value.nbytes
                positions[trace.calls[value.maker].replayed_at + 1].change -= value.nbytes
        for at in range(self.count):
            call = &trace.calls[at]
            level += call.fixed + positions[at].change
            if call.replayed:
                level += call.copies
                forecast.cost += call.cost
                forecast.is_heavy |= call.heavy
                self.add_replay(call, &positions[call.replayed_at])
            now = level + self.working_bytes(at)
            if call.from_one_run and not call.replayed and self.has_saved_a_replayed_input(at):
                now += self.saved_results(at)
            if now > forecast.peak:
                forecast.peak, forecast.top = now, at
                forecast.guessed, forecast.of_weights = call.workspace, self.for_weights(call)
        forecast.held = level + positions[self.count].change
        if trace.counts_forward:
            self.measure_forward(forecast)
        return forecast

    cdef void measure_forward(self, Forecast forecast) noexcept:
        """What is kept so far, and what the model's variables hold. Any call's copies stay until forward ends."""
        cdef Trace trace = self.trace
        cdef double level = 0
        for at in range(self.count + 1):
            self.positions[at].change = 0
        for index in range(trace.value_count):
            value = &trace.values[index]
            if value.held_anyway or (value.needed_at != NEVER and not value.replayed):
                self.positions[value.born].change += value.nbytes
            elif value.last_alive != NEVER:
                self.positions[value.born].change += value.nbytes
                self.positions[min(value.last_alive + 1, self.count)].change -= value.nbytes
        for at in range(self.count):
            call = &trace.calls[at]
            level += call.fixed + call.copies + self.positions[at].change
            guessed = self.counted(call, call.forward_workspace)
            if level + guessed > forecast.peak:
                forecast.peak, forecast.top, forecast.is_in_forward = level + guessed, at, True
                forecast.guessed, forecast.of_weights = guessed, 0

    cdef inline void add_replay(self, CallRecord* call, Position* there) noexcept:
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.replayed and value.needed_at != NEVER and not self.is_temporary(value):
                there.rebuilt += value.nbytes
        there.rebuilding = max(there.rebuilding, there.rebuilt + self.temporaries_of(call))

    cdef inline bint is_temporary(self, ValueRecord* value) noexcept:
        """It is made and used up within one rebuild."""
        cdef bint is_unsaved = value.replayed and value.last_saved == NEVER
        return is_unsaved and value.needed_until == self.trace.calls[value.maker].replayed_at

    cdef inline double working_bytes(self, int at) noexcept:
        """A node's saved tensors are rebuilt when it has its gradient, and has yet to make others."""
        cdef CallRecord* call = &self.trace.calls[at]
        cdef double rebuilding = self.positions[at].rebuilding - self.positions[at].rebuilt + call.gradients / 2
        return self.positions[at].passing + max(self.backward_bytes(call), rebuilding)

    cdef inline double backward_bytes(self, CallRecord* call) noexcept:
        return call.gradients + self.counted(call, call.workspace + self.for_weights(call))

    cdef inline double counted(self, CallRecord* call, double guess) noexcept:
        return min(guess, self.trace.most_guessed) if call - self.trace.calls == self.trace.doubted_at else guess

    cdef inline double for_weights(self, CallRecord* call) noexcept:
        return min(call.weight_gradients, self.trace.weight_room)

    cdef inline double temporaries_of(self, CallRecord* call) noexcept:
        cdef double total = self.counted(call, call.forward_workspace or call.workspace)
        for index in range(call.first_read, call[1].first_read):
            value = &self.trace.values[self.trace.reads[index]]
            if self.is_temporary(value) and not self.is_fused(call, value):
                total += value.nbytes
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.maker != NEVER and (value.needed_at == NEVER or not value.replayed or self.is_temporary(value)):
                total += value.nbytes
        return total

    cdef void estimate_levels(self) noexcept:
        """Reads off the plan without checkpoints what `place_checkpoints` needs."""
        cdef Trace trace = self.trace
        cdef Position* positions = self.positions
        cdef double total = 0, early = 0, rebuilding
        for at in range(self.count):
            call = &trace.calls[at]
            rebuilding = self.temporaries_of(call) + call.gradients / 2 if call.replayed else 0
            positions[at].bound = positions[at].passing + max(self.backward_bytes(call), rebuilding)
            positions[at].ending = 0
        for at in range(self.count):
            call = &trace.calls[at]
            total += call.fixed + call.replayed * call.copies
            for index in range(call.first_value, call[1].first_value):
                value = &trace.values[index]
                total += value.held_anyway * value.nbytes
                if value.needed_at == NEVER or (value.replayed and value.last_saved == NEVER):
                    continue
                if not value.replayed:
                    total += value.nbytes
                elif call.replayed_at > value.last_saved or value.first_saved < value.last_saved:
                    total, early = total + value.nbytes, early + value.nbytes
                else:
                    positions[value.last_saved].bound += value.nbytes
            positions[at].bound += total
            positions[at + 1].early = early

    cdef double start_crossing(self, int at, int start) noexcept:
        """What the Values of this call add to a checkpoint after it. One that is gone brings its segment across."""
        cdef CallRecord* call = &self.trace.calls[at]
        cdef double total = 0, segment = self.positions[at + 1].early - self.positions[start].early
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            value.crossing = value.nbytes + value.gone * segment if value.replayed and value.last_user > at else 0
            if value.crossing:
                self.positions[value.last_user].ending += value.crossing
                total += value.crossing
        return total

    cdef double stop_crossing(self, int born, int at) noexcept:
        """What the Values of an earlier call no longer add, since an earlier checkpoint keeps them."""
        cdef CallRecord* call = &self.trace.calls[born]
        cdef double total = 0
        for index in range(call.first_value, call[1].first_value):
            value = &self.trace.values[index]
            if value.last_user > at:
                self.positions[value.last_user].ending -= value.crossing
                total += value.crossing
        return total

    cdef bint place_checkpoints(self, double limit) noexcept:
        """Those that keep the fewest bytes, by dynamic programming. Returns whether each segment fits the limit.

        The queue has the starts that the current segment may have. Later ones keep more, and rebuild less early.
        """
        cdef Position* positions = self.positions
        cdef int at, start = 0, head = 0, tail = 0
        cdef double crossing = 0  # of the Values that were born since `start`
        cdef bint fits = True
        self.estimate_levels()
        positions[0].kept, positions[0].queued = 0, 0
        for at in range(self.count):
            while head < tail and self.extra_bytes(positions[head].queued) + positions[at].bound > limit:
                head += 1
            fits &= self.extra_bytes(positions[head].queued) + positions[at].bound <= limit
            crossing += self.start_crossing(at, positions[head].queued) - positions[at].ending
            while start < positions[head].queued:
                crossing -= self.stop_crossing(start, at)
                start += 1
            self.trace.calls[at].checkpoint = False
            positions[at + 1].kept, positions[at + 1].previous = positions[start].kept + crossing, start
            while tail >= head and positions[positions[tail].queued].kept >= positions[at + 1].kept:
                tail -= 1
            if tail < head or self.extra_bytes(at + 1) < self.extra_bytes(positions[tail].queued):
                tail += 1
                positions[tail].queued = at + 1
        while start > 0:
            self.trace.calls[start - 1].checkpoint = True
            start = positions[start].previous
        return fits

    cdef inline double extra_bytes(self, int start) noexcept:
        """What a segment that starts here adds to `bound`."""
        return self.positions[start].kept - self.positions[start].early
