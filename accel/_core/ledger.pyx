"""Which Value each live storage has, and what becomes of that Value when the storage is written to.

A write through `.data` or numpy, or by a collective or a custom op, changes no version. But the recorder sees the call
that hands the tensor out, and without a budget takes any call that it does not know for a write. Before that call, the
nodes that saved the tensor get it back, and whatever would have been rebuilt from it is held.

The same is held before a write in place during forward; after forward, versions are checked, with torch's error. It is
also held once the last node that saved the tensor is discarded, as that of `h.square().mean().item()` is, and then the
tensor is freed.

No mode sees a write by TorchScript, an extension or a DLPack capsule, so each large activation has a tripwire. When one
trips, the nodes that saved the tensor get it back, and see the write as torch's would. Replays get a copy of the old
values. Code that takes the pointer only to read makes accel keep that tensor, and costs nothing else. Such a write
gives

- torch's gradient, if it goes to a tensor that was dropped, or that a mask stands for;
- torch's gradient during forward, and an error between forward and backward, if others are rebuilt from the tensor;
- an error, if that tensor is older than the forward pass, as an input is, so that a hash guards it;
- an error, for an operand of `maximum`, `minimum` or `clamp` once another one is freed, since the mask needs them all.
"""

from cpython.weakref cimport PyWeakref_NewRef

from .._host.dlpack cimport ask
from .._host.tensors cimport (
    TensorMeta, copy_of_storage, detach, get_dtype, has_storage, is_inference, is_tensor, is_weight, lies_in, meta_of,
    read_any_large, read_view, shares_storage, storage_address, stream_of, tensors_in, untyped_storage, version_of,
)
from .._host.tripwires cimport Wire, wire_at
from .graph cimport ESCAPED, KEPT, UNUSED, deref
from .replay cimport restore_dependents

from functools import partial

import torch

from .. import _torch
from .._runtime import lazy_copies

cdef object Tensor = torch.Tensor, get_nbytes = torch.UntypedStorage.nbytes
cdef str LOST = (
    "code that accel cannot see took a writable pointer to an activation which backward needs, and accel could not "
    "keep its values. Give that code a clone of the tensor, or revert the model."
)


