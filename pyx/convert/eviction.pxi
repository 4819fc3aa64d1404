# Drops the Values that a budget's plan has chosen. It checks for itself that each can come back, so that a wrong or
# stale plan costs memory or time, and never a gradient.


@cython.final
cdef class Eviction:
    cdef Trace plan
    cdef list dropped  # the target, and the unsaved Values that are replayed for it
    cdef list held  # unsaved Values that are kept for it, each with its tensor
    cdef set seen
    cdef dict demands  # by Value: the Fidelity that it must have from now on

    cdef bint gather(self, Value target) except -1:
        cdef Value value, source
        cdef Operand operand
        self.dropped, self.held, self.seen = [target], [], set()
        for value in self.dropped:  # it grows meanwhile
            for operand in value.op.inputs:
                source = operand.value
                if source.slots or source.dropped or source in self.seen:
                    continue
                self.seen.add(source)
                tensor = None if source.op is not None and self.replays(source) else source.obtainable()
                if tensor is not None:
                    self.held.append((source, tensor))
                elif source.op is not None:
                    self.dropped.append(source)
                else:
                    return False
        return True

    cdef inline bint replays(self, Value value) noexcept:
        return 0 <= value.index < self.plan.value_count and self.plan.values[value.index].replayed

    cdef bint pass_on_demands(self) except -1:
        """Returns whether they can be met (invariant 1)."""
        cdef Value value, source
        cdef Operand operand
        cdef int need
        cdef list demanding = [value for value in self.dropped if value.need or value.op.needs]
        self.demands = {}
        if not demanding:
            return True
        cdef set dropping = set(self.dropped)
        for value in demanding:  # it grows meanwhile
            need = self.demands.get(value, value.need)
            if need > value.op.gives:
                return False
            need = max(need, value.op.needs)
            for operand in value.op.inputs:
                source = operand.value
                is_rebuilt = source.dropped or source in dropping
                if need > source.fidelity and not is_rebuilt:
                    return False
                if need > <int>self.demands.get(source, source.need):
                    self.demands[source] = need
                    if is_rebuilt:
                        demanding.append(source)
        return True

    cdef bint seal_loans(self) except -1:
        cdef Value value
        cdef Loan loan
        for value in self.dropped:
            if value.op.loans is not None:
                for loan in value.op.loans:
                    if not loan.seal():
                        return False
        return True


cdef bint evict(Value target, Trace plan) except -1:
    """Returns whether it has dropped the Value."""
    cdef Eviction eviction = Eviction.__new__(Eviction)
    cdef Value value
    eviction.plan = plan
    if not (eviction.gather(target) and eviction.pass_on_demands() and eviction.seal_loans()):
        return False
    for value, need in eviction.demands.items():
        value.demand(need)
    for value, tensor in eviction.held:
        if value.tensor is None:
            value.hold(tensor)
    for value in eviction.dropped:
        value.drop()
    return True


cdef restore_faithfully(Value target):
    """With the best Fidelity that it can have, so that later replays may read it for more nodes."""
    cdef Eviction eviction = Eviction.__new__(Eviction)
    cdef Value value
    cdef dict before = {target: target.need}
    eviction.dropped = [target]
    for need in range(SAME_BITS, target.need, -1) if target.tensor is None else ():
        target.need = need
        if eviction.pass_on_demands():
            for value, demanded in eviction.demands.items():
                before[value] = value.need
                value.demand(demanded)
            break
        target.need = before[target]
    target.restore()
    for value, need in before.items():
        value.need = need


cdef bint carry_out(Trace plan, list values) except -1:
    """Returns whether that changed anything.

    Memory is short. So what is kept after all is rebuilt one Value at a time, and its inputs go right after it.
    """
    cdef bint has_evicted = False
    cdef Value value
    cdef Operand operand
    cdef ValueRecord* planned
    cdef list later = []
    cdef dict read_until = {}  # by Value: the index of the last one that is restored from it
    cdef int turn
    for value in reversed(values):
        planned = &plan.values[value.index]
        is_restored = value.dropped and planned.due != NEVER and not planned.replayed
        turn = value.index if is_restored else read_until.get(value, NEVER)
        if value.dropped and turn != NEVER:
            for operand in value.op.inputs:
                read_until[operand.value] = max(turn, read_until.get(operand.value, NEVER))
        if planned.due != NEVER and value.dropped != planned.replayed:
            if turn != NEVER:
                later.append((turn, -value.index))
            elif value.slots or value.readers:
                has_evicted |= evict(value, plan)
    for _, negated_index in sorted(later):
        value = values[-negated_index]
        if plan.values[value.index].replayed:
            if not value.dropped and (value.slots or value.readers):
                evict(value, plan)
        elif value.dropped and plan.has_demanding_saves:
            restore_faithfully(value)
        elif value.dropped:  # else it has lost its last user meanwhile
            value.restore()
    return has_evicted or len(later) > 0
