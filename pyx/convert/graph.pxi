# The graph of one forward pass: Slot -> Value -> Op -> Operand -> Value.
# These classes only keep the books. plan.pxi decides, and states the invariants that are cited here.
# They form no cycles, so the garbage collector is spared them.


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Operand:
    """A tensor argument of an Op: a place in a Value, in a private `copy`, or under a budget a `loan`."""

    cdef readonly Value value
    cdef readonly int64_t nbytes  # that the op reads
    cdef readonly bint whole  # it is all of the Value, in the layout of the op's result
    cdef object copy
    cdef Loan loan
    cdef Place place
    cdef bint differentiable
    cdef object fingerprint  # if someone may have a pointer to the Value that its wire knows nothing of

    def __init__(self, Value value, int64_t nbytes, *, bint whole):
        self.value, self.nbytes, self.whole = value, nbytes, whole


@cython.final
@cython.no_gc
cdef class Op:
    """A call that can be made again."""

    # What the planner reads.
    cdef readonly list inputs  # the Operands that lie in Values
    cdef readonly double work  # its arithmetic, counted in passes over its result
    cdef readonly bint fusable  # a rule gives its result, to rounding
    cdef readonly int gives  # the best Fidelity that a replay can have
    cdef readonly int needs  # the least that its inputs must have
    # What a replay needs. accel's own ops have a `rule`, and torch's a `func`.
    cdef readonly object func, rule, autocast
    cdef readonly Place result
    cdef readonly list statistics
    cdef readonly bint in_place
    cdef readonly int threads
    cdef list args
    cdef dict kwargs
    cdef Traits traits
    cdef Replayer replayer
    cdef int steps  # calls behind it that nothing keeps, itself included
    # Under a budget.
    cdef bint budgeted  # it runs at most once in a backward (invariant 6)
    cdef bint costly  # only a budget replays it
    cdef int position
    cdef int64_t copied  # the bytes of its private copies
    cdef list loans
    cdef list outputs  # if it saves tensors that it has made on the way: an Output for each, and for the result
    cdef bint needs_autograd  # it would take another path without
    cdef readonly object settings, random_state

    def __init__(self, list inputs, *, double work=0, bint fusable=False, int gives=SAME_BITS, int needs=SAME_BITS):
        self.inputs, self.work, self.fusable, self.gives, self.needs = inputs, work, fusable, gives, needs

    @property
    def declaration(self):
        return self.traits.declaration

    cdef bint is_dear_to_replay(self) except -1:
        """Whether it takes an op that only a budget replays."""
        cdef Operand operand
        for operand in self.inputs:
            if operand.value.dropped and operand.value.burst == INFINITY:
                return True
        return self.costly

    cdef release_inputs(self):
        """A loop, since a budget's chains are as long as the model."""
        cdef Operand operand
        cdef Op op = self
        cdef list waiting = None
        while True:
            for operand in op.inputs:
                operand.value.readers -= 1
                if operand.value.release():
                    waiting = waiting or []
                    waiting.append(operand.value.op)
            if not waiting:
                return
            op = waiting.pop()


@cython.final
@cython.no_gc
cdef class Output:
    cdef int index  # among the tensors that the call saves; -1 for its result
    cdef Place place
    cdef object value  # weakly


