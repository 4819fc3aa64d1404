"""The policy under a budget: it drops what a plan says, and tells the planner when it needs another."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from .._host.dlpack cimport View
from .._host.tensors cimport follow_small_tensors
from .accounts cimport Accounts, is_in_use
from .calls cimport ANY_OP, Call, Detail
from .graph cimport UNUSED, Op, Operand, Slot, Value, deref, drop
from .ledger cimport Ledger, copy_if_others_reach_it
from .policy cimport DropCheap
from .replay cimport restore
from .scaling cimport rescale, take_sizes, take_state
from .trace cimport NEVER, Trace, ValueRecord

cdef enum:
    FEW_SMALL = 16  # tensors that are not followed: a model may begin with so many, and then have only large ones


@cython.final
cdef class FollowPlan(DropCheap):
    """Holds one forward pass and its backward to a budget.

    While its calls match a past step's, it follows a plan that was made with the whole of that step in view, and has
    the `planner` check it whenever the sizes turn out to be others. Otherwise it drops what is cheap, and lets the
    planner step in whenever forward nears the limit.
    """

    cdef readonly Accounts accounts
    cdef readonly Trace plan  # a past step's trace with the plan marked in it, while the calls match
    cdef readonly bint has_acted  # a plan has changed something
    cdef readonly bint is_surprised  # by other sizes, or by another path
    cdef public double tolerance  # the planner wants to hear if the plan's sizes are off by more bytes than this
    cdef readonly double error  # by which they are
    cdef readonly int guarded_until  # a position: before it, as without a plan, each call has to find room
    cdef double alarm, small_alarm  # the planner wants to hear of more bytes than these
    cdef double largest_cheap  # Value that is dropped: a plan may have to restore it before it can drop others
    cdef object planner

    def __init__(self, Ledger ledger, planner, Trace expected, dict expansions, bint follows_small):
        DropCheap.__init__(self, ledger)
        self.accounts, self.planner, self.plan = Accounts(ledger, expansions), planner, expected
        self.replays_all, self.follows_small, ledger.may_drop_later = True, follows_small, expected is None

    cdef Detail detail_for(self, Call call, View* large) except *:
        self.ledger.position += 1
        return ANY_OP

    cdef Value value_of(self, tensor, View* view):
        return self.accounts.value_of(tensor, view)

    cdef note_results(self, Call call):
        self.accounts.note_results(call)

    cdef note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients):
        self.accounts.note_bytes(ours, torchs, torchs_gradients)

    cdef bint repeats_a_step(self) noexcept:
        return self.plan is not None

    cdef note_small(self, int64_t saved, int64_t joined):
        self.accounts.small += saved
        self.accounts.joined += joined
        self.accounts.note_bytes(saved, saved, 0)
        if self.accounts.small > max(self.small_alarm, FEW_SMALL * saved) and (self.plan is None or self.is_surprised):
            self.small_alarm = 1.25 * self.accounts.small
            self.planner.weigh_small(self, self.ledger.ours + self.accounts.unfollowed)

    cdef note_bypass(self, bint by_other_hooks):
        if by_other_hooks:
            self.planner.note_other_hooks()

    cdef begin_call(self, Call call):
        cdef double headroom, used = self.ledger.ours + self.accounts.unfollowed
        if self.plan is None or self.accounts.trace.call_count < self.guarded_until:
            self.accounts.look_for_variables()
            headroom = max(self.accounts.expect_footprint(call), self.largest_cheap)
            if used + headroom > self.alarm:
                self.ledger.clock = 0
                self.alarm = self.planner.make_room(self, used, headroom)
        self.accounts.begin_call(call)

    cdef save(self, Call call, Slot slot, Value value, View* view):
        self.accounts.note_save(call, value, slot.tensor, view)
        DropCheap.save(self, call, slot, value, view)

    cdef decide(self, Value value):
        if self.plan is None:
            DropCheap.decide(self, value)
            self.largest_cheap = max(self.largest_cheap, value.nbytes if value.is_dropped() else 0)

    cdef end_call(self, Call call):
        cdef Operand operand
        cdef int position = self.accounts.trace.call_count
        self.accounts.end_call(call)
        if self.plan is not None and not self.plan.has_signature(position, self.accounts.signature):
            self.change_path(position)
        if self.plan is not None:
            self.check_sizes(position)
            return self.follow_plan(call.op, position)
        self.planner.note_call(call.declared.name)
        for operand in call.op.inputs if call.op is not None and call.has_gradients else ():
            if operand.value.op is None:  # it cannot be made again, so it is held until a plan says whether it is read
                hold_for_now(operand.value)

    cdef change_path(self, int position):
        cdef Value value
        self.plan, self.is_surprised = self.planner.other_path(position, self.accounts.signature), True
        if self.plan is not None:
            for at in range(position):
                take_sizes(self.plan, self.accounts.trace, at)
            self.error = INFINITY
            return
        self.ledger.may_drop_later, self.alarm = True, 0
        self.accounts.update_trace()
        for value in self.accounts.saved:
            if value.op is not None and not value.is_dropped():
                self.decide(value)

    cdef check_sizes(self, int position):
        self.error += take_sizes(self.plan, self.accounts.trace, position)
        self.is_surprised |= self.error > 0
        if self.error > self.tolerance:
            rescale(self.plan, position + 1)
            self.ledger.clock = 0
            self.planner.plan_ahead(self)
            self.error, self.ledger.clock = 0, position + 1

    cdef follow_plan(self, Op op, int position):
        cdef Trace plan = self.plan
        cdef Operand operand
        cdef Value value
        for index in range(plan.calls[position].first_value, plan.calls[position + 1].first_value):
            (<Value>self.accounts.values[index]).demand(plan.values[index].planned_need)
        if op is not None and plan.calls[position].replayed:
            for operand in op.inputs:
                if not replays(plan, operand.value):
                    hold_for_now(operand.value)
        for value in self.accounts.saved:
            if replays(plan, value) and value.op is not None and not value.is_dropped():
                self.has_acted |= drop_as_planned(value, plan)

    cdef successor(self):
        return self.planner.next_pass

    cdef finish(self):
        cdef Value value
        self.ledger.clock = 0
        try:
            DropCheap.finish(self)
            if self.accounts.trace.call_count:
                self.planner.plan_backward(self)
        finally:
            for value in self.accounts.values:
                value.release_if_unused()
            for value in self.accounts.values:
                value.index = NEVER
                value.forget_op()
                copy_if_others_reach_it(value)
            self.ledger.externals.clear()

    # For the planner.

    def updated_trace(self):
        self.accounts.update_trace()
        return self.accounts.trace

    def guard_until(self, int position):
        self.guarded_until, self.alarm = position, 0
        self.ledger.may_drop_later |= position > 0

    def follow_small(self):
        """Tensors too, from the next call on."""
        self.follows_small = True
        follow_small_tensors(True)

    def bind_plan(self):
        """Tells the plan's trace what has been done so far."""
        take_state(self.plan, self.updated_trace())

    def can_restore(self):
        """Whether any call so far could run again now. FSDP2 has freed the weights of earlier layers."""
        return not self.ledger.external_escapes

    def mark_in_use(self):
        """Marks the saved Values that the model seems still to hold, and returns their bytes."""
        cdef Value value
        cdef int64_t total = 0
        for value in self.accounts.values:
            if value.slots and is_in_use(value):
                self.accounts.trace.values[value.index].in_use, total = True, total + value.nbytes
        return total

    def release_unread(self):
        """Lets go of what was held in case a plan would read it."""
        cdef Value value
        for value in self.accounts.values:
            if not (value.is_snapshot and deref(value.storage) is not None):  # that one could not be had again
                value.release_if_unused()

    def put_off_restores(self):
        """Call at the end of forward, before `carry_out`. Backward will restore what is gone and yet to be kept."""
        cdef Value value
        cdef Operand operand
        cdef Trace plan = self.accounts.trace
        cdef ValueRecord* planned
        for value in self.accounts.values:
            if value.op is not None:
                planned = &plan.values[value.index]
                if value.is_dropped() and value.traffic == INFINITY and value.unchanged_original() is None:
                    value.is_late_checkpoint = planned.needed_at != NEVER and not planned.replayed
                value.is_behind_late_checkpoints = value.is_late_checkpoint
                for operand in value.op.inputs:
                    value.is_behind_late_checkpoints |= operand.value.is_behind_late_checkpoints
        for value in reversed(self.accounts.values):  # the plan has no use for what only those read
            planned = &plan.values[value.index]
            is_spare = value.readers and planned.needed_at == NEVER and planned.maker != NEVER
            if value.is_late_checkpoint or is_spare:
                planned.replayed, planned.needed_at = True, plan.call_count

    def carry_out(self, Trace plan not None):
        """For the calls so far. What it keeps after all is rebuilt a Value at a time, whose inputs go right after."""
        cdef Value value
        cdef Operand operand
        cdef list later = []
        cdef dict read_until = {}  # by Value: the index of the last one that is restored from it
        cdef int turn  # a Value that a restore will read, or that is restored, is not touched before that restore
        for value in reversed(self.accounts.values):
            planned = &plan.values[value.index]
            is_restored = value.is_dropped() and planned.needed_at != NEVER and not planned.replayed
            turn = value.index if is_restored else read_until.get(value, NEVER)
            for operand in value.op.inputs if value.is_dropped() and turn != NEVER else ():
                read_until[operand.value] = max(turn, read_until.get(operand.value, NEVER))
            if planned.needed_at != NEVER and value.is_dropped() != planned.replayed:
                if turn != NEVER:
                    later.append((turn, -value.index))
                elif value.slots or value.readers:
                    self.has_acted |= drop_as_planned(value, plan)
        for _, negated_index in sorted(later):
            value, self.has_acted = self.accounts.values[-negated_index], True
            if not replays(plan, value):
                if value.is_dropped():  # else it has lost its last user meanwhile
                    restore(value, plan.has_demanding_saves)
            elif not value.is_dropped() and (value.slots or value.readers):
                drop_as_planned(value, plan)
        for value in self.accounts.values if plan is self.plan else ():
            if not value.is_dropped():
                value.demand(plan.values[value.index].planned_need)
        self.accounts.update_trace()


cdef inline bint replays(Trace plan, Value value) noexcept:
    return 0 <= value.index < plan.value_count and plan.values[value.index].replayed


cdef hold_for_now(Value value):
    if value.state == UNUSED and (original := value.unchanged_original()) is not None:
        value.hold(original)


cdef bint drop_as_planned(Value target, Trace plan) except -1:
    """Tries to `drop` it, with the unsaved Values that the plan replays for it."""
    cdef Value value, source
    cdef Operand operand
    cdef list dropping = [target], roots = []
    cdef set seen = set()
    for value in dropping:  # it grows meanwhile
        for operand in value.op.inputs:
            source = operand.value
            if source.slots or source.is_dropped() or source in seen:
                continue
            seen.add(source)
            tensor = None if source.op is not None and replays(plan, source) else source.obtainable()
            if tensor is None and source.op is None:
                return False
            if tensor is None:
                dropping.append(source)
            elif source.tensor is None:
                roots.append((source, tensor))
    return drop(dropping, roots)
