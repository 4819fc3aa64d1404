"""The graph of one forward pass: Slot -> Value -> Op -> Operand -> Value.

These classes only keep the books. `accel/_convert/plan.py` decides, and states the invariants that are cited here.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t

import weakref

cdef object Reference = weakref.ref


cdef class Operand:
    """A tensor argument of an Op: a place in a Value, or in a private `copy`."""

    cdef public Value value
    cdef public object copy, place
    cdef public int64_t nbytes  # that the op reads
    cdef public bint whole  # it is all of the Value, in the layout of the op's result

    def __init__(self, Value value, int64_t nbytes=0, bint whole=False, place=None, copy=None):
        self.value, self.nbytes, self.whole, self.place, self.copy = value, nbytes, whole, place, copy


cdef class Op:
    """A call that can be made again."""

    # What the planner reads.
    cdef public list inputs  # the Operands that lie in Values
    cdef public double work  # its arithmetic, counted in passes over its result
    cdef public bint fusable  # a rule gives its result, to rounding
    cdef public bint repeatable  # it can give the same bits again
    cdef public bint smooth  # a rounding error in an input stays one
    # What a replay needs. accel's own ops have a `rule`, and torch's a `func`.
    cdef public object declaration, func, rule, args, kwargs, result, statistics, autocast, replayer
    cdef public bint in_place
    cdef public int threads
    cdef public int steps  # calls behind it that nothing keeps, itself included

    def __init__(self, list inputs, *, double work=0, bint fusable=False, bint repeatable=True, bint smooth=False):
        self.inputs, self.work, self.fusable, self.repeatable, self.smooth = inputs, work, fusable, repeatable, smooth


@cython.trashcan(True)
cdef class Value:
    """One storage at one version."""

    cdef object __weakref__
    cdef readonly int64_t nbytes
    cdef public Op op  # what made it, while a replay may still be planned
    cdef readonly int slots  # live Slots that stand for it
    cdef readonly int readers  # inputs of dropped Values that lie in it
    cdef readonly int64_t first_saved  # the number of the call that gave it its first Slot
    cdef readonly bint dropped  # backward will replay `op`
    cdef readonly bint exact  # a Slot or a reader needs its very bits
    cdef readonly bint approximate  # it is kept, but as a rebuilt tensor
    cdef public double burst  # if dropped: the bytes that move when it and its dropped ancestors are rebuilt
    cdef public bint awaited  # a kept Value could be dropped if this one were kept
    cdef public object keeper, refusal  # for the report: the op that saved it, and why it stays

    # The live storage. `Ledger` fills these in.
    cdef public object storage, dtype, stream
    cdef public int64_t version
    cdef public bint escaped  # someone may write to it unseen
    cdef public object live  # a weak reference to the op's result, until that is written to
    cdef public list masks  # the MaskTies to it
    cdef public list orphans  # where it reports that its last node was discarded

    cdef object tensor  # an alias, if it is kept and has readers; a rebuilt tensor, if it is dropped
    cdef int64_t tensor_version
    cdef int unserved  # Slots that have yet to get the rebuilt tensor
    cdef list holders, dependents  # weak references to its Slots and its readers

    def __init__(self, int64_t nbytes, Op op=None):
        self.nbytes, self.op, self.holders, self.dependents = nbytes, op, [], []

    @property
    def kept(self):
        return self.slots > 0 and not self.dropped

    def attach(self, Slot slot, int64_t position):
        if not self.slots:
            self.first_saved = position
        slot.value = self
        self.slots += 1
        self.holders.append(PyWeakref_NewRef(slot, None))

    def demand_exact(self):
        if self.dropped and not self.exact:
            self.tensor = None
        self.exact = True

    def drop(self):
        """Lets go of the tensor. The Values that its op reads must be kept or dropped already."""
        cdef Operand operand
        cdef Slot slot
        if not self.dropped:
            self.dropped, self.tensor = True, None
            for operand in self.op.inputs:
                operand.value.add_reader(self)
        for slot in self.live_slots():
            slot.let_go()

    def keep(self, rebuilt=None):
        """Holds the tensor from now on: a Slot's, or else `rebuilt`."""
        cdef Op op = self.op
        self.op = None
        if self.dropped:
            self.dropped = False
            self.hold(rebuilt)
            release_inputs(op)

    cdef list live_slots(self):
        cdef list slots = []
        for holder in self.holders:
            slot = holder()
            if slot is not None and (<Slot>slot).value is self:
                slots.append(slot)
        return slots

    cdef hold(self, tensor):
        cdef Slot slot
        if tensor is not None:
            self.tensor, self.tensor_version = tensor, tensor._version
            return
        for slot in self.live_slots():
            if slot.tensor is not None:
                self.tensor, self.tensor_version = slot.tensor.detach(), slot.version
                return

    cdef add_reader(self, Value reader):
        if not self.dropped and self.tensor is None:
            self.hold(None)
        self.readers += 1
        self.dependents.append(PyWeakref_NewRef(reader, None))

    cdef release_if_unused(self):
        if not self.slots and not self.readers:
            self.tensor, self.holders, self.dependents, self.approximate = None, [], [], False
            if self.dropped:
                self.dropped = False
                release_inputs(self.op)

    def at_hand(self):
        """A tensor with its storage, or None if it has to be rebuilt."""
        if self.tensor is not None:
            check_unchanged(self.tensor, self.tensor_version)
            if not self.tensor.untyped_storage().nbytes():
                raise RuntimeError(f"a tensor of shape {tuple(self.tensor.shape)} was freed, but backward needs it")
        return self.tensor

    def cache(self, rebuilt):
        """Holds a rebuilt tensor while Slots wait for it, and no longer (invariant 2)."""
        if self.slots:
            self.hold(rebuilt)
            self.unserved = self.slots

    cdef serve(self):
        if (tensor := self.at_hand()) is None:
            self.cache(tensor := self.op.replayer.rebuild(self))
        if self.dropped:  # by count, since `retain_graph` frees no Slot
            self.unserved -= 1
            if self.unserved <= 0:
                self.tensor = None
        return tensor

    cdef unchanged_original(self):
        original = None if self.live is None else self.live()
        if original is not None and original._version == self.version and original.untyped_storage() is self.storage():
            return original

    def restore_dependents(self):
        """Makes every replay that reads it unnecessary, by holding what torch would have held (invariant 4)."""
        cdef Value reader
        if self.tensor is not None and self.tensor._version != self.tensor_version:
            return  # too late: their replays will raise
        for dependent in list(self.dependents):
            reader = dependent()
            if reader is None or not reader.dropped:
                continue
            if not reader.slots:
                reader.restore_dependents()
            elif (original := reader.unchanged_original()) is not None:
                reader.keep(original.detach())
            else:
                reader.approximate = not reader.exact
                reader.keep(reader.op.replayer.rebuild(reader) if reader.tensor is None else reader.tensor)

    def retire(self, alias, bint unseen):
        """Call before a write through `alias`. It then has the effect on backward that it has in plain torch."""
        cdef Slot slot
        cdef MaskTie tie
        if self.readers and not self.dropped:
            self.restore_dependents()
        for slot in self.live_slots():
            if slot.tensor is None:
                slot.tensor = live_tensor(alias, slot.place, slot.original, unseen)
            slot.value = None
        for tie in self.masks or ():
            tie.follow(alias, unseen)
        self.slots, self.holders, self.masks, self.live = 0, [], None, None
        self.release_if_unused()

    @property
    def is_needed(self):
        return bool(self.slots or self.readers or self.masks)


