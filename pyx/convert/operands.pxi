# Freezes the arguments of a call, so that a replay reads what the call read.

cdef tuple CONSTANTS = (int, float, str, torch.dtype, torch.device, torch.memory_format, torch.layout, numbers.Real)
cdef object set_grad_enabled = _torch.set_grad_enabled, any_autocast = _torch.any_autocast, cat = torch.cat

cdef object new_empty_strided = Tensor.new_empty_strided

cdef enum:
    SMALL = 8  # an operand this many times smaller than the result is copied
    ALIGNMENT = 16  # torch's CUDA kernels take another path for less, and may round in another way


cdef inline bint is_small(View* operand, View* result) noexcept:
    return span_of(operand) * SMALL <= count_of(result)


cdef copy_on_host(tensor, Place place):
    cdef View source, target
    copy = new_empty_strided(tensor, place.shape, place.strides)  # keywords would take half as long again
    api.view(<void*>tensor, &source)
    api.view(<void*>copy, &target)
    memcpy(target.data + target.byte_offset, source.data + source.byte_offset, span_of(&target) * (target.bits // 8))
    return copy


@cython.final
@cython.no_gc
@cython.freelist(1)
cdef class Freezer:
    """Serves one call: `is_hopeful` first, then `freeze` for each argument, and then `take_copies`."""

    cdef Ledger ledger
    cdef set model_inputs
    cdef object result
    cdef View view  # of the result
    cdef Place place
    cdef Value overwritten  # what the result held before, if the call was in place
    cdef int tensors  # among the arguments
    cdef bint missing, sliced  # one of them is neither kept nor can be rebuilt; it is not even dense
    cdef list inputs  # the Operands that lie in Values
    cdef list small  # the others. Until `take_copies`, their `copy` is the original
    cdef list unwired  # those of the inputs that need a fingerprint, each with its tensor
    cdef bint refused  # the call cannot be replayed
    cdef bint on_host  # all the small tensors are there, and so is their back end
    cdef bint uniform  # a kernel can read all the tensors, in the precision of the result
    cdef Call call
    cdef bint costly  # only a budget will replay it
    cdef list loans

    cdef bint is_hopeful(self, arguments) except -1:
        """A quick test, which most calls fail. A lone input may yet come to be kept, as in `x * sigmoid(2 * x)`."""
        cdef View view
        cdef Value value
        for argument in arguments:
            if type(argument) is tuple or type(argument) is list:
                self.is_hopeful(argument)
            elif read_view(api, plain_types, argument, &view):
                self.tensors += 1
                if not is_small(&view, &self.view):
                    value = self.overwritten
                    if argument is not self.result:
                        value = self.ledger.find(argument)
                    if value is None or not (value.slots or (value.op is not None and not value.op.costly)):
                        self.missing, self.sliced = True, not is_dense(&view)
        return not self.missing or (self.tensors == 1 and not self.sliced)

    cdef freeze(self, argument):
        if is_tensor(argument):
            return self.operand(argument)
        if isinstance(argument, (tuple, list)):
            return [self.freeze(each) for each in argument]
        if argument is None or isinstance(argument, CONSTANTS):
            return argument
        self.refused = True  # it may change

    cdef Operand operand(self, tensor):
        cdef View view
        cdef Value value = None
        cdef Operand operand = Operand.__new__(Operand)
        if not read_plain(api, plain_types, tensor, &view) or not count_of(&view):
            self.refused = True
            return None
        cdef bint beside = device_of(&view) == device_of(&self.view)
        self.uniform &= beside and is_real(&view) and (view.bits == 64) == (self.view.bits == 64)
        # Whether torch first rounds a 0-d tensor to the result's dtype depends on the op and the device.
        self.uniform &= view.ndim > 0 or ask(get_dtype, tensor) is self.place.dtype
        operand.nbytes = min(count_of(&view), span_of(&view)) * (view.bits // 8)
        operand.differentiable = self.costly and ask(requires_grad, tensor)
        if tensor is self.result:
            value = self.overwritten
        elif self.is_worth_copying(tensor, &view) and not self.overlaps_result(&view):
            operand.place = place_of(tensor)
            operand.copy = tensor if is_dense(&view) else tensor.detach().as_strided((span_of(&view),), (1,))
            self.small.append(operand)
            self.on_host &= beside
            return operand
        elif not beside or self.overlaps_result(&view):
            pass
        elif self.costly and self.can_borrow(tensor):
            operand.loan = self.ledger.budget.loans.of(tensor, self.is_saved(tensor))
            self.loans.append(operand.loan)
            return operand
        elif self.costly or not is_weight(tensor):
            value = self.source_of(tensor, &view)
        if value is None:
            self.refused = True
            return None
        cdef bint is_like_result = self.place.fits(tensor, &view)
        operand.value = value
        if value.budgeted and value.op is None and not (value.retired or value.is_snapshot):
            value.live = PyWeakref_NewRef(tensor, None)  # so that it can be held
        if tensor is not self.result and self.may_be_written_unnoticed(value, tensor):
            self.unwired.append((operand, tensor))
        operand.whole = is_like_result and value.op is not None and value.op.result.fits(tensor, &view)
        operand.place = value.op.result if operand.whole else place_of(tensor)
        self.inputs.append(operand)
        return operand

    cdef bint may_be_written_unnoticed(self, Value value, tensor) except -1:
        """Through a pointer that is older than its wire (invariant 8)."""
        if value.op is not None or value.is_snapshot or (value.wire is not None and value.wire.is_since_birth):
            return False
        return not value.is_lent or (ask(requires_grad, tensor) and not is_weight(tensor))

    cdef Value source_of(self, tensor, View* view):
        cdef Value value = self.ledger.value_of(tensor, view)
        if value is None:
            return None
        if not (self.costly or value.is_activation or ask(requires_grad, tensor)):
            # A buffer changes as silently as a weight does, and an input may be refilled (invariant 3).
            return value if storage_address(tensor) in self.model_inputs and self.is_saved(tensor) else None
        if value.is_snapshot:
            return self.snapshot(value, tensor, view)
        if value.budgeted and not value.is_ours and (self.costly or not self.is_saved(tensor)):
            if not ask(untyped_storage, tensor).resizable():
                return self.snapshot(value, tensor, view)
            value.is_lent = True
        return value

    cdef Value snapshot(self, Value value, tensor, View* view):
        """Memory that cannot be resized is shared with numpy, which may refill it unseen at any time (invariant 7)."""
        if view.device_type != CPU or value.nbytes > SMALL * nbytes_of(view):
            return None
        if value.is_snapshot:
            take = self.ledger.budget.loans.fingerprints.take
            if value.tensor is not None and take(place_of(tensor).within(value.tensor)) == take(tensor):
                return value
            self.ledger.before_write(tensor, False)
            value = self.ledger.value_of(tensor, view)
        value.is_snapshot, value.live = True, None
        value.hold(copy_of_storage(ask(detach, tensor)))
        return value

    cdef bint is_saved(self, tensor) except -1:
        """By this call's own node."""
        cdef Slot slot
        address = storage_address(tensor)
        for slot in self.call.slots:
            if slot.tensor is not None and has_storage(slot.tensor) and storage_address(slot.tensor) == address:
                return True
        return False

    cdef bint is_worth_copying(self, tensor, View* view) except -1:
        """A budget records all calls, so it copies less: tiny tensors, and vectors such as running statistics."""
        if not self.costly:
            return is_small(view, &self.view)
        if view.ndim == 1 and self.view.ndim > 1:
            return True
        return not are_many(span_of(view), view) and (is_small(view, &self.view) or not self.can_borrow(tensor))

    cdef bint can_borrow(self, tensor) except -1:
        """Whether it is not ours, and a change to it would spoil torch's gradient too (invariant 7)."""
        if ask(is_inference, tensor) or self.call.traits.updates_others:
            return False
        if is_weight(tensor):  # under autocast, half of a model's memory could else be the casts of its weights
            return self.is_saved(tensor) or any_autocast()
        cdef Value value = self.ledger.find(tensor)
        return value is not None and not (value.is_ours or value.escaped) and self.is_saved(tensor)

    cdef bint overlaps_result(self, View* view) noexcept:
        return self.view.data <= view.data < self.view.data + self.place.nbytes

    cdef take_copies(self):
        """On a GPU, vectors of one kind, such as a norm's weights and statistics, share one buffer and one launch."""
        cdef Operand operand
        cdef int64_t offset = 0
        if self.on_host:
            for operand in self.small:
                operand.copy, operand.place.offset = copy_on_host(operand.copy, operand.place), 0
            return
        set_grad_enabled(False)
        try:
            if len(self.small) == 1 or any_autocast() or not self.are_alike_vectors():
                for operand in self.small:
                    operand.copy, operand.place.offset = operand.copy.clone(), 0
                return
            buffer = cat([operand.copy for operand in self.small])
            for operand in self.small:
                operand.copy, operand.place.offset = buffer, offset
                offset += <int64_t>operand.place.shape[0]
        finally:
            set_grad_enabled(True)

    cdef bint are_alike_vectors(self) except -1:
        cdef Operand operand
        cdef Place first = (<Operand>self.small[0]).place
        for operand in self.small:
            if operand.place.strides != (1,) or operand.nbytes % ALIGNMENT:
                return False
            if operand.place.dtype is not first.dtype or operand.place.device is not first.device:
                return False
        return True
