"""What backward will need of one forward pass: Slot -> Value -> Op -> Operand -> Value.

A policy says what to drop. This module checks that it can come back, so a wrong or stale plan costs memory or time, and
never a gradient. Its classes form no cycles, so the garbage collector is spared them.

The invariants of the conversion. The code that keeps one cites its number.

1. A Value comes back with the Fidelity that all who get it need. The demand passes from a Slot, and from an op, to all
   that is rebuilt for it. Above ROUNDED the very same calls are made again, and for SAME_BITS none of them is heavy.
   A node that may compare its input with what its call made gets both from one run.
2. Only a Value that a node saved is held, so accel never holds more than torch. It is rebuilt once, and stays until its
   last node has had it. Any other Value lives for one rebuild.
3. A replay reads only tensors that a node keeps, and private copies of small ones: never a large weight or buffer.
4. Before a kept Value is written to, or escapes, or once its last node is discarded, the Values that would be rebuilt
   from it are held instead.
5. A rebuild costs at most a fixed multiple of the bytes that it saves, in bytes moved and in bytes alive at once.

A Value is deep if its replays may be as long as the model. It then has these in place of 2 to 5.

6. No op runs twice in one backward: what it makes stays until each Slot and reader has had it. The exception is the
   sweep that makes late checkpoints, which holds only those.
7. A replay reads what its call read. A weight or a buffer is read in place, and checked by a fingerprint (a hash).
   FSDP2 frees a layer's weights after its forward, so no replay then crosses from that layer into a later one.
   Anything else that is written to, or that others can reach after forward, is copied.

And for all:

8. No write to a Value goes unnoticed. A call that is known says so beforehand, an opaque call's arguments are hashed
   before and after it, and any other code trips the storage's tripwire. An input may have had a pointer taken before
   it got one, so a replay checks it by a fingerprint.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef

from .._host.dlpack cimport ask
from .._host.hashes cimport of_small
from .._host.tensors cimport detach, lies_in, meta_of, storage_nbytes, version_of

import torch

from .._runtime import fingerprints

cdef object get_num_threads = torch.get_num_threads


@cython.no_gc
cdef class Value:
    """One storage at one version. Its transitions:

        UNUSED --save, hold--> KEPT --drop--> DROPPED --cache--> REBUILT --uncache--> DROPPED --keep--> KEPT

    A temporary is dropped while UNUSED. `release_if_unused` leads back to that, and `escape` from there to ESCAPED.
    """

    def __cinit__(self):
        self.index, self.fidelity = -1, SAME_BITS

    def __init__(self, int64_t nbytes, Op op=None):
        self.nbytes, self.op = nbytes, op

    cdef save(self, Slot slot, int need):
        """If it is dropped and the node needs more than it was dropped for, it is kept until it is dropped anew."""
        cdef Op op = self.op
        slot.link(self)
        self.state = KEPT if self.state == UNUSED else self.state
        if self.is_dropped() and need > self.need:
            self.keep()
            self.op = op
        self.demand(need)

    cdef hold(self, tensor):
        """Holds a tensor for replays, or with None that of a Slot. Not for a dropped Value."""
        cdef Slot slot
        if tensor is not None:
            self.state, self.tensor, self.tensor_version = KEPT, tensor, version_of(tensor)
            return
        for slot in self.linked_slots():
            if slot.tensor is not None and slot.read_mask is None:
                self.tensor, self.tensor_version = ask(detach, slot.tensor), slot.version
                return

    cdef keep(self, rebuilt=None):
        """Holds a dropped Value after all: a Slot's tensor, or else `rebuilt`."""
        cdef Op op = self.op
        if not self.is_deep:  # else a later plan may drop it
            self.op = None
        if self.is_dropped():
            self.state, self.tensor = KEPT, None
            self.hold(rebuilt)
            release_inputs(op)

    cdef keep_for_good(self, tensor):
        """It will never be rebuilt. `tensor` lies in it."""
        if self.is_dropped():
            self.keep(ask(detach, tensor))
        self.op = None

    cdef void demand(self, int need) noexcept:
        """For a dropped Value, `demands_of` must have allowed it."""
        if need > self.need:
            self.need = need
            self.uncache()

    cdef void cache(self, rebuilt, int users) noexcept:
        if users:
            self.state, self.tensor, self.unserved = REBUILT, rebuilt, users

    cdef void count_use(self) noexcept:
        """By count, since `retain_graph` frees no Slot (invariants 2 and 6)."""
        self.unserved -= 1
        if self.unserved <= 0:
            self.uncache()

    cdef void uncache(self) noexcept:
        if self.state == REBUILT:
            self.state, self.tensor = DROPPED, None

    cdef release_if_unused(self):
        if release(self):
            release_inputs(self.op)

    cdef void escape(self) noexcept:
        self.state = ESCAPED

    cdef list linked_slots(self):
        cdef list slots = []
        cdef PyObject* slot = self.newest
        while slot != NULL:
            slots.append(<object>slot)
            slot = (<Slot>slot).older
        return slots

    cdef bint has_a_slot_without_it(self) noexcept:
        """Whether a node would miss a write to the live tensor, which torch's would see."""
        cdef PyObject* slot = self.newest
        while slot != NULL:
            if self.is_dropped() or (<Slot>slot).tensor is None or (<Slot>slot).read_mask is not None:
                return True
            slot = (<Slot>slot).older
        return False

    cdef unchanged_original(self):
        """Forward's own tensor, if the model still has it."""
        original = deref(self.live)
        if original is not None and version_of(original) == self.version and lies_in(original, self.storage()):
            return None if self.wire is not None and self.wire.is_broken(original) else ask(detach, original)

    cdef obtainable(self):
        """For a Value that is not dropped: its tensor, if we or the model still have it."""
        return self.unchanged_original() if self.tensor is None else self.tensor


