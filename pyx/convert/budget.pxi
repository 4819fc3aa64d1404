# Holds one forward pass and its backward to a budget.
#
# While its calls match the last step's, it follows a plan that was made with the whole of that step in view. Otherwise
# the Planner drops what is cheap, and a plan for the calls so far is made whenever forward itself nears the limit. What
# backward needs can wait for the end of forward, when all is known.

cdef double REFILL = 0.85  # of the limit: a plan made during forward leaves room, so that plans are few
cdef double LEAST_REFILL = 0.5  # however large the temporaries are just then: an eviction cannot be undone
cdef double LEAST_GROWTH = 1.0 / 32  # of torch's bytes between two plans: all of them together cost linear time
# Of the largest tensor: a step needs as much whatever is dropped, so a share of the first few layers is not enforced.
cdef double LEAST_PEAK = 5
# The same, times the share: the looser that is, the likelier that later layers meet it with no heavy replay.
cdef double BENEFIT_OF_DOUBT = 5
cdef double FIRST_LAYERS = 6  # of the largest tensor: once torch would hold more, that benefit fades
cdef double LAUNCH_COST = FLOPS_PER_BYTE * 20_000


@cython.final
cdef class Budget:
    cdef Allowance allowance
    cdef Planner planner
    cdef Tally live
    cdef Loans loans
    cdef set model_inputs
    cdef set cast_weights  # by id
    cdef Trace trace
    cdef list values  # as the trace numbers them
    cdef list saved  # by the current call
    cdef uint64_t signature
    cdef bint matching  # the calls so far are those of the last step
    cdef bint has_acted
    cdef int64_t gradients  # of the current call
    cdef double torch_held, torch_peak  # of plain torch, so far
    cdef double unfollowed  # the bytes that are held, and are in no Value's own storage
    cdef double largest, recent  # results
    cdef double floor  # the least peak that backward will have, as far as is known
    cdef double next_plan  # torch's bytes before which there is no other

    def __init__(self, Allowance allowance, Planner planner, Tally live, set model_inputs, fingerprints):
        self.allowance, self.planner, self.live, self.model_inputs = allowance, planner, live, model_inputs
        self.loans, self.trace, self.values, self.saved = Loans(fingerprints), Trace(), [], []
        self.cast_weights = set()
        self.matching = planner.idle = allowance.last is not None
        self.loans.may_plan_more = not self.matching

    # What the recorder tells it.

    cdef inline void sign(self, uint64_t number) noexcept:
        self.signature = (self.signature ^ (self.signature >> 29) ^ number) * 0x9E3779B97F4A7C15ULL

    cdef meet(self, Value value, tensor):
        """The current call uses `tensor`, which lies in `value`."""
        if value.index == NEVER:
            base = ask(get_base, tensor)
            if not (value.is_ours or ask(is_leaf, tensor if base is None else base)):
                if storage_address(tensor) not in self.model_inputs:
                    self.live.add(value)
            value.cut_off(tensor)
            self.follow(value, tensor, False)
        elif value.fences != self.loans.fences:
            value.cut_off(tensor)  # invariant 7
        self.trace.values[value.index].last_read = self.trace.call_count

    cdef follow(self, Value value, tensor, bint made):
        value.index = self.trace.add_value(value.nbytes, ask(requires_grad, tensor), made)
        value.budgeted, value.fences, value.orphans = True, self.loans.fences, None
        self.values.append(value)
        if value.is_ours:
            self.largest, self.recent = max(self.largest, value.nbytes), max(self.recent, value.nbytes)

    cdef note_save(self, Value value, int need, bint as_torch_does):
        if value.is_ours:
            self.trace.add_save(value.index, need)
            self.saved.append(value)
            if as_torch_does:
                self.note_torchs_save(value)

    cdef void note_torchs_save(self, Value value) noexcept:
        if value.is_ours and not value.torch_keeps:
            value.torch_keeps = True
            self.torch_held += value.nbytes

    cdef void note_fixed(self, int64_t ours, int64_t torchs) noexcept:
        self.trace.current().fixed += ours
        self.unfollowed += ours
        self.torch_held += torchs

    cdef void note_loss(self, int64_t logits) noexcept:
        """torch keeps a tensor of the logits' size, and makes two more in backward."""
        self.torch_held += logits
        self.torch_peak = max(self.torch_peak, self.torch_held + 2 * logits)

    cdef note_op(self, Op op, double flops, double workspace):
        cdef Operand operand
        cdef Value value
        cdef int64_t moved = op.result.nbytes
        for operand in op.inputs:
            moved += operand.nbytes
            value = operand.value
            if value.is_ours or value.is_lent or value.is_snapshot or not value.slots:  # else it costs us nothing
                self.trace.add_read(value.index)
        if op.loans is not None:
            moved += 3 * sum([(<Loan>loan).place.nbytes for loan in op.loans])  # and twice for its fingerprint
        cdef double cost = LAUNCH_COST + flops + FLOPS_PER_BYTE * (moved * (1 + workspace) + op.work * op.result.nbytes)
        self.trace.describe_replay(cost, flops > 0, op.fusable, op.needs, op.gives)
        self.trace.current().copies = op.copied
        self.unfollowed += op.copied
        op.budgeted, op.position = True, self.trace.call_count

    cdef end_call(self, Op op, double workspace):
        """`op` is None if the call cannot be replayed."""
        cdef CallRecord* call = self.trace.current()
        cdef int first_value = call.first_value
        self.sign(self.trace.value_count | <uint64_t>len(self.saved) << 32 | <uint64_t>(op is None) << 63)
        self.sign(self.gradients + self.loans.fences)
        call.signature, call.workspace = self.signature, <int64_t>(workspace * self.gradients)
        self.torch_peak = max(self.torch_peak, self.torch_held + self.gradients + call.workspace)
        self.trace.end_call(self.gradients)
        self.gradients, self.recent = 0, 0.9 * self.recent
        if self.matching:
            self.check_match()
        if self.planner.idle:
            self.follow_plan(op, first_value)
        elif op is not None and not self.matching:
            self.hold_roots(op)
        del self.saved[:]

    # A step like the last one.

    cdef check_match(self):
        cdef Trace last = self.allowance.last
        cdef Value value
        cdef int position = self.trace.call_count - 1
        self.matching = position < last.call_count and last.calls[position].signature == self.signature
        if self.matching:
            self.allowance.plan_ahead()
        else:
            self.loans.may_plan_more = True
            self.take_stock()
        if self.planner.idle and (self.allowance.is_plain or not self.matching):
            self.planner.idle = False
            for value in self.saved:
                if value.op is not None and not value.dropped:
                    self.planner.decide(value)

    cdef follow_plan(self, Op op, int first_value):
        cdef Trace plan = self.allowance.last
        cdef Operand operand
        cdef Value value
        cdef int index
        for index in range(first_value, min(self.trace.value_count, plan.value_count)):
            value = self.values[index]
            value.need = max(value.need, plan.values[index].planned_need)
        if op is not None and plan.calls[op.position].replayed:
            for operand in op.inputs:
                value = operand.value
                if value.index < plan.value_count and not plan.values[value.index].replayed:
                    value.hold_for_now()
        for value in self.saved:
            if value.index < plan.value_count and plan.values[value.index].replayed:
                if value.op is not None and not value.dropped:
                    self.has_acted |= evict(value, plan)

    # Any other step.

    cdef hold_roots(self, Op op):
        """What cannot be made again is held until a plan says whether a replay reads it."""
        cdef Operand operand
        for operand in op.inputs:
            if operand.value.op is None:
                operand.value.hold_for_now()

    cdef make_room(self, double upcoming):
        """Call between calls, with the size of the next result if it is known."""
        cdef double headroom = max(2 * self.recent, upcoming), used = self.live.nbytes + self.unfollowed
        cdef double limit, held_limit
        if self.allowance.size is None:
            limit, held_limit = self.allowance.share * self.torch_peak, self.allowance.share * self.torch_held
            headroom *= 1 - self.allowance.share  # the next result raises the limit too
            if used + headroom <= LEAST_PEAK * self.largest:
                return
        else:
            limit = held_limit = self.allowance.size
        limit = max(limit, self.floor)
        if used + headroom > limit and self.torch_held + headroom > self.next_plan:
            growth = LEAST_GROWTH if self.plan_so_far(limit, held_limit, used, headroom) else LEAST_GROWTH / 4
            self.next_plan = (1 + growth) * (self.torch_held + headroom)
            self.release_roots()

    cdef bint plan_so_far(self, double limit, double held_limit, double used, double headroom) except -1:
        """Returns whether a plan was needed."""
        cdef Value value
        cdef double held = self.forecast().held, in_use = 0
        # The first layers are over any share, by their temporaries and by the tensor that they work on.
        if self.allowance.size is None and not self.has_acted:
            doubt = min(1, FIRST_LAYERS * self.largest / max(1, self.torch_held))
            if held <= held_limit + doubt * BENEFIT_OF_DOUBT * self.allowance.share * self.largest:
                return False
        for value in self.values:
            if value.slots and value.seems_in_use():
                self.trace.values[value.index].in_use = True
                in_use += value.nbytes
        cdef double target = max(REFILL * (limit - headroom) - (used - held), LEAST_REFILL * held_limit + in_use)
        if held <= target:
            return False
        cdef Search search = self.allowance.search(self.trace, target, limit, False)
        self.floor = max(self.floor, search.floor)
        self.adopt(search)
        return True

    cdef Forecast forecast(self) except *:
        self.take_stock()
        return Forecaster(self.trace).as_it_stands()

    cdef release_roots(self):
        cdef Value value
        for value in self.values:
            if not (value.is_snapshot and value.storage() is not None):  # that one could not be had again
                value.release_if_unused()

    cdef take_stock(self):
        """Tells the trace what has become of each Value, and the Planner which it must not rebuild from."""
        cdef Value value
        cdef ValueRecord* record
        cdef int position
        self.unfollowed = 0
        for position in range(self.trace.call_count):
            self.unfollowed += self.trace.calls[position].fixed + self.trace.calls[position].copies
        for value in self.values:
            record = &self.trace.values[value.index]
            if value.op is None:
                record.maker = NEVER
            if record.last_saved != NEVER and not value.slots:
                record.pinned, record.first_saved, record.last_saved = value.retired, NEVER, NEVER
                if value.torch_keeps and not value.retired:  # its nodes were discarded
                    value.torch_keeps = False
                    self.torch_held -= value.nbytes
                    self.torch_peak -= value.nbytes
            record.retired = value.retired and not value.slots  # an in-place op may have saved a copy
            record.need, record.dropped, record.in_use = value.need, value.dropped, False
            record.gone, record.fidelity = False, value.fidelity
            if not value.dropped:
                record.gone = not value.slots and value.obtainable() is None
                if value.tensor is not None and value.storage() is None:
                    self.unfollowed += value.nbytes
                continue
            if value.op.is_dear_to_replay():
                value.burst = INFINITY
            elif value.burst == INFINITY:
                value.burst = 0
            if value.unchanged_original() is None:
                # A cheap Value can be rebuilt now and kept after all, so that dearer ones before it can go.
                record.gone, record.fidelity = value.burst == INFINITY, self.best_fidelity(value)

    cdef int best_fidelity(self, Value dropped) except -1:
        cdef Operand operand
        cdef int best = dropped.op.gives
        for operand in dropped.op.inputs:
            best = min(best, self.trace.values[operand.value.index].fidelity)
        return max(best, dropped.need)

    cdef Forecast adopt(self, Search search) except *:
        self.has_acted |= carry_out(self.trace, self.values)
        self.take_stock()
        return search.forecast

    cdef close(self):
        cdef Value value
        try:
            is_repeated = self.matching and self.trace.call_count == self.allowance.last.call_count
            if self.trace.call_count and not is_repeated:
                self.plan_backward()
        finally:
            self.planner.idle = False
            for value in self.values:
                value.release_if_unused()
            for value in self.values:
                value.index = NEVER
                if not value.dropped:
                    value.op = None
                    value.shield()

    cdef plan_backward(self):
        cdef Allowance allowance = self.allowance
        cdef Forecast forecast = self.forecast()
        if allowance.size is None:
            held, peak = allowance.share * self.torch_held, allowance.share * self.torch_peak
        else:
            held = peak = allowance.size
        if forecast.held > held or forecast.peak > peak:
            forecast, self.has_acted = self.adopt(allowance.search(self.trace, held, peak)), True
        allowance.last, allowance.held, allowance.peak = self.trace, held, peak
        allowance.is_planned = allowance.is_plain = not self.has_acted
        if allowance.size is not None and forecast.peak > peak and not allowance.floor:
            allowance.plan_ahead()
