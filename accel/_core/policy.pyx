"""Decides what is dropped: `DropCheap` without a budget, and `FollowPlan` under one. Neither looks into a call."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from .._host.tensors cimport follow_small_tensors
from .accounts cimport Accounts, is_in_use
from .calls cimport ANY_OP, CHEAP_OP, NEEDED_OP, NOTHING, SAVES, mixed
from .graph cimport ROUNDED, UNUSED, Op, Operand, deref, drop, let_go
from .ledger cimport copy_if_others_reach_it
from .replay cimport can_fuse, restore
from .scaling cimport rescale, take_sizes, take_state
from .solver cimport MOST_MOVED, NEVER, Trace, ValueRecord

cdef enum:
    # These two are multiples of the rebuilt Value's size, as MOST_MOVED is.
    MOST_TRAFFIC = 24  # moved by it and its dropped ancestors: eight residual blocks, where ResNet-50 has up to six
    MOST_ALIVE = 2  # itself and its temporaries: the gradient that its node makes next takes as much
    MOST_READERS = 4  # of a temporary that has no rule, and so is computed again for each
    MOST_WAITING = 8  # kept Values that would be dropped if a later call saved their input
    FEW_SMALL = 16  # tensors that are not followed: a model may begin with so many, and then have only large ones
    MOST_MISSES = 3  # of a Schedule: first steps often differ, but a model with many paths is always recorded in full

cdef str NOT_KEPT = "an input of it is not kept"
cdef str NOT_EXACT = "it must be exact there"
cdef str TOO_SLOW = "rebuilding it would take too long"
cdef str TOO_LARGE = "rebuilding it would take too much memory at once"


cdef class Policy:
    """What the recorder asks and tells. These defaults record nothing."""

    cdef Value value_of(self, tensor, View* view):
        return self.ledger.value_of(tensor, view)

    cdef forget_ops(self):
        for value in list(self.ledger.values.values()):
            (<Value>value).forget_op()

    cdef Detail detail_for(self, Call call, View* large) except *: return NOTHING
    cdef begin_call(self, Call call): pass
    cdef save(self, Call call, Slot slot, Value value, View* view): pass
    cdef note_results(self, Call call): pass
    cdef end_call(self, Call call): pass
    cdef note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients): pass
    cdef note_bypass(self, bint by_other_hooks): pass
    cdef note_small(self, int64_t saved, int64_t joined): pass
    cdef bint repeats_a_step(self) noexcept: return False
    cdef successor(self): return None
    cdef finish(self): pass


cdef class Schedule:
    """For each call of a model's last fully recorded forward pass: its signature, and the Detail that it needed."""

    cdef list signatures
    cdef bytearray details
    cdef int misses  # passes that skipped calls on its word, and then took another path

    def __cinit__(self):
        self.signatures, self.details = [], bytearray()


cdef class DropCheap(Policy):
    """Drops whatever is cheap to rebuild, as soon as that is known.

    While its calls match those of the `schedule`, it has only those recorded that led to a drop then. The others keep
    what torch keeps, so a wrong schedule costs memory, and never a gradient.
    """

    cdef list waiting  # the refused Rebuilds that miss a kept input
    cdef Schedule schedule, last, next  # the model's; a copy, while it matches; this pass, while all is recorded
    cdef int bypasses

    def __init__(self, Ledger ledger, Schedule schedule=None):
        self.ledger, self.waiting, self.schedule = ledger, [], schedule
        if schedule is not None and schedule.misses < MOST_MISSES and not ledger.position:
            self.last, self.next = Schedule(), Schedule()
            self.last.signatures, self.last.details = schedule.signatures, schedule.details

    cdef Detail detail_for(self, Call call, View* large) except *:
        cdef int64_t position = self.ledger.position
        self.ledger.position += 1
        if self.last is None and self.next is None:
            return CHEAP_OP
        cdef uint64_t signature = mixed(call.signature(large), self.ledger.escapes + self.bypasses)
        if self.last is not None:
            if position < len(self.last.signatures) and <uint64_t>self.last.signatures[position] == signature:
                self.next = None
                return <Detail><int>self.last.details[position]
            self.last, self.schedule.signatures = None, []
            self.schedule.misses += self.next is None  # and then the next pass learns anew
        if self.next is not None:
            self.next.signatures.append(signature)
            self.next.details.append(NOTHING)
        return CHEAP_OP

    cdef end_call(self, Call call):
        self.require_at(self.ledger.position - 1, call.required)

    cdef require_at(self, int64_t position, Detail detail):
        if self.next is not None and 0 <= position < len(self.next.details):
            self.next.details[position] = max(<int>detail, <int>self.next.details[position])

    cdef require_saves_of(self, Value value):
        cdef Slot slot
        for slot in () if value.matters else value.linked_slots():
            self.require_at(slot.position, SAVES)
        value.matters = True

    cdef note_bypass(self, bint by_other_hooks):
        self.bypasses += 1
        self.require_at(self.ledger.position - 1, CHEAP_OP)

    cdef save(self, Call call, Slot slot, Value value, View* view):
        self.note_save(slot, value, call.needs, self.ledger.position - 1)

    cpdef note_save(self, Slot slot, Value value, int need, int64_t position):
        """The call at this position has saved `value` in `slot`, and needs it with this Fidelity."""
        cdef bint is_first = not value.slots, was_dropped = value.is_dropped()
        slot.position = position
        if is_first:
            value.first_saved = position
        value.save(slot, need)
        if value.matters:
            self.require_at(position, SAVES)
        if value.op is not None and (is_first or (was_dropped and not value.is_dropped())):
            self.decide(value)
        if value.is_dropped():
            let_go(slot)
        if self.waiting:
            self.reconsider(value)

    cdef decide(self, Value value):
        cdef Value each
        cdef Operand operand
        cdef Rebuild rebuild = Rebuild.__new__(Rebuild, value, value.need)
        value.refusal = rebuild.refusal or (None if drop(rebuild.dropping, None) else NOT_EXACT)
        if value.refusal is None:
            value.traffic = rebuild.traffic
            for each in rebuild.dropping if self.next is not None else ():
                self.require_at(each.op.position, NEEDED_OP)
                self.require_saves_of(each)
                for operand in each.op.inputs:
                    self.require_saves_of(operand.value)
        elif rebuild.missing is None or value.is_dropped():
            value.keep()
        else:
            self.waiting.append(rebuild)
            if len(self.waiting) > MOST_WAITING:
                give_up(self.waiting.pop(0))

    cdef reconsider(self, Value kept):
        """As in `x * sigmoid(x)`, where the gate is saved before `x` is."""
        cdef Rebuild rebuild
        cdef Value value
        for rebuild in [rebuild for rebuild in self.waiting if rebuild.missing is kept]:
            self.waiting = [other for other in self.waiting if other is not rebuild]
            value = rebuild.target
            # If others are rebuilt from it already, they were found cheap only because it is kept.
            if value.slots and not value.is_dropped() and value.op is not None and not value.readers:
                self.decide(value)
            else:
                give_up(rebuild)

    cdef finish(self):
        while self.waiting:
            give_up(self.waiting.pop())
        if self.next is not None:
            self.schedule.signatures, self.schedule.details = self.next.signatures, self.next.details
            if len(self.next.details) > 8 * max(8, self.next.details.count(NOTHING)):  # too few to pay for signatures
                self.schedule.misses = MOST_MISSES