cdef dict demands_of(list dropping, int need):
    """The Fidelity that each Value must have if these are dropped, the first with at least `need`; or None if that
    cannot be had. Invariant 1 is decided here, and nowhere else."""
    cdef Value value, source
    cdef Operand operand
    cdef dict demands = {dropping[0]: need} if need > (<Value>dropping[0]).need else {}
    cdef list demanding = [value for value in dropping if value.need or value.op.needs or value in demands]
    cdef set rebuilt = set(dropping) if demanding else None
    for value in demanding:  # it grows meanwhile
        need = demands.get(value, value.need)
        if need > value.op.gives:
            return None
        need = max(need, value.op.needs)
        for operand in value.op.inputs:
            source = operand.value
            is_rebuilt = source.is_dropped() or source in rebuilt
            if need > source.fidelity and not is_rebuilt:
                return None
            if need > <int>demands.get(source, source.need):
                demands[source] = need
                if is_rebuilt:
                    demanding.append(source)
    return demands


cdef bint drop(list dropping, list roots) except -1:
    """Drops all of these Values, or none.

    Each input of their ops is among them, is kept or dropped already, or is in `roots` with a tensor to hold for it.
    """
    cdef Value value
    cdef Operand operand
    cdef External external
    cdef Slot slot
    cdef dict demands = demands_of(dropping, ROUNDED)
    if demands is None:
        return False
    for value in dropping:
        for external in value.op.externals or ():
            if not external.seal():
                return False
    for value, need in demands.items():
        value.demand(need)
    for value, tensor in roots or ():
        value.hold(tensor)
    for value in dropping:
        if not value.is_dropped():
            value.state, value.tensor, value.fidelity = DROPPED, None, SAME_BITS
            for operand in value.op.inputs:
                add_reader(operand.value, value)
                operand.value.needs_copy |= operand.needs_copy
        watch_for_vanishing(value)  # while its Slots still keep the storage alive
        for slot in value.linked_slots():
            let_go(slot)
        if value.wire is not None:
            value.wire.let_vanish_if_unused()
    return True


cdef add_reader(Value source, Value reader):
    if source.state == KEPT and source.tensor is None:
        source.hold(None)
    source.readers += 1
    if not source.is_deep:
        source.dependents = source.dependents or []
        source.dependents.append(PyWeakref_NewRef(reader, None))