cdef release_inputs(Op op):
    cdef Operand operand
    for operand in op.inputs:
        operand.value.readers -= 1
        operand.value.release_if_unused()


cpdef adopt_orphans(list orphans):
    """Frees the Values that are held for replays alone, because the nodes that kept them were discarded."""
    cdef Value value
    while orphans:
        value = orphans.pop()()
        if value is not None and value.readers and not value.slots and not value.dropped:
            value.restore_dependents()


cdef live_tensor(alias, place, original, bint unseen):
    """A node that saved an argument would follow even `argument.data = other`."""
    tensor = original() if unseen and original is not None else None
    return place.within(alias.detach()) if tensor is None else tensor


cdef check_unchanged(tensor, int64_t version):
    """Hooks turn off torch's own check."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; expected "
            f"version {version} instead. Hint: with torch.autograd.set_detect_anomaly(True), torch names the "
            "operation that saved it."
        )


@cython.no_gc
cdef class Slot:
    """What a node holds in place of a saved tensor. It dies with the node, or when the node's backward has run."""

    cdef object __weakref__
    cdef readonly object tensor
    cdef readonly int64_t version
    cdef readonly bint differentiable
    cdef public object place  # set before it may let go
    cdef Value value
    cdef object original  # a weak reference to the tensor, if that was an argument of the call
    cdef object derive  # makes what the node gets, from `tensor`
    cdef bint used

    def __init__(self, tensor=None, bint is_argument=False):
        if tensor is not None:
            self.version, self.differentiable = tensor._version, tensor.requires_grad
            # A result refers to its node, which refers to this.
            self.tensor = tensor if is_argument else tensor.detach()
            self.original = PyWeakref_NewRef(tensor, None) if is_argument else None

    def __dealloc__(self):
        cdef Value value = self.value
        if value is not None:
            value.slots -= 1
            if value.readers and not (value.slots or value.dropped or self.used) and value.orphans is not None:
                value.orphans.append(Reference(value))  # this is no place to run a replay
            value.release_if_unused()

    cpdef let_go(self):
        self.tensor = None

    def stand_in(self, make):
        """The node gets `make(place)` instead."""
        self.tensor, self.derive = None, make


def unpack(Slot slot):
    """The hook that gives a node its saved tensor."""
    cdef Value value = slot.value
    slot.used = True
    if slot.tensor is not None:
        check_unchanged(slot.tensor, slot.version)
        return slot.tensor if slot.derive is None else slot.derive(slot.tensor)
    if value is None:
        return slot.derive(slot.place)
    if value.orphans:
        adopt_orphans(value.orphans)
    original = value.unchanged_original()  # the user may hold it anyway
    return slot.place.within(value.serve() if original is None else original.detach())


cdef class MaskTie:
    """Ties a node's mask to the tensor that torch would have kept instead.

    A write to that through `.data` changes torch's gradient, as in straight-through quantisers. To follow, the node
    then reads its mask off the live tensor.
    """

    cdef object slot, place, original, mask_of
    cdef int64_t version

    def __init__(self, Slot slot, tensor, place, bint is_argument, mask_of):
        self.slot, self.place, self.version, self.mask_of = Reference(slot), place, tensor._version, mask_of
        self.original = Reference(tensor) if is_argument else None

    cdef follow(self, alias, bint unseen):
        cdef Slot slot = self.slot()
        if slot is not None:
            slot.tensor = live_tensor(alias, self.place, self.original, unseen)
            slot.version, slot.derive = self.version, self.mask_of