cdef class Ledger:
    def __init__(self, list orphans):
        self.values, self.externals, self.inputs, self.substituted = {}, {}, set(), []
        self.orphans, self.wires = orphans, Tripwires(self.expose, expose, self.leave)

    def at(self, address):
        return self.values.get(address)

    cpdef leave(self, address, reference=None):
        cdef Value value = self.values.pop(address, None)
        if value is not None:
            value.left_at = self.clock
            self.ours -= value.nbytes if value.is_ours else 0

    def set_inputs(self, arguments):
        cdef View view
        self.inputs = {storage_address(each) for each in tensors_in(arguments) if read_view(each, &view)}

    cdef Value find(self, tensor):
        return self.values.get(storage_address(tensor))

    cdef Value begin(self, tensor, View* view):
        """A new Value for the tensor's storage."""
        cdef object address = storage_address(tensor)
        wire = None if wire_at(address) is None and is_weight(tensor) else self.wires.cover(tensor, address, False)
        cdef Value value = enter(self, ask(untyped_storage, tensor), address, wire)
        value.version, value.dtype, value.stream = version_of(tensor), ask(get_dtype, tensor), stream_of(view)
        return value

    cdef Value value_of(self, tensor, View* view):
        """The Value of an ordinary tensor, or None if its storage cannot be followed."""
        cdef Value value = self.find(tensor)
        if value is None:
            return None if ask(is_inference, tensor) else self.begin(tensor, view)  # such a tensor has no version
        if value.state == ESCAPED:
            return None
        if value.version == version_of(tensor) and value.stream == stream_of(view):
            if value.dtype is ask(get_dtype, tensor) or (self.follows_all and may_view_as(value.dtype, tensor.dtype)):
                return value
        self.before_write(tensor, True)  # it was written unseen, or is used in a way that a replay would not repeat

    cdef External external_of(self, tensor, View* view, bint is_saved):
        cdef dict known = self.externals.setdefault(storage_address(tensor), {})
        cdef External external = known.get(id(tensor))
        if external is None or external.version != version_of(tensor):
            external = known[id(tensor)] = External.__new__(External)
            external.tensor, external.version, external.meta = tensor, version_of(tensor), meta_of(tensor, view)
            external.is_saved = True
        external.is_saved &= is_saved
        return external

    cdef void claim(self, Value value) noexcept:
        value.is_ours = True
        self.ours += value.nbytes

    cdef note_births(self, result, tuple args, dict kwargs):
        """Wires the large tensors that a known call has allocated, before anybody can take a pointer to them."""
        cdef View view
        if type(result) is not Tensor:
            for each in result if isinstance(result, (tuple, list)) else ():
                self.note_births(each, args, kwargs)
        elif has_storage(result) and not (shares_storage(result, args) or shares_storage(result, kwargs)):
            address = <object>storage_address(result)
            if wire_at(address) is not None or read_any_large(result, &view):
                if (args and is_tensor(args[0])) or ask(untyped_storage, result).resizable():  # else it is numpy's
                    self.wires.cover(result, address, True)

    cdef before_write(self, tensor, bint unseen, bint by_storage=False):
        """Call before a write to `tensor`; with `unseen`, before giving it to code that may write at any time."""
        if not has_storage(tensor):
            return
        cdef object address = storage_address(tensor)
        cdef Value value = self.values.get(address)
        if address in self.externals:
            for external in self.externals.pop(address).values():
                before_external_write(self, external, unseen, by_storage)
        if value is not None:
            if value.state == ESCAPED:
                return
            if value.newest != NULL or value.state != UNUSED:
                with torch.inference_mode(False):  # what is held from here on needs a version counter
                    retire(value, tensor, unseen)
            value.storage = value.live = value.wire = None
            self.leave(address)
        if unseen:
            mark_escaped(self, ask(untyped_storage, tensor), address, value)
            if (wire := wire_at(address)) is not None:
                wire.abandon()

    cdef after_write(self, tensor, old_storage):
        """For a write that was found only afterwards. `old_storage` is a copy from before it, if one is needed."""
        cdef object address = storage_address(tensor)
        cdef Value value = self.values.get(address)
        cdef External external
        for external in self.externals.pop(address, {}).values():
            if external.fingerprint is None:  # else its replays will raise
                external.tensor = None
        if value is not None and value.state != ESCAPED:
            expose(value, ask(untyped_storage, tensor), lambda: old_storage, True)
            value.wire = None
            self.leave(address)

    def expose(self, storage, old):
        """A tripwire has tripped during forward."""
        address = _torch.address_of(storage)
        cdef Value value = self.values.get(address)
        if value is not None and value.state != ESCAPED:
            expose(value, storage, old, True)
        mark_escaped(self, storage, address, value)

    cdef close(self):
        """A Value keeps its tripwire if a write after forward would not reach backward as it does in torch."""
        cdef Value value
        try:
            while self.substituted:
                if (value := self.substituted.pop()()) is not None:
                    copy_for_substitutes(value)
        finally:
            for value in list(self.values.values()):
                if (wire := value.wire) is not None:
                    if value.has_a_slot_without_it() or (value.readers and value.state == KEPT and wire.is_since_birth):
                        wire.keep_for(value)
            self.values.clear()
            self.wires.close()


cdef bint may_view_as(dtype, other) except -1:
    """Not the bits of floats, which a replay may round in another way."""
    return not (dtype.is_floating_point or dtype.is_complex) or dtype.to_real() is other.to_real()


cdef Value enter(Ledger ledger, storage, address, Wire wire):
    """The Value leaves the ledger when the storage dies. Its wire tells of that too, which spares a weak reference."""
    cdef Value value = Value.__new__(Value)
    value.wire, value.nbytes, value.orphans = wire, ask(get_nbytes, storage), ledger.orphans
    value.storage = (wire and wire.reference()) or PyWeakref_NewRef(storage, partial(ledger.leave, address))
    ledger.values[address] = value
    return value


cdef mark_escaped(Ledger ledger, storage, address, Value before):
    ledger.leave(address)
    cdef Value value = enter(ledger, storage, address, None)
    value.escape()
    ledger.escapes += 1
    if before is not None and before.is_ours:
        ledger.claim(value)


# A write that is announced.

cdef retire(Value value, alias, bint unseen):
    """Call before a write through `alias`. It then has the effect on backward that it has in plain torch."""
    if value.readers and value.state == KEPT:
        if value.is_deep:  # its dependents may be half the model
            take_copy(value)
        else:
            restore_dependents(value)
    for slot in value.linked_slots():
        hand_back(slot, alias, unseen, None)
    value.release_if_unused()