@cython.final
@cython.no_gc
cdef class Value:
    """One storage at one version."""

    cdef object __weakref__
    cdef readonly int64_t nbytes
    cdef readonly Op op  # what made it, while a replay may still be planned
    cdef readonly int slots  # live Slots that stand for it
    cdef readonly int readers  # inputs of dropped Values that lie in it
    cdef readonly bint dropped  # backward will replay `op`
    cdef readonly int need  # the Fidelity that its Slots and readers need
    cdef readonly object keeper  # for the report: the op that saved it
    cdef readonly object refusal  # why the Planner did not drop it
    cdef int fidelity  # less than SAME_BITS if it is kept, but as a rebuilt tensor
    cdef bint awaited  # a kept Value could be dropped if this one were kept
    cdef int64_t first_saved  # the number of the call that gave it its first Slot
    cdef double burst  # if dropped: the bytes that move when it and its dropped ancestors are rebuilt, or infinity

    # The live storage. The Ledger fills these in.
    cdef readonly bint escaped  # someone may write to it unseen
    cdef object storage  # weakly
    cdef object live  # weakly: the op's result, until that is written to
    cdef bint is_activation  # it needs a gradient, or a recorded call made it
    cdef object dtype
    cdef int64_t version
    cdef uintptr_t stream
    cdef Widening widening  # if it is float32, and its values came from a half type
    cdef Wire wire
    cdef object suspect  # its live tensor, if `tensor` is a copy that must be found equal to that
    cdef list orphans  # where it reports that its last node was discarded

    cdef object tensor  # an alias, if it is kept and has readers; a rebuilt tensor, if it is dropped
    cdef int64_t tensor_version
    cdef int unserved  # Slots that have yet to get the rebuilt tensor
    cdef PyObject* newest  # heads the list of its Slots, which it does not own
    cdef list dependents  # weakly: its readers

    # Under a budget.
    cdef bint budgeted
    cdef int index  # in the Trace, while that is being written
    cdef int fences  # that came before it
    cdef bint is_ours  # this forward pass has allocated it
    cdef bint is_lent  # it is not, and a replay reads it though its own node does not
    cdef bint is_snapshot  # its `tensor` is a copy from the start
    cdef bint torch_keeps, retired
    cdef int waiting_readers  # scratch for the Replayer

    def __cinit__(self):
        self.index, self.fidelity = NEVER, SAME_BITS

    def __init__(self, int64_t nbytes, Op op=None):
        self.nbytes, self.op = nbytes, op

    @property
    def kept(self):
        return self.slots > 0 and not self.dropped

    def expose(self, storage, old):
        """Its wire has tripped, after forward."""
        expose(self, storage, old, False)

    cdef inline lift_wire(self):
        """Call before its tensor goes to a node or a replay."""
        if self.wire is not None:
            self.wire.lift()

    cdef inline note_if_it_may_vanish(self):
        if self.wire is not None and not self.retired:  # else the wire serves a later Value
            self.wire.set_may_vanish(self.has_a_slot_without_it())

    cdef bint has_a_slot_without_it(self) noexcept:
        """Whether a node would miss a write to the live tensor, which torch's would see."""
        cdef PyObject* slot = self.newest
        while slot != NULL:
            if self.dropped or (<Slot>slot).tensor is None or (<Slot>slot).tie is not None:
                return True
            slot = (<Slot>slot).older
        return False

    cdef bint needs_wire(self) noexcept:
        """After forward: whether a write would not reach backward as it does in torch."""
        if self.wire is None:
            return False
        return self.has_a_slot_without_it() or (self.readers and not self.dropped and self.wire.is_since_birth)

    cdef list linked_slots(self):
        cdef list slots = []
        cdef PyObject* slot = self.newest
        while slot != NULL:
            slots.append(<object>slot)
            slot = (<Slot>slot).older
        return slots

    cdef demand(self, int need):
        if need > self.need:
            self.need = need
            if self.dropped:
                self.tensor = None

    cdef drop(self):
        """Lets go of the tensor. The Values that its op reads must be kept or dropped already."""
        cdef Operand operand
        cdef Slot slot
        if not self.dropped:
            self.dropped, self.tensor, self.fidelity = True, None, SAME_BITS
            for operand in self.op.inputs:
                operand.value.add_reader(self)
        self.note_if_it_may_vanish()
        for slot in self.linked_slots():
            slot.let_go()

    cdef keep(self, rebuilt=None):
        """Holds the tensor from now on: a Slot's, or else `rebuilt`."""
        cdef Op op = self.op
        if op is not None and not op.budgeted:  # a later plan may drop it
            self.op = None
        if self.dropped:
            self.dropped = False
            self.hold(rebuilt)
            op.release_inputs()

    cdef hold(self, tensor):
        cdef Slot slot
        if tensor is not None:
            self.tensor, self.tensor_version = tensor, version_of(tensor)
            return
        for slot in self.linked_slots():
            if slot.tensor is not None and slot.tie is None:
                self.tensor, self.tensor_version = ask(detach, slot.tensor), slot.version
                return

    cdef add_reader(self, Value reader):
        if not self.dropped and self.tensor is None:
            self.hold(None)
        self.readers += 1
        if not self.budgeted:
            self.dependents = self.dependents or []
            self.dependents.append(PyWeakref_NewRef(reader, None))

    cdef inline bint release(self) noexcept:
        """Lets go of an unused Value. Returns whether the inputs of its op have thereby lost a reader."""
        if self.slots or self.readers:
            return False
        cdef bint was_dropped = self.dropped
        self.dropped, self.fidelity, self.dependents = False, SAME_BITS, None
        self.tensor = self.suspect = None
        return was_dropped

    cdef release_if_unused(self):
        if self.release():
            self.op.release_inputs()

    cdef at_hand(self):
        """A tensor with its storage, or None if it has to be rebuilt."""
        if self.tensor is not None and not self.dropped:
            self.lift_wire()
            check_unchanged(self.tensor, self.tensor_version)
            if not ask(storage_nbytes, ask(untyped_storage, self.tensor)):
                raise RuntimeError(f"a tensor of shape {tuple(self.tensor.shape)} was freed, but backward needs it")
        return self.tensor

    cdef cache(self, rebuilt):
        """Holds a rebuilt tensor while it has users that wait for it, and no longer (invariants 2 and 6)."""
        cdef int users = self.slots + (self.readers if self.op.budgeted else 0)
        if users:
            self.tensor, self.unserved = rebuilt, users

    cdef void count_use(self) noexcept:
        """By count, since `retain_graph` frees no Slot."""
        if self.dropped:
            self.unserved -= 1
            if self.unserved <= 0:
                self.tensor = None

    cdef serve(self, Place place):
        tensor = self.at_hand()
        if tensor is None:
            tensor = self.op.replayer.rebuild(self, place)
            self.cache(tensor)
        self.count_use()
        return tensor

    cdef unchanged_original(self):
        """The user may hold the tensor anyway."""
        original = None if self.live is None else self.live()
        if original is not None and version_of(original) == self.version and lies_in(original, self.storage()):
            return None if self.wire is not None and self.wire.is_broken(original) else ask(detach, original)

    cdef obtainable(self):
        """For a Value that is not dropped: its tensor, if we or the model still have it."""
        return self.unchanged_original() if self.tensor is None else self.tensor

    cdef bint seems_in_use(self) except -1:
        """Whether more than our Slots refer to its original. Only a plan's quality depends on the answer."""
        cdef Slot slot
        original = None if self.live is None else self.live()
        if original is None:
            return False
        cdef Py_ssize_t known = 1 + _torch.is_held_by_torch(original)
        for slot in self.linked_slots():
            known += slot.tensor is original
        return Py_REFCNT(original) > known

    cdef hold_for_now(self):
        """Until `release`."""
        if not (self.slots or self.dropped or self.tensor is not None):
            self.hold(self.unchanged_original())

    cdef cut_off(self, tensor):
        """It will never be rebuilt. `tensor` lies in it."""
        if self.dropped:
            self.keep(ask(detach, tensor))
        self.op = None

    cdef restore(self):
        """Holds a dropped Value after all."""
        tensor = self.unchanged_original()
        if tensor is None:
            tensor = self.op.replayer.rebuild(self, None, True) if self.tensor is None else self.tensor
            self.fidelity = self.need
        self.keep(tensor)

    cdef copy_for_stand_ins(self, lazy_copy):
        """Call when writes to it stop being seen."""
        cdef Slot slot
        for slot in self.linked_slots():
            if slot.stands_in and slot.tensor is not None and version_of(slot.tensor) == slot.version:
                if self.wire is not None:
                    self.wire.abandon()  # a storage has one hook, which the lazy copy needs
                slot.tensor = lazy_copy(ask(detach, slot.tensor))
                slot.version = version_of(slot.tensor)
                if lies_in(self.tensor, self.storage()):
                    self.hold(slot.tensor)

    cdef shield(self):
        """Copies what replays alone would read, if others can still reach it (invariant 7)."""
        if self.readers and self.tensor is not None and (self.is_lent or not self.slots) and not self.is_snapshot:
            if self.storage() is not None and (not self.is_ours or _torch.is_shared(self.tensor)):
                self.take_copy()

    cdef take_copy(self):
        if version_of(self.tensor) == self.tensor_version:  # else it is too late, and replays will raise
            self.hold(copy_of_storage(self.tensor))
        self.is_lent = False

    cdef restore_dependents(self):
        """Makes every replay that reads it unnecessary, by holding what torch would have held (invariant 4)."""
        cdef Value reader
        if not self.dropped and self.tensor is not None and version_of(self.tensor) != self.tensor_version:
            return  # too late: their replays will raise
        for dependent in list(self.dependents):
            reader = dependent()
            if reader is None or not reader.dropped:
                continue
            if reader.slots:
                reader.restore()
            else:
                reader.restore_dependents()

    cdef retire(self, alias, bint unseen):
        """Call before a write through `alias`. It then has the effect on backward that it has in plain torch."""
        cdef Slot slot
        if self.readers and not self.dropped:
            if self.budgeted:  # its dependents may be half the model
                self.take_copy()
            else:
                self.restore_dependents()
        for slot in self.linked_slots():
            slot.pin(alias, unseen)
        self.release_if_unused()


