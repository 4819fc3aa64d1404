# Decides which saved tensors are dropped, to be rebuilt in backward. It reads numbers and links, never a tensor.
#
# The invariants of the conversion. The code that keeps one cites its number.
#
# 1. A Value comes back with the Fidelity that all who get it need. The demand passes from a Slot, and from an op, to
#    all that is rebuilt for it. Above ROUNDED it is met by making the very same calls again, and for SAME_BITS none of
#    them may be a heavy op.
# 2. Only a Value that a node saved is held, so accel never holds more than torch. It is rebuilt once, and stays until
#    its last node has had it. Any other Value lives for one rebuild.
# 3. A replay reads only tensors that a node keeps, and private copies of small ones. It never reads a large
#    weight or buffer.
# 4. Before a kept Value is written to, or escapes, or once its last node is discarded, the Values that would be rebuilt
#    from it are held instead.
# 5. A rebuild costs at most a fixed multiple of the bytes that it saves, in bytes moved and in bytes alive at once.
#
# A budget lifts 2 to 5, and has these in their place.
#
# 6. No op runs twice in one backward: what it makes stays until each Slot and reader has had it.
# 7. A replay reads what its call read. A weight that its node saves too is read in place, and checked by a fingerprint;
#    once it may have been freed, no later call depends on a replay from before. Anything else that is written to, or
#    that others can reach after forward, is copied.
#
# With or without one:
#
# 8. No write to a Value goes unnoticed. A call that is known says so beforehand, and any other code trips the storage's
#    wire. If that wire is younger than the storage, a replay checks what it reads by a fingerprint.

cdef enum:
    # These three are multiples of the rebuilt Value's size.
    MOST_MOVED = 10  # by its own rebuild: the tanh form of GELU, written out, takes 9
    MOST_MOVED_IN_A_BURST = 24  # with its dropped ancestors': eight residual blocks, where ResNet-50 has up to six
    MOST_ALIVE = 2  # itself and its temporaries: the gradient that its node makes next takes as much
    MOST_READERS = 4  # of a temporary that has no rule, and so is computed again for each
    MOST_WAITING = 8

cdef str NOT_KEPT = "an input of it is not kept"
cdef str NOT_EXACT = "it must be exact there"
cdef str TOO_SLOW = "rebuilding it would take too long"
cdef str TOO_LARGE = "rebuilding it would take too much memory at once"

cdef struct Temporaries:
    int64_t alive  # the bytes of those that an op is yet to read
    int64_t peak


cdef bint can_fuse(Operand operand) noexcept:
    """Whether the op behind an operand can run inside its reader's kernel, with no tensor between them."""
    cdef Value value = operand.value
    return operand.whole and not (value.slots or value.need) and value.op is not None and value.op.fusable


