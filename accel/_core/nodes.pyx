"""Gives autograd's nodes the tensors that their Slots stand for."""

from cpython.weakref cimport PyWeakref_NewRef

from .._host.tensors cimport copy_of_storage, meta_of
from .graph cimport DROPPED, External, Operand, Slot, Value, check_unchanged, deref
from .replay cimport adopt_orphans, at_hand, keep_for_graph, lift_wire, rebuilt, run_again

import torch

from .. import _torch

cdef object dynamos_frame_hook = _torch.dynamos_frame_hook, current_backward = _torch.current_backward
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object serving = None  # weakly: the SlotGroup whose node was the last to ask
cdef dict asks_twice = {}  # by the name of an opaque call: whether one of its nodes has


def unpack(Slot slot):
    """The hook that gives a node its saved tensor."""
    if dynamos_frame_hook() is not None:  # backward was called from a compiled function
        return _torch.call_uncompiled(unpack, slot)
    if serving is not None and deref(serving) is not slot.group:
        stop_serving()
    return tensor_for(slot, True) if slot.group is None else (<SlotGroup>slot.group).give(slot)


cdef tensor_for(Slot slot, bint may_be_original):
    cdef Slot watcher
    for watcher in slot.watchers or ():
        lift_wire(watcher.value)
    lift_wire(slot.value)
    cdef Value value = slot.value  # only now: a trip unlinks the Slot
    slot.used = True
    if slot.tensor is not None:
        check_unchanged(slot.tensor, slot.version)
        return slot.tensor if slot.derive is None else slot.derive(slot.tensor)
    if value is None:
        return slot.derive(slot.meta, slot.original())
    if value.orphans:
        adopt_orphans(value.orphans)
    tensor = value.unchanged_original() if may_be_original and not slot.is_substitute else None
    if tensor is None or (value.is_deep and _torch.is_retaining_graph()):  # only a rebuild uses up its inputs
        if (tensor := at_hand(value)) is None:
            tensor = rebuilt(value, slot.meta)
        value.count_use()
        if is_grad_enabled() and may_be_original and value.is_dropped() and is_building_a_graph():
            keep_for_graph(value, tensor)
    return slot.meta.within(tensor)


cdef bint is_building_a_graph() except -1:
    """With gradients on. A Function's backward may turn them on for itself, and a user may read `_saved_input`."""
    return current_backward() >= 0 and _torch.is_retaining_graph()


def stop_serving():
    global serving
    cdef SlotGroup group = deref(serving)
    serving = None
    if group is not None:
        group.served = None