cdef adopt_orphans(list orphans):
    """Frees the Values that are held for replays alone, because the nodes that kept them were discarded."""
    cdef Value value
    while orphans:
        value = orphans.pop()()
        if value is not None and value.readers and not (value.slots or value.dropped or value.budgeted):
            value.restore_dependents()


cdef check_unchanged(tensor, int64_t version):
    """Hooks turn off torch's own check."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {version_of(tensor)}; expected "
            f"version {version} instead. Hint: with torch.autograd.set_detect_anomaly(True), torch names the "
            "operation that saved it."
        )


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Slot:
    """What a node holds in place of a saved tensor. It dies with the node, or when the node's backward has run.

    One that holds a mask may have a `tie` to the tensor that torch would have kept instead. A write to that through
    `.data` changes torch's gradient, as in straight-through quantisers; so the mask is then read off the live tensor.
    """

    cdef object tensor
    cdef int64_t version
    cdef bint is_argument, differentiable, used
    cdef bint stands_in  # for something that torch keeps, and that a write to this tensor would not reach
    cdef Place place  # once it has let go, or is tied
    cdef object original  # weakly: the tensor at that place, if it was an argument of the call; or its storage
    cdef object tie  # reads the mask off that tensor; or for a witness, is told when the tensor escapes
    cdef bint is_witness  # no node holds it: it watches one of the tensors behind another Slot's mask
    cdef list witnesses
    cdef object derive  # makes what the node gets: from `tensor`, or without one from `place` and `original`
    cdef Value value
    cdef PyObject* older
    cdef PyObject* newer

    def __dealloc__(self):
        cdef Value value = self.value
        if value is not None:
            self.unlink()
            if value.readers and not (value.slots or value.dropped or self.used) and value.orphans is not None:
                value.orphans.append(PyWeakref_NewRef(value, None))  # this is no place to run a replay
            value.release_if_unused()

    cdef void link(self, Value value) noexcept:
        self.value, self.older = value, value.newest
        if value.newest != NULL:
            (<Slot>value.newest).newer = <PyObject*>self
        value.newest = <PyObject*>self
        value.slots += self.tie is None

    cdef void unlink(self) noexcept:
        if self.newer == NULL:
            self.value.newest = self.older
        else:
            (<Slot>self.newer).older = self.older
        if self.older != NULL:
            (<Slot>self.older).newer = self.newer
        self.value.slots -= self.tie is None
        self.value = None

    cdef let_go(self):
        if self.tensor is not None and self.tie is None:
            self.place = place_of(self.tensor)
            self.original = PyWeakref_NewRef(self.tensor, None) if self.is_argument else None
            self.tensor = None

    cdef keep_only_the_shape(self, blank):
        self.place, self.original = place_of(self.tensor), PyWeakref_NewRef(ask(untyped_storage, self.tensor), None)
        self.tensor, self.derive = None, blank

    cdef take_copy(self, alias):
        place = self.place if self.tensor is None else place_of(self.tensor)
        self.tensor = place.within(copy_of_storage(ask(detach, alias)))
        self.version = version_of(self.tensor)

    cdef pin(self, alias, bint unseen, old=None):
        """Holds the live tensor after all. A node that saved an argument would follow even `argument.data = other`."""
        if self.stands_in and version_of(alias) == self.value.version:
            self.take_copy(alias)
        elif self.tensor is None or self.tie is not None:
            original = self.original() if unseen and self.original is not None else None
            live = self.place.within(alias.detach()) if original is None else original
            if not self.is_witness:
                self.tensor, self.version, self.derive = live, self.value.version, self.tie
            elif unseen:
                self.tie(live, partial(old_values_at, self.place, alias, old))
        self.unlink()

    cdef inline lift_wires(self):
        cdef Slot witness
        cdef Value value = self.value  # a reference of our own: a trip unlinks the Slot
        if value is not None:
            value.lift_wire()
        if self.witnesses is not None:
            for witness in self.witnesses:
                witness.lift_wires()


def unpack(Slot slot):
    """The hook that gives a node its saved tensor."""
    slot.lift_wires()
    cdef Value value = slot.value
    slot.used = True
    if slot.tensor is not None:
        check_unchanged(slot.tensor, slot.version)
        return slot.tensor if slot.derive is None else slot.derive(slot.tensor)
    if value is None:
        return slot.derive(slot.place, slot.original())
    if value.orphans:
        adopt_orphans(value.orphans)
    original = None if slot.stands_in else value.unchanged_original()
    if original is not None and value.budgeted and _torch.is_retaining_graph():
        original = None  # only a rebuild counts as a use of its inputs
    return slot.place.within(value.serve(slot.place) if original is None else original)