@cython.final
@cython.no_gc
cdef class Rebuild:
    """What it takes to rebuild `target`. It has a `refusal` if that cannot be done, or does not pay (invariant 5)."""

    cdef Value target
    cdef list dropped  # the target and its temporaries, each after its inputs
    cdef list demands  # Values, each with the Fidelity that it must have from now on
    cdef list outliving  # kept Values whose nodes run before the target's, so that we would hold them for longer
    cdef double moved, burst
    cdef str refusal
    cdef Value missing  # keeping this might change the verdict

    def __cinit__(self, Value target, int need):
        self.target, self.dropped, self.demands, self.outliving = target, [], [], []
        if self.make(target, need) > MOST_ALIVE * target.nbytes:
            self.refuse(TOO_LARGE)

    cdef void refuse(self, str reason, Value missing=None) noexcept:
        if self.refusal is None:
            self.refusal, self.missing = reason, missing

    cdef void move(self, double nbytes) noexcept:
        self.moved += nbytes
        self.burst += nbytes
        if self.moved > MOST_MOVED * self.target.nbytes or self.burst > MOST_MOVED_IN_A_BURST * self.target.nbytes:
            self.refuse(TOO_SLOW)

    cdef int64_t make(self, Value value, int need) except -1:
        """Plans `value` into a tensor of its own, and returns the peak of that."""
        cdef Temporaries temporaries = Temporaries(0, 0)
        self.gather(value, need, &temporaries)
        self.move(value.nbytes)
        return max(temporaries.peak, temporaries.alive + value.nbytes)

    cdef gather(self, Value value, int need, Temporaries* temporaries):
        """Plans the inputs of the op behind `value`."""
        cdef Op op = value.op
        cdef Operand operand
        cdef Value source
        if op is None or op.costly:
            return self.refuse(NOT_KEPT, value)
        if need > op.gives:
            self.refuse(NOT_EXACT)
        if value is not self.target and value.readers >= MOST_READERS and not op.fusable:
            self.refuse(TOO_SLOW)
        self.move(op.work * value.nbytes)
        need = max(need, op.needs)  # invariant 1
        for operand in op.inputs:
            if self.refusal is not None:
                return
            source = operand.value
            if need > source.need:
                self.demands.append((source, need))
            if source.slots:
                self.read_saved(operand, need)
            elif op.fusable and need == ROUNDED and can_fuse(operand):
                self.gather(source, ROUNDED, temporaries)
            else:
                self.move(operand.nbytes)
                peak = temporaries.alive + self.make(source, max(need, source.need))
                temporaries.peak, temporaries.alive = max(temporaries.peak, peak), temporaries.alive + source.nbytes
        self.dropped.append(value)

    cdef read_saved(self, Operand operand, int need):
        cdef Value source = operand.value, each
        cdef Rebuild stricter
        if need > source.fidelity:
            self.refuse(NOT_EXACT)
        if source.dropped:
            self.burst += source.burst
            if need > source.need:
                stricter = Rebuild(source, need)
                self.demands += stricter.demands
                if stricter.refusal is not None:
                    self.refuse(stricter.refusal)
        if source.first_saved > self.target.first_saved and source not in self.outliving:
            self.outliving.append(source)
            if sum([each.nbytes for each in self.outliving]) > self.target.nbytes:
                self.refuse(TOO_LARGE)
        self.move(operand.nbytes)


@cython.final
cdef class Planner:
    """The policy without a budget: drop whatever is cheap to rebuild, as soon as that is known."""

    cdef public int64_t position  # counts the calls
    cdef bint idle  # a budget's plan decides
    cdef list waiting  # the refused Rebuilds that miss a kept input

    def __init__(self):
        self.waiting = []

    cpdef save(self, Value value, Slot slot, int need):
        """A node has saved `value` in `slot`, and needs it with this Fidelity."""
        cdef bint is_first = not value.slots, is_stricter = need > value.need
        slot.link(value)
        if is_first:
            value.first_saved = self.position
        value.demand(need)
        if value.op is not None and ((is_first and not self.idle) or (is_stricter and value.dropped)):
            self.decide(value)
        elif value.dropped:
            slot.let_go()
        if value.awaited:
            self.reconsider(value)

    cpdef finish(self):
        while self.waiting:
            give_up(self.waiting.pop())

    cdef decide(self, Value value):
        cdef Value each
        cdef Rebuild rebuild = Rebuild.__new__(Rebuild, value, value.need)
        value.refusal = rebuild.refusal
        if rebuild.refusal is None:
            for each, need in rebuild.demands:
                each.demand(need)
            for each in rebuild.dropped:
                each.drop()
            value.burst = rebuild.burst
        elif rebuild.missing is None or value.dropped:
            value.keep()
        else:
            rebuild.missing.awaited = True
            self.waiting.append(rebuild)
            if len(self.waiting) > MOST_WAITING:
                give_up(self.waiting.pop(0))

    cdef reconsider(self, Value kept):
        """As in `x * sigmoid(x)`, where the gate is saved before `x` is."""
        cdef Rebuild rebuild
        cdef Value value
        kept.awaited = False
        for rebuild in [rebuild for rebuild in self.waiting if rebuild.missing is kept]:
            if rebuild in self.waiting:
                self.waiting.remove(rebuild)
            value = rebuild.target
            # The cost of a reader was counted with the Value kept.
            if value.slots and not value.dropped and value.op is not None and not value.readers:
                self.decide(value)
            else:
                give_up(rebuild)


cdef give_up(Rebuild rebuild):
    """Frees the record of how a kept Value was made."""
    if rebuild.target.slots and not rebuild.target.dropped:
        rebuild.target.keep()