cdef give_up(Rebuild rebuild):
    """Frees the record of how a kept Value was made."""
    if rebuild.target.slots and not rebuild.target.is_dropped():
        rebuild.target.keep()


cdef struct Temporaries:
    int64_t alive  # the bytes of those that an op is yet to read
    int64_t peak


@cython.final
@cython.no_gc
cdef class Rebuild:
    """What it takes to rebuild `target`. It has a `refusal` if that cannot be done, or does not pay (invariant 5)."""

    cdef Value target
    cdef list dropping  # the target and its temporaries, each after its inputs
    cdef list outliving  # kept Values whose nodes run before the target's, so that we would hold them for longer
    cdef double moved, traffic  # bytes: by this rebuild, and with those of its dropped ancestors
    cdef str refusal
    cdef Value missing  # keeping this might change the verdict

    def __cinit__(self, Value target, int need):
        self.target, self.dropping, self.outliving = target, [], []
        if self.make(target, need) > MOST_ALIVE * target.nbytes:
            self.refuse(TOO_LARGE)

    cdef void refuse(self, str reason, Value missing=None) noexcept:
        if self.refusal is None:
            self.refusal, self.missing = reason, missing

    cdef void move(self, double nbytes) noexcept:
        self.moved += nbytes
        self.traffic += nbytes
        if self.moved > MOST_MOVED * self.target.nbytes or self.traffic > MOST_TRAFFIC * self.target.nbytes:
            self.refuse(TOO_SLOW)

    cdef int64_t make(self, Value value, int need) except -1:
        """Plans `value` into a tensor of its own, and returns the peak of that."""
        cdef Temporaries temporaries = Temporaries(0, 0)
        self.gather(value, need, &temporaries)
        self.move(value.nbytes)
        return max(temporaries.peak, temporaries.alive + value.nbytes)

    cdef gather(self, Value value, int need, Temporaries* temporaries):
        """Plans the inputs of the op behind `value`. Above ROUNDED nothing is fused, which costs more."""
        cdef Op op = value.op
        cdef Operand operand
        cdef Value source
        if op is None or not op.is_cheap:
            return self.refuse(NOT_KEPT, value)
        if value is not self.target and value.readers >= MOST_READERS and not op.fusable:
            self.refuse(TOO_SLOW)
        self.move(op.work * value.nbytes)
        need = max(need, op.needs)
        for operand in op.inputs:
            if self.refusal is not None:
                return
            source = operand.value
            if source.slots:
                self.read_saved(operand, need)
            elif op.fusable and need == ROUNDED and can_fuse(operand):
                self.gather(source, ROUNDED, temporaries)
            else:
                self.move(operand.nbytes)
                peak = temporaries.alive + self.make(source, max(need, source.need))
                temporaries.peak, temporaries.alive = max(temporaries.peak, peak), temporaries.alive + source.nbytes
        self.dropping.append(value)

    cdef read_saved(self, Operand operand, int need):
        cdef Value source = operand.value, each
        if source.is_dropped():
            self.traffic += source.traffic
            if need > source.need and (refusal := (<Rebuild>Rebuild(source, need)).refusal) is not None:
                self.refuse(refusal)
        if source.first_saved > self.target.first_saved and source not in self.outliving:
            self.outliving.append(source)
            if sum([each.nbytes for each in self.outliving]) > self.target.nbytes:
                self.refuse(TOO_LARGE)
        self.move(operand.nbytes)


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