cdef inline bint release(Value value) noexcept:
    """Returns whether the inputs of its op have thereby lost a reader."""
    if value.slots or value.readers or value.state == ESCAPED:
        return False
    cdef bint was_dropped = value.is_dropped()
    value.state, value.fidelity = UNUSED, SAME_BITS
    value.tensor = value.suspect = value.dependents = None
    return was_dropped


cdef release_inputs(Op op):
    """A loop, since deep replays are as long as the model."""
    cdef Operand operand
    cdef list waiting = [op]
    while waiting:
        for operand in (<Op>waiting.pop()).inputs:
            operand.value.readers -= 1
            if release(operand.value):
                waiting.append(operand.value.op)


cdef inline watch_for_vanishing(Value value):  # in a torch without storage hooks, a write is noticed only later
    if value.wire is not None:
        value.wire.set_may_vanish(value.has_a_slot_without_it())


@cython.no_gc
@cython.freelist(256)
cdef class Slot:
    """What a node holds in place of a saved tensor. It dies with the node, or when the node's backward has run.

    One that holds a mask is linked to the tensor that torch would have kept instead. A write to that through `.data`
    changes torch's gradient, as in straight-through quantisers; so the mask is then read off the live tensor.
    """

    def __dealloc__(self):
        cdef Value value = self.value
        if value is not None:
            self.unlink()
            if value.readers and not (value.slots or value.is_dropped() or self.used) and value.orphans is not None:
                value.orphans.append(PyWeakref_NewRef(value, None))  # this is no place to run a replay
            value.release_if_unused()

    cdef link(self, Value value):
        self.value, self.older = value, value.newest
        if value.newest != NULL:
            (<Slot>value.newest).newer = <PyObject*>self
        value.newest = <PyObject*>self
        value.slots += self.read_mask is None and self.on_escape is None
        watch_for_vanishing(value)

    cdef void unlink(self) noexcept:
        if self.newer == NULL:
            self.value.newest = self.older
        else:
            (<Slot>self.newer).older = self.older
        if self.older != NULL:
            (<Slot>self.older).newer = self.newer
        self.value.slots -= self.read_mask is None and self.on_escape is None
        self.value = None


cdef let_go(Slot slot):
    """Of the tensor of a dropped Value."""
    if slot.tensor is not None and slot.read_mask is None:
        slot.meta = meta_of(slot.tensor)
        slot.original = PyWeakref_NewRef(slot.tensor, None) if slot.is_argument else None
        slot.tensor = None


cdef check_unchanged(tensor, int64_t version):
    """Saved-tensor hooks turn off torch's own check."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {version_of(tensor)}; "
            f"expected version {version} instead. Hint: with torch.autograd.set_detect_anomaly(True), torch names the "
            "operation that saved it."
        )


@cython.no_gc
cdef class External:
    """A weight or an input that replays read in place, though it may change with no new version (invariant 7)."""

    cdef bint is_intact(self) except -1:
        if self.tensor is None or version_of(self.tensor) != self.version or not storage_nbytes(self.tensor):
            return False
        return self.meta.at(self.tensor.storage_offset()).describes(self.tensor)  # FSDP may move it

    cdef bint seal(self) except -1:
        """Returns whether a replay can rely on it."""
        if self.fingerprint is None and self.is_intact():
            self.fingerprint = of_small(self.tensor) or fingerprints.take(self.tensor)
        return self.fingerprint is not None and self.tensor is not None


@cython.no_gc
@cython.freelist(64)
cdef class Operand:
    """A tensor argument of an Op."""

    def __init__(self, Value value, int64_t nbytes, *, bint whole):
        self.value, self.nbytes, self.whole = value, nbytes, whole


@cython.no_gc
cdef class Op:
    """A call that can be made again. Each of its results is a Value that refers to it."""

    def __init__(self, list inputs, *, bint fusable=False, int gives=SAME_BITS, int needs=SAME_BITS):
        self.inputs, self.fusable, self.gives, self.needs, self.is_cheap = inputs, fusable, gives, needs, True

    cpdef bint needs_no_setup(self) except -1:
        """Whether a replay would find autocast, the random state, the threads and torch's switches as it needs them."""
        if self.autocast is not None or self.random_state is not None or self.threads != <int>get_num_threads():
            return False
        return self.settings is None or self.settings == [get() for get in self.declaration.settings.getters]
