"""What the recorder asks of whoever decides what is dropped, and `DropCheap`, which decides without a budget.

Without a budget, a tensor is rebuilt if it is the result of a norm, an activation, dropout, a cast, `cat`, padding or
any other pure elementwise op or reduction, whose inputs are saved anyway or can be rebuilt in turn, and if that pays.
The rebuild may read and write ten times the tensor's bytes, may hold one temporary of its size, and may not keep more
than that size alive for longer than torch would. So a whole tensor is never rebuilt for the sake of a slice, a sum of
many branches is kept, and so is one sum after every eight in a run of residual additions.

A repeated pass records less, while it makes the last one's calls with the same shapes and the same flow of data. If it
then takes another path, the rest of it is recorded in full, and a few tensors from before that point may be kept which
could have been dropped.
"""

cimport cython
from libc.stdint cimport uint64_t

from .calls cimport CHEAP_OP, NEEDED_OP, NOTHING, SAVES, mixed
from .graph cimport ROUNDED, Op, Operand, drop, let_go
from .replay cimport can_fuse
from .trace cimport MOST_MOVED

cdef enum:
    # These two are multiples of the rebuilt Value's size, as MOST_MOVED is.
    MOST_TRAFFIC = 24  # moved by it and its dropped ancestors: eight residual blocks, where ResNet-50 has up to six
    MOST_ALIVE = 2  # itself and its temporaries: the gradient that its node makes next takes as much
    MOST_READERS = 4  # of a temporary that has no rule, and so is computed again for each
    MOST_WAITING = 8  # kept Values that would be dropped if a later call saved their input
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

    def __cinit__(self):
        self.signatures, self.details = [], bytearray()


cdef class DropCheap(Policy):
    """Drops whatever is cheap to rebuild, as soon as that is known.

    While its calls match those of the `schedule`, it has only those recorded that led to a drop then. The others keep
    what torch keeps, so a wrong schedule costs memory, and never a gradient.
    """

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
