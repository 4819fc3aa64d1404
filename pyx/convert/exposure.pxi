# What becomes of a Value when its wire trips (invariant 8). That may be in the middle of one of torch's ops, so nothing
# is replayed here.

cdef str LOST = (
    "code that accel cannot see took a writable pointer to an activation which backward needs, and accel could not "
    "keep its values. Give that code a clone of the tensor, or revert the model."
)
cdef str OVERWRITTEN = (
    "an activation from which accel rebuilds others in backward was modified by an inplace operation that bumped no "
    "version, such as a write through .data, numpy or a raw pointer. Write to a clone of it instead."
)


cdef expose(Value value, storage, old, bint in_forward):
    """`old` gives the storage as it was. Nodes follow later writes as torch's do, and replays read the old values."""
    cdef Slot slot
    alias = alias_of(value, storage)
    if value.readers and not value.dropped and lies_in(value.tensor, storage):
        if in_forward or version_of(value.tensor) == value.tensor_version:  # else replays will raise
            keep_old_values(value, old, in_forward)
    for slot in value.linked_slots():
        if not slot.stands_in:
            slot.pin(alias, True, old)
        elif lies_in(slot.tensor, storage):
            slot.tensor = old_values_at(place_of(slot.tensor), alias, old)
            slot.version = version_of(slot.tensor)
            slot.unlink()
    value.live, value.retired = None, True
    value.release_if_unused()


cdef keep_old_values(Value value, old, bint in_forward):
    before = old()
    if before is not None:
        # After forward the storage may have been freed and refilled unseen, so that these are not the old values.
        value.suspect = None if in_forward else value.tensor
        value.hold(tensor_on(before, value.dtype))
    elif value.wire.is_since_birth:  # else its readers have fingerprints
        raise RuntimeError(LOST)


def old_values_at(Place place, alias, old):
    """A private tensor. Without `old`, the write is yet to come."""
    if old is None:
        return place.within(copy_of_storage(ask(detach, alias)))
    if (before := old()) is None:
        raise RuntimeError(LOST)
    return place.within(tensor_on(before, place.dtype))


cdef alias_of(Value value, storage):
    """A tensor in the storage, with the version counter that torch's nodes would check if one is still to be found."""
    cdef Slot slot
    cdef list found = [None if value.live is None else value.live(), value.tensor]
    for slot in value.linked_slots():
        found += [slot.tensor, None if slot.original is None else slot.original()]
    for tensor in found:
        if lies_in(tensor, storage):
            return tensor
    alias = tensor_on(storage, value.dtype)
    value.version = version_of(alias)
    return alias


cdef inline bint lies_in(tensor, storage) except -1:
    return is_tensor(tensor) and ask(untyped_storage, tensor) is storage


cdef tensor_on(storage, dtype):
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


cdef check_not_overwritten(Operand operand, tensor, fingerprints):
    """`tensor` is what a replay is about to read for the operand."""
    cdef Value value = operand.value
    if operand.fingerprint is not None:
        fingerprints.verify(tensor, operand.fingerprint, OVERWRITTEN)
    if value.suspect is not None:
        fingerprints.verify(operand.place.within(value.suspect), fingerprints.take(tensor), OVERWRITTEN)