cdef class SlotGroup:
    """The Slots of one call, which are unpacked together. Its node is unknown code, or may compare what it saved.

    Unknown code may overwrite its tensors. It may also ask for them twice, so they stay until another node asks, unless
    an earlier node of its kind has asked only once.
    """

    def __init__(self, list slots, str name):
        cdef Slot slot
        self.slots, self.name, self.backward = [PyWeakref_NewRef(slot, None) for slot in slots], name, -1
        for slot in slots:
            slot.group = self

    cdef compare_within(self, Op op, list inputs, list made, dict constants):
        self.op, self.inputs, self.made, self.constants = op, inputs, made, constants
        op.group, op.needs_autograd = PyWeakref_NewRef(self, None), True

    def note_replay(self, list made):
        """The op has run again for the sake of its results, which spares another run (invariant 6)."""
        if (backward := current_backward()) >= 0:
            self.replayed = {position: made[self.made[position]] for position in self.stale_positions()}
            self.backward = backward

    cdef give(self, slot):
        global serving
        cdef dict served = self.served
        position = [deref(each) for each in self.slots].index(slot)
        if served is not None and position in self.asked:
            asks_twice[self.name] = True
        if served is None or position not in served:
            served, self.asked = self.unpack_all(), set()
            self.lingers = self.op is not None or asks_twice.get(self.name, True)
            asks_twice.setdefault(self.name, False)
            if current_backward() >= 0:
                self.served, serving = served, PyWeakref_NewRef(self, None)
                if _torch.is_retaining_graph():  # else the group dies with its Slots
                    _torch.after_backward(stop_serving)
        self.asked.add(position)
        return served[position] if self.lingers else served.pop(position)

    cdef dict unpack_all(self):
        cdef dict slots = {position: slot for position, each in enumerate(self.slots) if (slot := each()) is not None}
        cdef dict tensors = {position: tensor_for(slots[position], self.op is None) for position in slots}
        if self.op is not None:
            self.take_from_one_run(slots, tensors)
        if self.name is not None:
            self.protect_readers(slots, tensors)
        return tensors

    cdef list stale_positions(self):
        """Of what the call has made and no replay will, if an input comes from a replay."""
        cdef Slot slot
        cdef list stale = []
        cdef bint has_rebuilt_input = False
        for position, each in enumerate(self.slots):
            if (slot := each()) is None:
                continue
            if self.inputs[position] is not None:
                has_rebuilt_input |= slot.tensor is None
            elif self.made[position] is not None and not (slot.value is not None and slot.value.is_dropped()):
                stale.append(position)
        return stale if has_rebuilt_input else []

    cdef take_from_one_run(self, dict slots, dict tensors):
        """Invariant 1."""
        cdef Value value
        cdef list stale = self.stale_positions()
        cdef dict replayed = self.replayed if self.backward == current_backward() else None
        self.replayed = None
        if stale and (replayed is None or any([position not in replayed for position in stale])):
            inputs = {self.inputs[position]: tensors[position] for position in slots}
            for value, op in self.constants.items():
                inputs[value] = run_again(op, {})[value.output_nr]
            if not all([(<Operand>operand).value in inputs for operand in self.op.inputs]):
                return  # the call has several nodes, and one that has run took an input with it
            made = run_again(self.op, inputs)
            replayed = {position: made[self.made[position]] for position in stale}
        for position in stale:
            tensors[position] = replayed[position]

    cdef protect_readers(self, dict slots, dict tensors):
        """Kernels often write the gradient over what they saved, which replays of earlier calls may yet read."""
        cdef Slot slot
        cdef Value value
        cdef dict copies = {}
        for position, slot in slots.items():
            if (value := slot.value) is None or value.state == DROPPED or value.readers <= own_readers(value, slots):
                continue
            if value not in copies:
                copies[value] = copy_of_storage(tensors[position])
            tensors[position] = meta_of(tensors[position]).within(copies[value])


cdef int own_readers(Value source, dict slots) except -1:
    """Those that a node's other tensors stand for. They have been rebuilt by now."""
    cdef Slot slot
    cdef Operand operand
    cdef set values = {slot.value for slot in slots.values() if slot.value is not None and slot.value.is_dropped()}
    return sum([operand.value is source for value in values for operand in (<Value>value).op.inputs])


def marks_behind(Slot slot, marks_of, dict known):
    """The union of the bits `marks_of(tensor)`, over the tensors that the Slot holds or that its replays read.

    `known` has that union for each Value met so far. An optimizer that steps during backward asks before it begins.
    """
    cdef Value value
    cdef Operand operand
    if slot.tensor is not None or slot.value is None:
        return marks_of(slot.tensor)
    cdef list waiting = [slot.value]
    while waiting:
        value = waiting.pop()
        if value in known:
            continue
        if not value.is_dropped():
            known[value] = marks_of(value.obtainable())
        elif unknown := [operand.value for operand in value.op.inputs if operand.value not in known]:
            waiting += [value, *unknown]
        else:
            marks = 0
            for operand in value.op.inputs:
                marks |= known[operand.value]
            for external in value.op.externals or ():
                marks |= marks_of((<External>external).tensor)
            known[value] = marks
    return known[slot.value]
