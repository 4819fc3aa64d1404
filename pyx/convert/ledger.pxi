# The Value that each live storage has just now.


@cython.final
@cython.no_gc
cdef class Tally:
    """The bytes that a forward pass under a budget has allocated, and that are still alive."""

    cdef int64_t nbytes

    cdef inline void add(self, Value value) noexcept:
        value.is_ours = True
        self.nbytes += value.nbytes

    cdef inline void remove(self, Value value) noexcept:
        if value is not None and value.is_ours:
            self.nbytes -= value.nbytes


@cython.final
@cython.no_gc
cdef class Eraser:
    """Takes a storage out of the Ledger when it dies."""

    cdef dict values
    cdef Tally live
    cdef object key

    def __call__(self, reference):
        self.live.remove(self.values.pop(self.key, None))


@cython.final
cdef class Ledger:
    cdef dict values  # by the address of the storage
    cdef list orphans
    cdef Tally live
    cdef Budget budget  # or None
    cdef Tripwires wires

    def __init__(self, list orphans):
        self.values, self.orphans, self.live = {}, orphans, Tally()
        self.wires = Tripwires(self)

    cpdef Value at(self, address):
        return self.values.get(address)

    cdef inline Value find(self, tensor):
        return self.values.get(storage_address(tensor))

    cdef Value enter(self, storage, address):
        cdef Value value = Value.__new__(Value)
        cdef Eraser eraser = Eraser.__new__(Eraser)
        eraser.values, eraser.live, eraser.key = self.values, self.live, address
        value.storage, value.orphans = PyWeakref_NewRef(storage, eraser), self.orphans
        value.nbytes = ask(storage_nbytes, storage)
        self.values[eraser.key] = value
        return value

    cdef Value begin(self, tensor, View* view):
        """A new Value for the tensor's storage."""
        address = storage_address(tensor)
        cdef Value value = self.enter(ask(untyped_storage, tensor), address)
        if wire_at(address) is not None or not is_weight(tensor):
            value.wire = self.wires.cover(tensor, address, False)
        value.version, value.dtype, value.stream = version_of(tensor), ask(get_dtype, tensor), stream_of(view)
        return value

    cdef note_births(self, result, tuple args, dict kwargs):
        """Wires the large tensors that a known call has allocated, before anybody can take a pointer to them."""
        cdef View view
        if type(result) is not Tensor:
            for each in result if isinstance(result, (tuple, list)) else ():
                self.note_births(each, args, kwargs)
        elif has_any_storage(result) and not shares_storage(result, args):
            if kwargs and shares_storage(result, kwargs.values()):
                return
            address = storage_address(result)
            if wire_at(address) is not None or (read_view(api, plain_types, result, &view) and is_large(&view)):
                if (args and is_tensor(args[0])) or ask(untyped_storage, result).resizable():  # else it is numpy's
                    self.wires.cover(result, address, True)

    cdef Value value_of(self, tensor, View* view):
        """The Value of an ordinary tensor, or None if its storage cannot be followed."""
        cdef Value value = self.current_value(tensor, view)
        if value is not None and self.budget is not None:
            self.budget.meet(value, tensor)
        return value

    cdef inline Value current_value(self, tensor, View* view):
        cdef Value value = self.find(tensor)
        if value is None:
            return None if ask(is_inference, tensor) else self.begin(tensor, view)  # such a tensor has no version
        if value.escaped:
            return None
        if value.version == version_of(tensor) and value.dtype is ask(get_dtype, tensor):
            if value.stream == stream_of(view):
                return value
        self.before_write(tensor, True)  # it was written unseen, or is used in a way that a replay would not repeat
        return None

    cdef before_write(self, tensor, bint unseen, bint by_storage=False):
        """Call before a write to `tensor`; with `unseen`, before giving it to code that may write at any time."""
        if not has_storage(tensor):
            return
        if self.budget is not None:
            self.budget.loans.before_write(storage_address(tensor), unseen, by_storage)
        cdef Wire wire
        address = storage_address(tensor)
        cdef Value value = self.values.get(address)
        if value is not None:
            if value.escaped:
                return
            if value.newest != NULL or value.readers or value.tensor is not None:
                with torch.inference_mode(False):  # what is held from here on needs a version counter
                    value.retire(tensor, unseen)
            value.live, value.retired = None, True
            self.live.remove(self.values.pop(address, None))
        if unseen:
            self.mark_escaped(ask(untyped_storage, tensor), address, value)
            if (wire := wire_at(address)) is not None:
                wire.abandon()

    def expose(self, storage, old):
        """A wire has tripped."""
        address = _torch.address_of(storage)
        cdef Value value = self.values.get(address)
        if value is not None:
            if value.escaped:
                return
            expose(value, storage, old, True)
            self.live.remove(self.values.pop(address))
        self.mark_escaped(storage, address, value)

    cdef mark_escaped(self, storage, address, Value retired):
        cdef Value value = self.enter(storage, address)
        if retired is not None and retired.is_ours:
            self.live.add(value)
        value.escaped = True

    cdef close(self):
        """The Values that outlive the recording inherit their wires."""
        cdef Value value
        self.wires.trip_broken()
        for value in list(self.values.values()):
            if value.needs_wire():
                value.wire.bequeath(value)
        self.values.clear()
        self.wires.close()

    cdef forget_ops(self):
        """Call before code whose writes go unseen. What is already dropped stays so."""
        cdef Value value
        for value in [*self.values.values(), *(() if self.budget is None else self.budget.values)]:
            if not value.dropped:
                value.op = None