cdef hand_back(Slot slot, alias, bint unseen, old):
    """Gives the Slot the live tensor after all. A node that saved an argument would follow even `argument.data = x`."""
    if slot.is_substitute and version_of(alias) == slot.value.version:
        copy_in_place_of(slot, alias)
    elif slot.tensor is None or slot.read_mask is not None:
        live = deref(slot.original) if unseen else None
        live = slot.meta.within(alias.detach()) if live is None else live
        if slot.on_escape is None:
            slot.tensor, slot.version, slot.derive = live, slot.value.version, slot.read_mask
        elif unseen:
            slot.on_escape(live, partial(old_values_at, slot.meta, alias, old))
    slot.unlink()


cdef copy_in_place_of(Slot slot, alias):
    slot.tensor = old_values_at(slot.meta if slot.tensor is None else meta_of(slot.tensor), alias, None)
    slot.version = version_of(slot.tensor)


cdef take_copy(Value value):
    if version_of(value.tensor) == value.tensor_version:  # else it is too late, and replays will raise
        value.hold(copy_of_storage(value.tensor))
    value.needs_copy = False


cdef before_external_write(Ledger ledger, External external, bint unseen, bint by_storage):
    """Replays that rely on it get a copy, and no others can be planned.

    But FSDP2 frees a layer's weights through their storage, and gathers them again for that layer's own nodes.
    """
    if unseen and (by_storage or external.is_saved):  # else torch's gradient would survive a write
        ledger.external_escapes += 1
        if external.fingerprint is not None or (ledger.may_drop_later and external.seal()):
            return
    if external.fingerprint is None or not external.is_intact():
        external.tensor = None
        return
    with torch.inference_mode(False):
        external.original, external.tensor = external.tensor, old_values_at(external.meta, external.tensor, None)
    external.version = version_of(external.tensor)


# The end of forward, after which writes are no longer announced.

cdef copy_if_others_reach_it(Value value):
    """For a kept Value that only replays would read (invariant 7)."""
    if value.readers and value.state == KEPT and (value.needs_copy or not value.slots) and not value.is_snapshot:
        if deref(value.storage) is not None and (not value.is_ours or _torch.is_shared(value.tensor)):
            take_copy(value)


cdef copy_for_substitutes(Value value):
    cdef Slot slot
    for slot in value.linked_slots():
        if slot.is_substitute and slot.tensor is not None and version_of(slot.tensor) == slot.version:
            if value.wire is not None:
                value.wire.abandon()  # a storage has one hook, which the lazy copy needs
            slot.tensor = lazy_copies.of(ask(detach, slot.tensor))
            slot.version = version_of(slot.tensor)
            if lies_in(value.tensor, deref(value.storage)):
                value.hold(slot.tensor)


# A tripwire that trips (invariant 8). That may be in the middle of one of torch's ops, so nothing is replayed here.

def expose(Value value, storage, old, bint in_forward=False):
    """`old` gives the storage as it was. Nodes follow later writes as torch's do, and replays read the old values."""
    cdef Slot slot
    alias = alias_of(value, storage)
    if value.readers and value.state == KEPT and lies_in(value.tensor, storage):
        if in_forward or version_of(value.tensor) == value.tensor_version:  # else replays will raise
            keep_old_values(value, old(), in_forward)
    for slot in value.linked_slots():
        if not slot.is_substitute:
            hand_back(slot, alias, True, old)
        elif lies_in(slot.tensor, storage):
            slot.tensor = old_values_at(meta_of(slot.tensor), alias, old)
            slot.version = version_of(slot.tensor)
            slot.unlink()
    value.storage = value.live = None
    value.release_if_unused()


cdef keep_old_values(Value value, before, bint in_forward):
    if before is not None:
        # After forward the storage may have been freed and refilled unseen, so that these are not the old values.
        value.suspect = None if in_forward else value.tensor
        value.hold(tensor_on(before, value.dtype))
    elif value.wire.is_since_birth:  # else its readers have fingerprints
        raise RuntimeError(LOST)


def old_values_at(TensorMeta meta, alias, old):
    """A private tensor. Without `old`, the write is yet to come."""
    if old is None:
        return meta.within(copy_of_storage(alias))
    if (before := old()) is None:
        raise RuntimeError(LOST)
    return meta.within(tensor_on(before, meta.dtype))


cdef alias_of(Value value, storage):
    """A tensor in the storage, with the version counter that torch's nodes would check if one is still to be found."""
    cdef Slot slot
    cdef list found = [deref(value.live), value.tensor]
    for slot in value.linked_slots():
        found += [slot.tensor, deref(slot.original)]
    for tensor in found:
        if lies_in(tensor, storage):
            return tensor
    alias = tensor_on(storage, value.dtype)
    value.version = version_of(alias)
    return alias


cdef tensor_on(storage, dtype):
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
